"""The tables that compare mesh with the fastest of three MPIs, on one host."""

import dataclasses
import itertools
import time

import torch
from tables import NAMES, ROOT, SIZES, K, by_case, grid, number, table, with_spread

from mesh._bench import harness
from mesh._bench.plan import MPIS, OPERATIONS, Plan
from mesh._bench.plot import plot
from mesh._bench.ranks import quartiles
from mesh._bench.report import format_size
from mesh._native import C

BOTH = ["message", "all_reduce"]
# The powers of two, half way between them, and just past each threshold.
SWEEP = sorted(
    {4, 64, 512, *(K << n for n in range(15)), *(3 * K << n for n in range(13))}
    | {size + 64 for size in (4 * K, 16 * K, 32 * K, 128 * K, 256 * K, 512 * K)}
)


def beside(plan, mpi):
    """`make bench` installs MPICH and Intel MPI in folders of their own, as their files clash."""
    prefix = "" if mpi == "openmpi" else str(ROOT / "build" / mpi)
    return dataclasses.replace(plan, contenders=[*plan.contenders, mpi], mpi_prefix=prefix)


def measure(plan, picture=None):
    """Runs the plan beside each MPI. Each case keeps the run in which mesh's lead is least."""
    runs = {mpi: by_case(harness.run(beside(plan, mpi))["results"]) for mpi in MPIS}
    cases = {}
    for case in runs[MPIS[0]]:
        leads = {
            mpi: run[case][mpi]["median_us"] / run[case]["mesh"]["median_us"]
            for mpi, run in runs.items()
        }
        mpi = min(leads, key=leads.get)
        rows = {name: runs[mpi][case][name] for name in plan.contenders}
        fastest = {"contender": "fastest", "mpi": mpi, "lead": leads[mpi], "leads": leads}
        cases[case] = rows | {"fastest": runs[mpi][case][mpi] | fastest}
    if picture:
        drawn = dataclasses.replace(plan, contenders=[*plan.contenders, "fastest"])
        results = [row for rows in cases.values() for row in rows.values()]
        plot(harness.make_report(drawn, results), ROOT / "docs" / picture)
    return cases


def with_lead(rows):
    fastest = rows["fastest"]
    return f"{with_spread(rows['mesh'], 'us')} ({fastest['lead']:.2f} {NAMES[fastest['mpi']][0]})"


def headline_table():
    cases = measure(Plan(2, BOTH, SIZES, ["mesh", "mesh-empty", "gloo"]), "performance.png")
    times = ["mesh, µs", "p99", "with `mon.empty`", "the fastest MPI", "Gloo"]
    return table(
        ["", "size", *times, *(f"lead over {NAMES[mpi]}" for mpi in MPIS), "cache line, ns"],
        [
            [
                operation,
                format_size(size),
                with_spread(rows["mesh"], "us"),
                number(rows["mesh"]["p99_us"]),
                *(with_spread(rows[name], "us") for name in ("mesh-empty", "fastest", "gloo")),
                *(f"{lead:.2f}" for lead in rows["fastest"]["leads"].values()),
                f"{rows['mesh']['cache_line_ns']:.0f}",
            ]
            for (operation, size), rows in cases.items()
        ],
    )


def collectives_table():
    cases = measure(Plan(2, list(OPERATIONS[2:]), SIZES, ["mesh"]))
    return grid({case: with_lead(rows) for case, rows in cases.items()})


def conditions_table():
    plans = {
        "rewritten buffers": Plan(2, BOTH, SIZES[:5], ["mesh"], buffers="rewritten"),
        "cold buffers": Plan(2, BOTH, SIZES[:5], ["mesh"], buffers="cold"),
        "after computing": Plan(2, BOTH, SIZES[:4], ["mesh"], compute_us=1000, round_seconds=0.1),
        "no direct copies": Plan(2, BOTH, SIZES[2:], ["mesh"], direct_copy=False),
    }
    return grid(
        {
            (f"{operation}, {condition}", size): with_lead(rows)
            for condition, plan in plans.items()
            for (operation, size), rows in measure(plan).items()
        }
    )


