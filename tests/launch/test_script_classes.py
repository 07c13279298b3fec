"""The script's classes and functions, in the processes that its ranks and actors start."""

import functools
import sys

import pytest
from support.system import MESH_RUN, run

import mesh as mon

# Neither of the first two scripts has a __main__ guard. They are given with -c, so that they have
# no file, like a notebook.
RANK = """
import collections, concurrent.futures, multiprocessing, torch, mesh as mon
Sample = collections.namedtuple("Sample", "value")
SCALE, offset = 3, None

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return Sample(index * SCALE)

def set_offset(value):
    global offset
    offset = value

def main(sample):
    return Sample(sample.value + offset)

def work(rank):
    multiprocessing.set_forkserver_preload(["mesh"])
    for method in ("fork", "forkserver"):
        options = {"num_workers": 1, "multiprocessing_context": method}
        (batch,) = torch.utils.data.DataLoader(Data(), 4, **options)
        print(type(batch) is Sample, batch.value.tolist())
    for method in ("fork", "forkserver", "spawn"):
        context = multiprocessing.get_context(method)
        with concurrent.futures.ProcessPoolExecutor(1, context, set_offset, (10,)) as pool:
            print(type(result := pool.submit(main, Sample(1)).result(60)) is Sample, result)

mon.spawn(work)
"""

ACTOR = """
import multiprocessing, mesh as mon
from mesh.actor import Actor, endpoint, proc_mesh

class Mapper(Actor):
    def __init__(self):
        mon.init()
        self.pool, self.functions = multiprocessing.get_context("fork").Pool(1), []
    @endpoint
    def add(self, function):
        self.functions.append(function)
        return [self.pool.apply_async(f, (1,)).get(60) for f in self.functions], function
    @endpoint
    def send(self, value):
        mon.send_object(value, 1)
    @endpoint
    def receive(self):
        return mon.recv_object(0)

with proc_mesh(gpus=2) as procs:
    mappers = procs.spawn("mappers", Mapper)
    first = mappers.slice(gpus=0)
    for scale in (2, 3):
        def times(number):
            return number * scale
        results, returned = first.add.call_one(times).get()
        print(results, returned.__qualname__)
    class Late:
        pass
    first.send.call_one(Late()).get()
    print(type(mappers.slice(gpus=1).receive.call_one().get()) is Late)
"""


@pytest.mark.programs
def test_a_ranks_loaders_and_pools_get_them_by_any_start_method():
    lines = run(sys.executable, "-c", RANK).stdout.splitlines()
    assert lines == ["True [0, 3, 6, 9]"] * 2 + ["True Sample(value=11)"] * 3


@pytest.mark.programs
def test_an_actors_running_pool_gets_each_version_and_a_peer_what_it_never_saw():
    lines = run(sys.executable, "-c", ACTOR).stdout.splitlines()
    assert lines == ["[2] times", "[2, 3] times", "True"]


def test_a_child_that_runs_an_unguarded_script_again_is_told_so(script):
    program = script("""
        import multiprocessing, os, sys
        if __name__ == "__mp_main__":
            import mesh as mon
            mon.init()  # An unguarded script would get here.
        if os.environ["RANK"] == "0":
            child = multiprocessing.get_context("spawn").Process()
            child.start()
            child.join()
            sys.exit(child.exitcode)
    """)
    assert "under `if __name__ ==" in run(*MESH_RUN, "-n", 2, program, status=1).stderr


def test_a_cached_function_travels_by_value():
    @functools.lru_cache(maxsize=3)
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert mon.spawn(lambda rank: (fibonacci(10), fibonacci.cache_info().maxsize)) == [(55, 3)]
