"""The two ranks that time messages in turn with ucx_perftest. run_all.py starts them.

Each rank runs its own half of ucx_perftest, on its own core, and sleeps meanwhile.
"""

import os
import subprocess
import time

import psutil

import mesh as mon
from mesh._bench import ranks
from mesh._bench.contenders import CONTENDERS
from mesh._bench.trial import Trial


def perftest_seconds(size, repeats):
    """On rank 1, the mean time of one way."""
    if mon.get_rank() == 0:
        with subprocess.Popen(["ucx_perftest"], stdout=subprocess.DEVNULL) as server:
            while server.poll() is None and not psutil.Process(server.pid).net_connections():
                time.sleep(0.005)
            mon.barrier()
        assert server.returncode == 0, "the server of ucx_perftest failed"
        return None
    mon.barrier()
    test = f"-t tag_lat -s {size} -n {repeats} -w {repeats // 4 + 1} -f -v"
    output = subprocess.check_output(["ucx_perftest", "127.0.0.1", *test.split()], text=True)
    header, values = ([*map(str.strip, line.split(","))] for line in output.splitlines()[-2:])
    return float(values[header.index("overall_lat")]) / 1e6


def measure_all(plan):
    rows = []
    for size in plan.sizes:
        trial = Trial(plan, "message", size, CONTENDERS["mesh"]())
        repeats, rounds = ranks.calibrate(trial, plan), {"mesh": [], "ucx_perftest": []}
        for _ in range(plan.rounds):
            trial.time_loop(repeats // 4 + 1)
            rounds["mesh"].append(trial.time_loop(repeats))
            rounds["ucx_perftest"].append(perftest_seconds(size, repeats))
        mon.broadcast_object_list(rounds["ucx_perftest"], 1)
        case = {"operation": "message", "bytes": size, "wrong": trial.count_wrong()}
        rows += [case | {"contender": name} | ranks.quartiles(rounds[name]) for name in rounds]
    return rows


if __name__ == "__main__":
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[mon.get_rank() % len(cores)]])
    ranks.serve(measure_all)
