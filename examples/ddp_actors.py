"""One script drives four processes through DDP: python examples/ddp_actors.py [backend] [job]

The backend is "gloo", "mesh", or "mon" for mesh.init() and mesh.distribute(). Without a job the
processes are on this host. With "process", "slurm", "ray" or "torchrun" they are on two hosts.
"""

import asyncio
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mesh as mon
from mesh.actor import Actor, current_rank, endpoint, proc_mesh
from mesh.job import ProcessJob, RayJob, SlurmJob, TorchrunJob

JOBS = {"process": ProcessJob, "slurm": SlurmJob, "ray": RayJob, "torchrun": TorchrunJob}


class Trainer(Actor):
    def __init__(self, backend):
        self.rank = current_rank().rank
        self.backend = backend

    @endpoint
    async def setup(self):
        if self.backend == "mon":
            mon.init()
        else:
            dist.init_process_group(self.backend)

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


def start_processes(job):
    if job is None:
        return proc_mesh(gpus=4)
    if job == "ray":
        import ray

        ray.init("auto")
    # The script's end gives the hosts back.
    return JOBS[job]({"trainers": 2}).state().trainers.spawn_procs({"gpus": 2})


async def main(backend="gloo", job=None):
    procs = await start_processes(job)
    actors = await procs.spawn("ddp_actor", Trainer, backend)
    await actors.setup.call()
    sums = await actors.demo_basic.call()
    await actors.cleanup.call()
    for point, total in sums.items():
        print(f"rank {point.rank}: the parameters add up to {total:.6f}")


asyncio.run(main(*sys.argv[1:]))
