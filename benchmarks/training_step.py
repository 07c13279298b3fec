"""A training step on 2 ranks of one thread each.

Run with: mesh run -n 2 benchmarks/training_step.py
"""

import argparse
import copy
import json
import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mesh as mon
from mesh._cli.options import positive_integer


def linears(width):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))


def transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


MODELS = {
    "Linear(10, 5)": (lambda: nn.Linear(10, 5), (8, 10)),
    "4 x Linear(256, 256)": (lambda: linears(256), (32, 256)),
    "4 x Linear(1024, 1024)": (lambda: linears(1024), (32, 1024)),
    "4 transformer layers": (transformer, (4, 32, 256)),
}
ROUNDS, ROUND_SECONDS = 31, 0.05


class Trainer:
    def __init__(self, model, batch):
        self.model, self.batch = model, batch
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def seconds_per_step(self, steps):
        mon.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            loss = self.model(self.batch).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        seconds = np.array((time.perf_counter() - start) / steps)
        mon.all_reduce(seconds, "max")
        return float(seconds)


def measure(name, wrappers, rounds):
    make, shape = MODELS[name]
    torch.manual_seed(0)
    model = make()
    torch.manual_seed(mon.get_rank())
    batch = torch.randn(shape)
    trainers = {way: Trainer(wrap(copy.deepcopy(model)), batch) for way, wrap in wrappers.items()}
    warm = {
        way: [trainer.seconds_per_step(3) for _ in range(2)][-1]
        for way, trainer in trainers.items()
    }
    # After the same steps, the synced models must have the same gradients.
    ours, theirs = (
        [p.grad for p in trainers[way].model.parameters()]
        for way in ("mon.distribute", "DDP on Gloo")
    )
    torch.testing.assert_close(ours, theirs)

    times = {way: [] for way in trainers}
    for _ in range(rounds):
        for way, trainer in trainers.items():
            trainer.seconds_per_step(1)
            times[way].append(trainer.seconds_per_step(max(3, int(ROUND_SECONDS / warm[way]))))
    for way, seconds in times.items():
        low, median, high = np.percentile(seconds, [25, 50, 75]) * 1e3
        yield {
            "model": name,
            "contender": way,
            "median_ms": median,
            # Round by round, so that a machine whose speed drifts does not decide it.
            "ratio": np.median(np.divide(seconds, times["no communication"])),
            "low_quartile_ms": low,
            "high_quartile_ms": high,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument(
        "--hosts", type=positive_integer, default=1, help="split the ranks into pretended hosts"
    )
    parser.add_argument("--rounds", type=positive_integer, default=ROUNDS)
    options = parser.parse_args()
    if options.hosts > mon.get_world_size():
        parser.error("--hosts must be at most the number of ranks")
    if options.hosts > 1:
        os.environ["MESH_HOST_ID"] = str(mon.get_rank() * options.hosts // mon.get_world_size())
    torch.set_num_threads(1)
    mon.init()
    gloo = dist.new_group(backend="gloo")
    wrappers = {
        "no communication": lambda model: model,
        "mon.distribute": mon.distribute,
        "DDP on mesh": DistributedDataParallel,
        "DDP on Gloo": lambda model: DistributedDataParallel(model, process_group=gloo),
    }
    results = []
    for name in MODELS:
        rows = list(measure(name, wrappers, options.rounds))
        results += rows
        for row in rows if mon.get_rank() == 0 else []:
            median, spread = row["median_ms"], row["high_quartile_ms"] - row["low_quartile_ms"]
            print(
                f"{name:<24}{row['contender']:<18}{median:8.3f} ms  "
                f"spread {spread / median:4.0%}  {row['ratio']:5.2f} x"
            )
    if options.json and mon.get_rank() == 0:
        options.json.write_text(
            json.dumps({"format_version": 1, "results": results}, indent=1) + "\n"
        )


if __name__ == "__main__":
    main()
