"""Measures everything in docs/performance.md, and rewrites its tables and its plots.

Run with `make bench`, on an otherwise idle machine. Arguments choose tables by name.
"""

import itertools
import json
import os
import re
import sys
import tempfile

import between_hosts
from tables import NAMES, ROOT, SIZES, G, K, M, by_case, number, run_script, table, with_spread

from mesh._bench import harness
from mesh._bench.plan import OPERATIONS, Plan
from mesh._bench.plot import plot
from mesh._bench.report import format_size

PAGE = ROOT / "docs/performance.md"
# The powers of two, half way between them, and just past each threshold.
SWEEP = sorted(
    {4, 64, 512, *(K << n for n in range(15)), *(3 * K << n for n in range(13))}
    | {size + 64 for size in (4 * K, 16 * K, 32 * K, 128 * K, 256 * K, 512 * K)}
)
RANKS = [2, 4, 8, 16, 32]
BOTH, RIVALS = ["message", "all_reduce"], ["mesh", "openmpi"]

PLANS = {
    "headline": Plan(2, BOTH, SIZES, ["mesh", "mesh-empty", "openmpi", "gloo"]),
    "collectives": Plan(2, list(OPERATIONS[2:]), SIZES, RIVALS),
    "backend": Plan(2, ["all_reduce"], SIZES, ["dist-mesh", "gloo"]),
    "crowded": Plan(4, ["all_reduce"], [4, M, 16 * M], RIVALS),
    "two hosts": Plan(2, BOTH, SIZES, ["mesh", "openmpi", "gloo", "tcp"], hosts=2),
    "hosts": Plan(4, ["all_reduce"], [4, M, 16 * M, 64 * M], ["mesh", "gloo"], hosts=2),
    "rewritten": Plan(2, BOTH, SIZES[:5], RIVALS, buffers="rewritten"),
    "cold": Plan(2, BOTH, SIZES[:5], RIVALS, buffers="cold"),
    "compute": Plan(2, BOTH, SIZES[:4], RIVALS, compute_us=1000, round_seconds=0.1),
    "fallback": Plan(2, ["message"], SIZES[2:], RIVALS, direct_copy=False),
    "large": Plan(2, BOTH, [256 * M, G], RIVALS, rounds=5),
}


def measure(plan, picture=None):
    report = harness.run(plan)
    cases = by_case(report["results"])
    if picture:
        plot(report, ROOT / "docs" / picture)
    return cases


def speedup(rows, ours="mesh", rival="openmpi"):
    return rows[rival]["median_us"] / rows[ours]["median_us"]


def with_speedup(rows):
    return f"{with_spread(rows['mesh'], 'us')} ({speedup(rows):.2f})"


def communication_table(name):
    plan = PLANS[name]
    groups = measure(plan, "performance.png" if name == "headline" else None)
    rival = "openmpi" if "openmpi" in plan.contenders else "gloo"
    ours = [contender for contender in plan.contenders if "mesh" in contender]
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
                *(with_spread(rows[c], "us") if c in rows else "" for c in plan.contenders),
                number(rows[ours[0]]["p99_us"]),
                " / ".join(f"{speedup(rows, c, rival):.2f}" for c in ours),
            ]
            for (operation, size), rows in groups.items()
        ],
    )


def sweep_table():
    operations = [*BOTH, "all_gather"]
    groups = measure(Plan(2, operations, SWEEP, RIVALS), "sizes.png")
    lines = []
    for operation in operations:
        ratios = {size: speedup(groups[operation, size]) for size in SWEEP}
        per_byte = {size: groups[operation, size]["mesh"]["median_us"] / size for size in SWEEP}
        steps = {b: per_byte[b] / per_byte[a] for a, b in itertools.pairwise(SWEEP)}
        weakest, steepest = min(ratios, key=ratios.get), max(steps, key=steps.get)
        lines.append(
            [
                operation,
                f"{ratios[weakest]:.2f}, at {format_size(weakest)}",
                f"{steps[steepest]:.2f} times, at {format_size(steepest)}",
            ]
        )
    return table(["", "least times as fast as Open MPI", "largest rise in time per byte"], lines)


def collectives_between_hosts():
    cases = measure(Plan(2, list(OPERATIONS[2:]), SIZES, RIVALS, hosts=2, rounds=7))
    lines = {}
    for (operation, _), rows in cases.items():
        lines.setdefault(operation, []).append(with_speedup(rows))
    return table(
        ["", *map(format_size, SIZES)],
        [[name, *cells, *[""] * (len(SIZES) - len(cells))] for name, cells in lines.items()],
    )


def ranks_table():
    sizes, lines = [4, M, 16 * M], []
    for ranks in RANKS:
        groups = measure(Plan(ranks, ["all_reduce"], sizes, RIVALS, rounds=5))
        lines.append([str(ranks), *map(with_speedup, groups.values())])
    return table(["ranks", *map(format_size, sizes)], lines)


def footprint():
    lines = []
    for ranks, size in [*((ranks, 16 * M) for ranks in RANKS), (2, G)]:
        used = json.loads(run_script("footprint.py", str(size), ranks=ranks))
        cells = [f"{used[kind] / M:.1f}" for kind in ("shared", "private")]
        lines.append([str(ranks), format_size(size), *cells])
    idle = json.loads(run_script("footprint.py", str(M), "10", ranks=8))["idle"]
    header = ["ranks", "size", "shared MiB for each rank", "private MiB"]
    return f"{table(header, lines)}\n\nA rank that waits for 10 s uses {idle:.2%} of a core."


def training_table(*options):
    with tempfile.NamedTemporaryFile() as file:
        print(run_script("training_step.py", "--json", file.name, *options, ranks=2))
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


def weights_table():
    lines = run_script("weights.py").splitlines()  # torchstore prints to the same stream.
    return "\n".join(line for line in lines if line.startswith("|"))


def machine_line():
    return (
        "Measured on {cores} cores of {cpu} ({simd}), with Python {python}, torch {torch}, "
        "and Open MPI {openmpi} through mpi4py {mpi4py}."
    ).format(**harness.describe_machine())


SECTIONS = {
    "machine": machine_line,
    **{name: lambda name=name: communication_table(name) for name in PLANS},
    "training": training_table,
    "hosts collectives": collectives_between_hosts,
    "growth": between_hosts.growth_table,
    "hosts training": lambda: training_table("--hosts=2", "--rounds=11"),
    "sweep": sweep_table,
    "ranks": ranks_table,
    "footprint": footprint,
    "actors": lambda: run_script("actors.py"),
    "weights": weights_table,
    "elastic recovery": lambda: run_script("elastic_recovery.py"),
    "elastic step": lambda: run_script("elastic_step.py", ranks=2),
    "training memory": lambda: run_script("training_memory.py"),
    # These come last because they need root.
    "system calls": between_hosts.system_calls_table,
    "delay": between_hosts.delay_table,
    "ucx": between_hosts.ucx_table,
    "remote actors": between_hosts.actors_table,
}

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each start-up would compile Python sources.
if unknown := set(sys.argv[1:]) - set(SECTIONS):
    sys.exit(f"there is no table {min(unknown)!r}, only {', '.join(map(repr, SECTIONS))}")
for name in sys.argv[1:] or SECTIONS:
    start, end = f"<!-- {name} -->", "<!-- end -->"
    text = f"{start}\n{SECTIONS[name]()}\n{end}"
    print(text, flush=True)
    PAGE.write_text(re.sub(f"{start}.*?{end}", text, PAGE.read_text(), count=1, flags=re.DOTALL))
