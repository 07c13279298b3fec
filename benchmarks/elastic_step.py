"""A step inside elastic() beside one outside. Run with: mesh run -n 2 benchmarks/elastic_step.py

The same loop, with a loader, AdamW and a scheduler, runs inside and outside by turns. The ratio is
the median of the pairs' ratios. The ranks' weights must be equal at the end.
"""

import argparse
import time

import numpy as np
import torch
from tables import number, table
from torch import nn

import mesh as mon


def perceptron(width, depth):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers), (width,)


def convolutions():
    blocks = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(8)]
    return nn.Sequential(*(layer for block in blocks for layer in block)), (16, 8, 8)


# Each has its steps in a turn.
MODELS = {
    "2 layers of 32": (lambda: perceptron(32, 2), 60),
    "4 layers of 256": (lambda: perceptron(256, 4), 20),
    "8 convolutions with batch norm": (convolutions, 10),
}


def measure(make, steps, pairs):
    model, shape = make()
    mon.distribute(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10**6)
    loader = mon.data_loader(torch.randn((steps + 3) * 32, *shape), global_batch_size=32)

    def train():
        starts = []
        for batch in loader:
            starts.append(time.perf_counter())
            optimizer.zero_grad()
            ((model(batch) - 1).square().mean() * loader.weight).backward()
            optimizer.step()
            scheduler.step()
        return np.median(np.diff(starts[2:]))

    turns = [train, lambda: mon.elastic(train, model, optimizer, scheduler, loader)]
    seconds = np.zeros((pairs, 2))
    for pair in range(pairs):
        for turn in (pair % 2, 1 - pair % 2):
            seconds[pair, turn] = turns[turn]()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    mon.broadcast(first := weights.clone(), 0)
    assert torch.equal(weights, first) and weights.isfinite().all()
    low, ratio, high = np.percentile(seconds[:, 1] / seconds[:, 0], [25, 50, 75])
    times = [number(1000 * median) for median in np.median(seconds, axis=0)]
    return [*times, f"{ratio:.3f}", f"{low:.3f} to {high:.3f}"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pairs", type=int, default=101)
options = parser.parse_args()
mon.init()
rows = [[name, *measure(*case, options.pairs)] for name, case in MODELS.items()]
if mon.get_rank() == 0:
    print(table(["model", "outside, ms", "inside, ms", "inside / outside", "its quartiles"], rows))
