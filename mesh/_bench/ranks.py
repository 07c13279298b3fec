"""The program of each rank of a benchmark. All contenders run in these same processes, in turn."""

from __future__ import annotations

import gc
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

import mesh
from mesh._bench.contenders import CONTENDERS
from mesh._bench.plan import Plan
from mesh._bench.report import print_header, print_row
from mesh._bench.trial import Trial

_MOST_REPEATS = 20_000


def measure(
    plan: Plan, operation: str, size: int, trials: dict[str, Trial]
) -> list[dict[str, Any]]:
    repeats = {name: _calibrate(trial, plan) for name, trial in trials.items()}
    rounds: dict[str, list[float]] = {name: [] for name in trials}
    singles: dict[str, list[np.ndarray]] = {name: [] for name in trials}
    for _ in range(plan.rounds):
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
        low, median, high = np.percentile(rounds[name], [25, 50, 75]) * 1e6
        results.append(
            {
                "operation": operation,
                "bytes": size,
                "contender": name,
                "median_us": median,
                "low_quartile_us": low,
                "high_quartile_us": high,
                "p99_us": np.percentile(np.concatenate(singles[name]), 99) * 1e6,
                "wrong": trial.count_wrong(),
            }
        )
    return results


def _calibrate(trial: Trial, plan: Plan) -> int:
    trial.time_each(2)
    seconds, between = plan.round_seconds, 1e-6 + plan.compute_us / 1e6
    repeats = int(np.clip(seconds / 4 / (trial.time_each(1)[0] + between), 1, 200))
    each = np.median(trial.time_each(repeats)) + between
    return int(np.clip(seconds / each, 2, _MOST_REPEATS))


def main() -> None:
    plan, output = Plan(**json.loads(sys.argv[1])), Path(sys.argv[2])
    if plan.hosts > 1:
        os.environ["MESH_HOST_ID"] = str(mesh.get_rank() * plan.hosts // plan.ranks)
    mesh.init()
    contenders = {name: CONTENDERS[name]() for name in plan.contenders}
    gc.disable()
    results = []
    for operation in plan.operations:
        if mesh.get_rank() == 0:
            print_header(plan, operation)
        for size in [0] if operation == "barrier" else plan.sizes:
            rows = measure(
                plan,
                operation,
                size,
                {name: Trial(plan, operation, size, c) for name, c in contenders.items()},
            )
            results += rows
            if mesh.get_rank() == 0:
                for row in rows:
                    print_row(plan, row, rows[0])
    if mesh.get_rank() == 0:
        output.write_text(json.dumps(results))
    mesh.barrier()


if __name__ == "__main__":
    main()
