"""A 4-byte all-reduce on many pretended hosts, beside Open MPI, and the sockets that it leaves.

Run with: python benchmarks/growth.py HOSTS...   The last line that it prints is JSON.

Importing torch in each rank would take minutes. So mpirun starts stand-ins, which only hand over
their variables, and the ranks are forked from this process to take their places.
"""

import json
import multiprocessing
import multiprocessing.connection
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

import mesh as mon
from mesh._bench import harness, ranks
from mesh._bench.caches import CacheProbe
from mesh._bench.contenders import CONTENDERS
from mesh._bench.plan import Plan
from mesh._bench.trial import Trial

STAND_IN = """
import json, os, socket, sys
parent = socket.socket(socket.AF_UNIX)
parent.connect(sys.argv[1])
parent.sendall(json.dumps([dict(os.environ), list(os.sched_getaffinity(0))]).encode() + b"\\n")
parent.recv(1)
"""


def count_sockets():
    links = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            links.append(os.readlink(descriptor))
    return len({link for link in links if link.startswith("socket:")})


def run_rank(plan, variables, cores, output):
    os.environ.update(variables)
    os.sched_setaffinity(0, cores)
    before, trials, sockets = count_sockets(), {}, {}
    ranks.join(plan)
    # One library starts after the other, so the new sockets are its own.
    for name in plan.contenders:
        trials[name] = Trial(plan, "all_reduce", 4, CONTENDERS[name]())
        assert trials[name].count_wrong() == 0
        sockets[name], before = count_sockets() - before, count_sockets()
    rows = ranks.measure(plan, "all_reduce", 4, trials, CacheProbe())
    for row in rows:
        mon.all_reduce(most := np.array(sockets[row["contender"]]), "max")
        row["sockets"] = int(most)
    if mon.get_rank() == 0:
        output.write_text(json.dumps(rows))
    mon.barrier()
    mon.shutdown()
    sys.modules["mpi4py.MPI"].Finalize()


def measure(hosts):
    plan = Plan(
        hosts, ["all_reduce"], [4], ["mesh", "openmpi"], hosts=hosts, rounds=7, round_seconds=0.2
    )
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        path, output = str(folder / "socket"), folder / "results.json"
        listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        listener.settimeout(60)
        command = [*harness.launcher(plan), "-I", "-S", "-c", STAND_IN, path]
        stack.enter_context(subprocess.Popen(command, env=os.environ | harness.variables(plan)))
        stand_ins = [stack.enter_context(listener.accept()[0]) for _ in range(hosts)]
        running = {}
        for stand_in in stand_ins:
            with stand_in.makefile() as lines:
                arguments = (plan, *json.loads(lines.readline()), output)
            rank = multiprocessing.get_context("fork").Process(target=run_rank, args=arguments)
            rank.start()
            stack.callback(rank.kill)
            running[rank.sentinel] = rank
        while running:
            rank = running.pop(multiprocessing.connection.wait(list(running))[0])
            rank.join()
            if rank.exitcode != 0:
                sys.exit("a rank failed; see its output above")
        return json.loads(output.read_text())


if __name__ == "__main__":
    print(json.dumps({hosts: measure(int(hosts)) for hosts in sys.argv[1:]}))
