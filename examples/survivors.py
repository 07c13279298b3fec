"""Training goes on after a rank is lost: mesh run -n 3 --keep-going examples/survivors.py"""

import os
import signal

import torch
from torch import nn

import mesh as mon

STEPS, FATAL_STEP = 300, 100

mon.init()
rank, size = mon.get_rank(), mon.get_world_size()
torch.manual_seed(rank)
truth = torch.arange(8.0)
model = nn.Linear(8, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
members, step = list(range(size)), torch.zeros((), dtype=torch.int64)

while step < STEPS:
    try:
        # Only the survivors make this group. Some may have finished a step that the others did
        # not, so all go on from the state of the first.
        group = mon.new_group(members)
        mon.distribute(model, group=group)
        mon.broadcast(step, members[0], group)
        while step < STEPS:
            if rank == size - 1 > 0 and step == FATAL_STEP:
                os.kill(os.getpid(), signal.SIGKILL)
            inputs = torch.randn(16, 8)
            optimizer.zero_grad()
            (model(inputs).squeeze(1) - inputs @ truth).square().mean().backward()
            optimizer.step()
            step += 1
    except mon.PeerDiedError as error:
        print(f"rank {rank} lost rank {error.rank} in step {step}, and goes on")
        members.remove(error.rank)

print(f"rank {rank} ends with the error {(model.weight - truth).norm():.6f}, among {members}")
