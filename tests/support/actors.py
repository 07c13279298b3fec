import torch

import mesh as mon
from mesh.actor import Actor, concurrent_endpoint, current_rank, endpoint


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
