"""The program of each rank of a benchmark. All contenders run in these same processes, in turn."""

from __future__ import annotations

import gc
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import mesh
from mesh._bench.caches import CacheProbe, describe_cores
from mesh._bench.contenders import CONTENDERS, Contender
from mesh._bench.plan import Plan
from mesh._bench.report import print_header, print_row
from mesh._bench.trial import Trial

_MOST_REPEATS = 20_000


def measure(
    plan: Plan, operation: str, size: int, trials: dict[str, Trial], probe: CacheProbe
) -> list[dict[str, Any]]:
    repeats = {name: calibrate(trial, plan) for name, trial in trials.items()}
    rounds: dict[str, list[float]] = {name: [] for name in trials}
    singles: dict[str, list[np.ndarray]] = {name: [] for name in trials}
    crossings = []
    for _ in range(plan.rounds):
        crossings.append(probe.cross_ns())
        for name, trial in trials.items():
            trial.time_each(1)  # The contender before this one has had the caches.
            looped = trial.runs_back_to_back
            singles[name].append(
                trial.time_each(max(1, repeats[name] // 4) if looped else repeats[name])
            )
            rounds[name].append(
                trial.time_loop(repeats[name]) if looped else float(np.median(singles[name][-1]))
            )
    results = []
    for name, trial in trials.items():
        results.append(
            {
                "operation": operation,
                "bytes": size,
                "contender": name,
                **quartiles(rounds[name]),
                "p99_us": np.percentile(np.concatenate(singles[name]), 99) * 1e6,
                "wrong": trial.count_wrong(),
                **describe_cores(crossings),
            }
        )
    return results


def quartiles(rounds: list[float]) -> dict[str, float]:
    low, median, high = np.percentile(rounds, [25, 50, 75]) * 1e6
    return {"median_us": median, "low_quartile_us": low, "high_quartile_us": high}


def calibrate(trial: Trial, plan: Plan) -> int:
    """How many calls fill a round."""
    trial.time_each(2)
    repeats = int(np.clip(plan.round_seconds / 4 / _seconds_per_repeat(trial, 1), 1, 200))
    return int(np.clip(plan.round_seconds / _seconds_per_repeat(trial, repeats), 2, _MOST_REPEATS))


def _seconds_per_repeat(trial: Trial, repeats: int) -> float:
    """The same on all ranks. It includes what is done between calls, such as a barrier."""
    start = time.perf_counter()
    calls = trial.time_each(repeats)
    if trial.runs_back_to_back:
        return float(np.median(calls)) + 1e-6
    mesh.all_reduce(seconds := np.array(time.perf_counter() - start), "max")
    return float(seconds) / repeats


def join(plan: Plan) -> None:
    """Starts mesh, on this rank's pretended host if the plan has those."""
    if plan.hosts > 1 and not plan.launched:
        os.environ["MESH_HOST_ID"] = str(mesh.get_rank() * plan.hosts // plan.ranks)
    mesh.init()
    gc.disable()


def make_contenders(plan: Plan) -> dict[str, Contender]:
    return {name: CONTENDERS[name]() for name in plan.contenders}


def measure_all(plan: Plan, contenders: dict[str, Contender]) -> list[dict[str, Any]]:
    """Rank 0 prints the results as they come."""
    results, probe = [], CacheProbe()
    for operation in plan.operations:
        if mesh.get_rank() == 0:
            print_header(plan, operation)
        names = plan.contenders_for(operation)
        for size in [0] if operation == "barrier" else plan.sizes:
            trials = {name: Trial(plan, operation, size, contenders[name]) for name in names}
            rows = measure(plan, operation, size, trials, probe)
            del trials  # Its buffers are freed before those of the next size are made.
            results += rows
            if mesh.get_rank() == 0:
                for row in rows:
                    print_row(plan, row, rows[0])
    return results


def serve(program: Callable[[Plan], Any]) -> None:
    """The ranks' side of harness.run_program. What `program` returns on rank 0 is the result."""
    plan, output = Plan(**json.loads(sys.argv[1])), Path(sys.argv[2])
    join(plan)
    result = program(plan)
    if mesh.get_rank() == 0:
        output.write_text(json.dumps(result))
    mesh.barrier()


if __name__ == "__main__":
    serve(lambda plan: measure_all(plan, make_contenders(plan)))
