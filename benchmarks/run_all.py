"""Measures everything in docs/performance.md, and rewrites its tables and its plot.

Run with `make bench`, on an otherwise idle machine. Arguments choose tables by name.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from mesh._bench import harness
from mesh._bench.plan import OPERATIONS, Plan
from mesh._bench.plot import plot
from mesh._bench.report import format_size

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/performance.md"
K, M = 1 << 10, 1 << 20
SIZES = [4, 4 * K, 64 * K, M, 16 * M, 64 * M]
BOTH, RIVALS = ["message", "all_reduce"], ["mesh", "openmpi"]
NAMES = {
    "mesh": "mesh",
    "mesh-empty": "`mon.empty`",
    "dist-mesh": "`dist` on mesh",
    "openmpi": "Open MPI",
    "gloo": "Gloo",
}

PLANS = {
    "headline": Plan(2, BOTH, SIZES, ["mesh", "mesh-empty", "openmpi", "gloo"]),
    "collectives": Plan(2, list(OPERATIONS[2:]), SIZES, RIVALS),
    "backend": Plan(2, ["all_reduce"], SIZES, ["dist-mesh", "gloo"]),
    "crowded": Plan(4, ["all_reduce"], [4, M, 16 * M], RIVALS),
    "hosts": Plan(4, ["all_reduce"], [4, M, 16 * M, 64 * M], ["mesh", "gloo"], hosts=2),
    "rewritten": Plan(2, BOTH, SIZES[:5], RIVALS, buffers="rewritten"),
    "fallback": Plan(2, ["message"], SIZES[2:], RIVALS, direct_copy=False),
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


def communication_table(name):
    plan = PLANS[name]
    report = harness.run(plan)
    assert not any(row["wrong"] for row in report["results"])
    if name == "headline":
        plot(report, ROOT / "docs/performance.png")
    rival = "openmpi" if "openmpi" in plan.contenders else "gloo"
    ours = [contender for contender in plan.contenders if "mesh" in contender]
    groups = {}
    for row in report["results"]:
        groups.setdefault((row["operation"], row["bytes"]), {})[row["contender"]] = row
    return table(
        [
            "",
            "size",
            *(f"{NAMES[c]}, µs" for c in plan.contenders),
            f"{NAMES[ours[0]]}, p99",
            f"times as fast as {NAMES[rival]}",
        ],
        [
            [
                operation,
                format_size(size),
                *(with_spread(row, "us") for row in rows.values()),
                number(rows[ours[0]]["p99_us"]),
                " / ".join(f"{rows[rival]['median_us'] / rows[c]['median_us']:.2f}" for c in ours),
            ]
            for (operation, size), rows in groups.items()
        ],
    )


def run_script(name, *arguments, ranks=None):
    launcher = ["-m", "mesh", "run", "-n", str(ranks)] if ranks else []
    command = [sys.executable, *launcher, ROOT / "benchmarks" / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def training_table():
    with tempfile.NamedTemporaryFile() as file:
        print(run_script("training_step.py", "--json", file.name, ranks=2))
        results = json.load(file)["results"]
    models = {}
    for row in results:
        models.setdefault(row["model"], []).append(row)
    return table(
        [
            "model",
            *(f"{row['contender']}, ms" for row in results[:4]),
            "mon.distribute / no communication",
        ],
        [
            [
                model,
                *(with_spread(row, "ms") for row in rows),
                f"{rows[1]['ratio']:.2f}",
            ]
            for model, rows in models.items()
        ],
    )


def machine_line():
    return (
        "Measured on {cores} cores of {cpu} ({simd}), with Python {python}, torch {torch}, "
        "and Open MPI {openmpi} through mpi4py {mpi4py}."
    ).format(**harness.describe_machine())


SECTIONS = {
    "machine": machine_line,
    **{name: lambda name=name: communication_table(name) for name in PLANS},
    "training": training_table,
    "footprint": lambda: run_script("footprint.py", ranks=8),
    "training memory": lambda: run_script("training_memory.py"),
}

for name in sys.argv[1:] or SECTIONS:
    start, end = f"<!-- {name} -->", "<!-- end -->"
    text = f"{start}\n{SECTIONS[name]()}\n{end}"
    PAGE.write_text(re.sub(f"{start}.*?{end}", text, PAGE.read_text(), count=1, flags=re.DOTALL))
