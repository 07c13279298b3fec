"""Measures everything in docs/performance.md, and rewrites its tables and its plots.

Run with `make bench`, on an otherwise idle machine. Arguments choose tables by name.
"""

import importlib.metadata
import json
import os
import re
import sys
import tempfile

import between_hosts
import one_host
from tables import NAMES, ROOT, SIZES, G, M, by_case, grid, number, run_script, table, with_spread

from mesh._bench import harness
from mesh._bench.plan import OPERATIONS, Plan
from mesh._bench.report import format_size

PAGE = ROOT / "docs/performance.md"
RANKS = [2, 4, 8, 16, 32]
RIVALS = ["mesh", "openmpi"]

PLANS = {
    "backend": Plan(2, ["all_reduce"], SIZES, ["dist-mesh", "gloo"]),
    "two hosts": Plan(2, one_host.BOTH, SIZES, ["mesh", "openmpi", "gloo", "tcp"], hosts=2),
    "hosts": Plan(4, ["all_reduce"], [4, M, 16 * M, 64 * M], ["mesh", "gloo"], hosts=2),
}


def measure(plan):
    return by_case(harness.run(plan)["results"])


def speedup(rows, ours="mesh", rival="openmpi"):
    return rows[rival]["median_us"] / rows[ours]["median_us"]


def with_speedup(rows):
    return f"{with_spread(rows['mesh'], 'us')} ({speedup(rows):.2f})"


def communication_table(name):
    plan = PLANS[name]
    groups = measure(plan)
    rival = "openmpi" if "openmpi" in plan.contenders else "gloo"
    ours = [contender for contender in plan.contenders if "mesh" in contender]
    return table(
        [
            "",
            "size",
            *(f"{NAMES[c]}, µs" for c in plan.contenders),
            f"{NAMES[ours[0]]}, p99",
            f"lead over {NAMES[rival]}",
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


def collectives_between_hosts():
    cases = measure(Plan(2, list(OPERATIONS[2:]), SIZES, RIVALS, hosts=2, rounds=7))
    return grid({case: with_speedup(rows) for case, rows in cases.items()})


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
    versions = {
        mpi: next(importlib.metadata.distributions(path=map(str, folders))).version
        for mpi in ("mpich", "intelmpi")
        for folders in [ROOT.glob(f"build/{mpi}/lib/python*/site-packages")]
    }
    return (
        "Measured on {cores} cores of {cpu} ({simd}), with Python {python} and torch {torch}. The "
        "peers are Open MPI {openmpi},\nMPICH {mpich} and Intel MPI {intelmpi}, through mpi4py "
        "{mpi4py}."
    ).format(**harness.describe_machine(), **versions)


SECTIONS = {
    "machine": machine_line,
    "headline": one_host.headline_table,
    "sweep": one_host.sweep_table,
    "collectives": one_host.collectives_table,
    "conditions": one_host.conditions_table,
    "large": one_host.large_table,
    "objects": one_host.objects_table,
    "dispatch": one_host.dispatch_table,
    "kernels": one_host.kernels_table,
    "generation": lambda: run_script("generation.py", ranks=2),
    **{name: lambda name=name: communication_table(name) for name in PLANS},
    "training": training_table,
    "hosts collectives": collectives_between_hosts,
    "growth": between_hosts.growth_table,
    "hosts training": lambda: training_table("--hosts=2", "--rounds=11"),
    "ranks": ranks_table,
    "footprint": footprint,
    "actors": lambda: run_script("actors.py"),
    "weights": weights_table,
    "elastic recovery": lambda: run_script("elastic_recovery.py"),
    "elastic step": lambda: run_script("elastic_step.py", ranks=2),
    "first use": lambda: run_script("first_use.py"),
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