def large_table():
    cases = measure(Plan(2, BOTH, [256 << 20, 1 << 30], ["mesh"], rounds=5))
    return grid({case: with_lead(rows) for case, rows in cases.items()})


def sweep_table():
    operations = [*BOTH, "all_gather", "all_to_all"]
    cases = measure(Plan(2, operations, SWEEP, ["mesh"], round_seconds=0.015), "sizes.png")
    lines = []
    for operation in operations:
        leads = {size: cases[operation, size]["fastest"]["lead"] for size in SWEEP}
        per_byte = {size: cases[operation, size]["mesh"]["median_us"] / size for size in SWEEP}
        steps = {b: per_byte[b] / per_byte[a] for a, b in itertools.pairwise(SWEEP)}
        weakest, steepest = min(leads, key=leads.get), max(steps, key=steps.get)
        lines.append(
            [
                operation,
                f"{sorted(leads.values())[len(leads) // 2]:.2f}",
                f"{leads[weakest]:.2f}, at {format_size(weakest)}",
                f"{sum(lead < 1 for lead in leads.values())} of {len(leads)}",
                f"{steps[steepest]:.2f} times, at {format_size(steepest)}",
            ]
        )
    leads = ["median lead", "least lead", "sizes at which mesh loses"]
    return table(["", *leads, "largest rise in time per byte"], lines)


def objects_table():
    plan, program = Plan(2, [], [], ["mesh"], rounds=15), str(ROOT / "benchmarks/doors.py")
    runs = {mpi: harness.run_program(beside(plan, mpi), program) for mpi in MPIS}

    def lead(rows, rival):
        return rows[rival]["median_us"] / rows["mesh"]["median_us"]

    lines = []
    for title in runs[MPIS[0]]:
        mpi = min(MPIS, key=lambda mpi: lead(runs[mpi][title], "pkl5"))
        rows = runs[mpi][title]
        times = [with_spread(rows[name], "us") for name in ("mesh", "pkl5", "mpi4py")]
        leads = [f"{lead(rows, rival):.2f}" for rival in ("pkl5", "mpi4py")]
        lines.append([title, *times, *leads, NAMES[mpi]])
    times = ["mesh, µs", "`pkl5`, µs", "plain mpi4py, µs"]
    return table(["", *times, "lead over `pkl5`", "over plain mpi4py", "MPI"], lines)


def dispatch_table():
    plan = Plan(2, [], [], ["mesh"], rounds=15)
    lines = []
    for title, rows in harness.run_program(plan, str(ROOT / "benchmarks/doors.py")).items():
        ours, fake, direct = (rows[name]["median_us"] for name in ("mesh", "fake", "direct"))
        times = [with_spread(rows[name], "us") for name in ("mesh", "fake", "direct")]
        lines.append([title, *times, f"{ours / (fake + direct):.2f}"])
    times = ["on mesh, µs", "on torch's fake backend, µs", "`mon.all_reduce`, µs"]
    return table(["", *times, "the first over the sum of the others"], lines)


def kernels_table(rounds=15, repeats=2000):
    """Sums 16 KiB into 16 KiB, which stay in the first-level cache."""
    every = ["portable", "avx2", "avx512"]
    usable = every[: every.index(C.simd()) + 1] if C.simd() in every else [C.simd()]
    lines = []
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        other, times = torch.ones(16 * K // dtype.itemsize, dtype=dtype), {}
        for _, simd in itertools.product(range(rounds), usable):
            total, start = torch.zeros_like(other), time.perf_counter()
            C.repeat_sum(simd, total, other, repeats)
            times.setdefault(simd, []).append((time.perf_counter() - start) / repeats)
            # A sum of ones stops growing where the format's integers end.
            assert total.eq(min(repeats, 2 / torch.finfo(dtype).eps)).all()
        cells = [with_spread(quartiles(each), "us") for each in times.values()]
        lines.append([str(dtype).removeprefix("torch."), *cells])
    return table(["", *(f"{simd}, µs" for simd in usable)], lines)
