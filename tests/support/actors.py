import torch

import mesh as mon
from mesh.actor import Actor, concurrent_endpoint, current_rank, endpoint
from support.system import EXAMPLES

DDP_EXAMPLE = EXAMPLES / "ddp_actors.py"


class Runner(Actor):
    """Runs the functions that it is sent, as `f(self, *args)`."""

    def __init__(self, setup=None):
        self.log = []
        if setup:
            setup(self)

    @endpoint
    def run(self, function, *args):
        return function(self, *args)

    @endpoint
    async def run_async(self, function, *args):
        return await function(self, *args)

    @concurrent_endpoint
    async def run_concurrently(self, function, *args):
        return await function(self, *args)

    @concurrent_endpoint
    def run_in_thread(self, function, *args):
        return function(self, *args)

    @endpoint
    def echo(self, value=None):
        return value


def values(future):
    return future.get(60).values()


def fail_on(rank):
    if current_rank().rank == rank:
        raise ValueError(f"no good on {rank}")


def total(self, group=None):
    mon.all_reduce(data := torch.full((3,), mon.get_rank() + 1.0), group=group)
    return data[0].item()


def check_ddp_example(output):
    """Compares what the example has printed with the same step in one process."""

    def make(seed):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(10, 10), torch.nn.ReLU(), torch.nn.Linear(10, 5)
        return torch.nn.Sequential(*layers), torch.randn(20, 10), torch.randn(20, 5)

    model = make(0)[0]
    for rank in range(4):
        _, inputs, labels = make(rank)
        (torch.nn.functional.mse_loss(model(inputs), labels) / 4).backward()
    expected = sum((p - 0.001 * p.grad).sum().item() for p in model.parameters())
    sums = [float(line.split()[-1]) for line in output.splitlines() if "add up" in line]
    assert len(sums) == 4 and all(abs(found - expected) < 1e-5 for found in sums), output
