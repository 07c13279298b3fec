"""Objects beside mpi4py's, and the c10d backend beside torch's own dispatch, on 2 ranks.

benchmarks/run_all.py starts it under each MPI, as harness.run_program does.
"""

import time

import numpy as np
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # Importing it registers the backend "fake".

import mesh as mon
from mesh._bench.ranks import quartiles, serve

M = 1 << 20
OBJECTS = {
    "a small dict, there and back": lambda: {"step": 7, "loss": 0.25, "name": "run", "ids": [1, 2]},
    "a 16 MiB NumPy array, there and back": lambda: np.arange(4 * M, dtype=np.float32),
    "16 MiB of `bytes`, there and back": lambda: bytes(range(256)) * (M // 16),
}


def compare(plan, steps):
    """The steps take turns. Returns the quartiles of each one's time on the slower rank."""

    def time_loop(step, repeats):
        mon.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        mon.all_reduce(seconds := np.array((time.perf_counter() - start) / repeats), "max")
        return float(seconds)

    repeats = {}
    for name, step in steps.items():
        time_loop(step, 2)
        repeats[name] = int(np.clip(plan.round_seconds / time_loop(step, 3), 3, 5000))
    rounds = {name: [] for name in steps}
    for _ in range(plan.rounds):
        for name, step in steps.items():
            rounds[name].append(time_loop(step, repeats[name]))
    return {name: quartiles(seconds) for name, seconds in rounds.items()}


def round_trip(value, send, receive):
    if mon.get_rank() == 0:
        return lambda: (send(value, 1), receive(1))[1]
    return lambda: (send(received := receive(0), 0), received)[1]


def measure_objects(plan):
    from mpi4py import MPI
    from mpi4py.util import pkl5

    world, out_of_band, cases = MPI.COMM_WORLD, pkl5.Intracomm(MPI.COMM_WORLD), {}
    for title, make in OBJECTS.items():
        value = make()
        steps = {
            "mesh": round_trip(value, mon.send_object, mon.recv_object),
            "mpi4py": round_trip(value, world.send, lambda rank: world.recv(None, rank)),
            "pkl5": round_trip(value, out_of_band.send, lambda rank: out_of_band.recv(None, rank)),
        }
        assert all(np.all(step() == value) for step in steps.values())
        cases[title] = compare(plan, steps)

    rank, gathered = mon.get_rank(), [None, None]
    steps = {
        "mesh": lambda: mon.all_gather_object(gathered, rank),
        "mpi4py": lambda: world.allgather(rank),
        "pkl5": lambda: out_of_band.allgather(rank),
    }
    cases["`all_gather_object` of an int"] = compare(plan, steps)
    assert gathered == steps["mpi4py"]() == steps["pkl5"]() == [0, 1]
    return cases


def measure_backend(plan):
    data, cases = torch.zeros(1024), {}
    ours, fake = dist.new_group(backend="mesh"), dist.new_group(backend="fake")
    for title, call in {
        "`dist.all_reduce`, 4 KiB": lambda group: lambda: dist.all_reduce(data, group=group),
        "the same with `async_op=True` and `wait`": lambda group: (
            lambda: dist.all_reduce(data, group=group, async_op=True).wait()
        ),
    }.items():
        data.fill_(1)
        call(ours)()
        assert data.eq(2).all()
        data.zero_()
        steps = {"mesh": call(ours), "fake": call(fake), "direct": lambda: mon.all_reduce(data)}
        cases[title] = compare(plan, steps)
    return cases


if __name__ == "__main__":
    serve(lambda plan: (measure_objects if plan.mpi else measure_backend)(plan))
