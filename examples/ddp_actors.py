"""One script drives four processes through a step of DDP: python examples/ddp_actors.py [backend]

The backend is "gloo", "mesh", or "mon" for mesh.init() and mesh.distribute().
"""

import asyncio
import socket
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mesh as mon
from mesh.actor import Actor, current_rank, endpoint, proc_mesh

WORLD_SIZE = 4


class Trainer(Actor):
    def __init__(self, backend):
        self.rank = current_rank().rank
        self.backend = backend

    @endpoint
    async def setup(self):
        if self.backend == "mon":
            mon.init()
        else:
            dist.init_process_group(self.backend, rank=self.rank, world_size=WORLD_SIZE)

    @endpoint
    async def demo_basic(self):
        device = mon.get_device()
        torch.manual_seed(self.rank)
        model = nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 5)).to(device)
        model = mon.distribute(model) if self.backend == "mon" else DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        inputs, labels = torch.randn(20, 10).to(device), torch.randn(20, 5).to(device)
        nn.functional.mse_loss(model(inputs), labels).backward()
        optimizer.step()
        return sum(parameter.sum().item() for parameter in model.parameters())

    @endpoint
    async def cleanup(self):
        dist.destroy_process_group()


def free_port():
    with socket.create_server(("localhost", 0)) as server:
        return str(server.getsockname()[1])


async def main(backend="gloo"):
    env = {"MASTER_ADDR": "localhost", "MASTER_PORT": free_port()}
    procs = await proc_mesh(gpus=WORLD_SIZE, env=env)
    actors = await procs.spawn("ddp_actor", Trainer, backend)
    await actors.setup.call()
    sums = await actors.demo_basic.call()
    await actors.cleanup.call()
    for point, total in sums.items():
        print(f"rank {point.rank}: the parameters add up to {total:.6f}")


asyncio.run(main(*sys.argv[1:]))
