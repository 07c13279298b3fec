"""What the tables of docs/performance.md have in common."""

import subprocess
import sys
from pathlib import Path

from mesh._bench.report import format_size

ROOT = Path(__file__).resolve().parents[1]
K, M, G = 1 << 10, 1 << 20, 1 << 30
SIZES = [4, 4 * K, 64 * K, M, 16 * M, 64 * M]
NAMES = {
    "mesh": "mesh",
    "mesh-empty": "`mon.empty`",
    "dist-mesh": "`dist` on mesh",
    "openmpi": "Open MPI",
    "mpich": "MPICH",
    "intelmpi": "Intel MPI",
    "gloo": "Gloo",
    "tcp": "a bare socket",
}


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def with_spread(row, unit):
    median, low, high = (
        row[f"{name}_{unit}"] for name in ("median", "low_quartile", "high_quartile")
    )
    return f"{number(median)} ±{(high - low) / 2 / median:.0%}"


def table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def grid(cells):
    """A table of cells that are given by row and size. A barrier, which has no size, goes first."""
    sizes = sorted({size for _, size in cells} - {0})
    rows = {}
    for (row, size), cell in cells.items():
        rows.setdefault(row, [""] * len(sizes))[sizes.index(size) if size else 0] = cell
    return table(["", *map(format_size, sizes)], [[row, *each] for row, each in rows.items()])


def by_case(results):
    """Each contender's result, by operation and size. None may be wrong."""
    cases = {}
    for row in results:
        assert not row["wrong"], row
        cases.setdefault((row["operation"], row["bytes"]), {})[row["contender"]] = row
    return cases


def run_script(name, *arguments, ranks=None):
    launcher = ["-m", "mesh", "run", "-n", str(ranks)] if ranks else []
    command = [sys.executable, *launcher, ROOT / "benchmarks" / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
