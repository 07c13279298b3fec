"""Two producers stream batches to two trainers.

    mesh run -n 4 examples/producers_and_trainers.py

Only the trainers know of the trainers' group. The batches vary in shape, and the trainers send
their weights back now and then. The buffer limit makes a producer wait for a slow trainer.
"""

import os
import time

import torch
from torch import nn

import mesh as mon

PRODUCERS, TRAINERS = [0, 1], [2, 3]
BATCHES, WEIGHTS = 0, 1  # Tags.
STEPS = 200


def produce(trainer: int, model: nn.Module) -> None:
    version = 0
    for _ in range(STEPS):
        while mon.probe(trainer, tag=WEIGHTS) is not None:
            version, weights = mon.recv_object(trainer, tag=WEIGHTS)
            model.load_state_dict(weights)
        inputs = torch.randn(int(torch.randint(256, 2048, ())), 16)
        batch = {"inputs": inputs, "targets": inputs.sum(1, keepdim=True), "version": version}
        mon.send_object(batch, trainer, tag=BATCHES)
    while version < STEPS:
        version, weights = mon.recv_object(trainer, tag=WEIGHTS)
    print(f"producer {mon.get_rank()} ends with the weights of step {version}")


def train(producer: int, model: nn.Module) -> None:
    model = mon.distribute(model, group=mon.new_group(TRAINERS))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(1, STEPS + 1):
        batch = mon.recv_object(producer, tag=BATCHES)
        loss = nn.functional.mse_loss(model(batch["inputs"]), batch["targets"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.002)  # A slow trainer.
        if step % 20 == 0:
            mon.isend_object((step, model.state_dict()), producer, tag=WEIGHTS)
    print(
        f"trainer {mon.get_rank()}: loss {loss.item():.6f}, "
        f"last batch made with the weights of step {batch['version']}"
    )


os.environ.setdefault("MESH_BUFFER_LIMIT", "1M")
mon.init()
if mon.get_world_size() != 4:
    raise SystemExit("this example needs 4 ranks")
rank = mon.get_rank()
if rank in PRODUCERS:
    produce(TRAINERS[PRODUCERS.index(rank)], nn.Linear(16, 1))
else:
    train(PRODUCERS[TRAINERS.index(rank)], nn.Linear(16, 1))
