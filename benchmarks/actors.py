"""mesh's actors beside Monarch's, on 4 processes each. Run with: python benchmarks/actors.py

Both meshes stay up, and take turns. Each start is timed in a fresh script that has torch loaded.
"""

import asyncio
import importlib
import importlib.util
import subprocess
import sys
import time

import numpy as np
import psutil
import torch

ROUNDS, STARTS, IN_FLIGHT = 15, 7, 500
LIBRARIES = ["mesh", *(["monarch"] if importlib.util.find_spec("monarch") else [])]


def start(library, count=4):
    api = importlib.import_module(f"{library}.actor")

    class Worker(api.Actor):
        def __init__(self):
            importlib.import_module("torch")

        @api.endpoint
        def add_one(self, number):
            return number + 1

        @api.endpoint
        def last(self, tensor):
            return tensor[-1].item()

    procs = api.this_host().spawn_procs({"gpus": count})
    actors = procs.spawn("workers", Worker)
    assert list(actors.add_one.call(0).get().values()) == [1] * count
    return procs, actors


def cases(actors):
    """Each case's step, and how many calls that makes."""
    one, large = actors.slice(gpus=0), torch.arange(4 << 20, dtype=torch.float32)

    def one_call():
        assert one.add_one.call_one(1).get() == 2

    async def awaited():
        for number in range(50):
            assert await one.add_one.call_one(number) == number + 1

    def on_all():
        assert list(actors.add_one.call(1).get().values()) == [2] * 4

    def in_flight():
        futures = [one.add_one.call_one(number) for number in range(IN_FLIGHT)]
        assert [future.get() for future in futures] == list(range(1, IN_FLIGHT + 1))

    def tensor():
        assert one.last.call_one(large).get() == len(large) - 1

    return {
        "one call, there and back": (one_call, 1),
        "the same, awaited": (lambda: asyncio.run(awaited()), 50),
        "a call on all 4": (on_all, 1),
        f"each of {IN_FLIGHT} calls in flight": (in_flight, IN_FLIGHT),
        "a 16 MiB tensor as argument": (tensor, 1),
    }


def time_round(step, calls):
    step()
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < 0.15:
        step()
        steps += 1
    return (time.perf_counter() - start) / steps / calls


def time_start(library):
    command = [sys.executable, __file__, library]
    return float(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1])


def time_import():
    """What any start must at least take."""
    began = time.perf_counter()
    code = "import gc, os; gc.disable(); import torch; os._exit(0)"
    subprocess.run([sys.executable, "-c", code], check=True)
    return time.perf_counter() - began


def print_row(name, samples):
    medians = [np.median(seconds) for seconds in samples]
    cells = []
    for seconds, median in zip(samples, medians, strict=True):
        low, high = np.percentile(seconds, [25, 75])
        value, unit = (median * 1e6, "µs") if median < 2e-3 else (median * 1e3, "ms")
        cells.append(f"{value:,.{int(value < 100)}f} {unit} ±{(high - low) / 2 / median:.0%}")
    ratio = f"{medians[-1] / medians[0]:.1f}" if len(samples) > 1 else "not installed | "
    print(f"| {name} | {' | '.join(cells)} | {ratio} |", flush=True)


def idle_share():
    processes = psutil.Process().children(recursive=True)
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(10)
    return (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / 10


def time_beside_crowd(actors):
    """One call, by turns alone and beside 256 idle actors that its caller has also called."""
    step, alone, beside = cases(actors)["one call, there and back"], [], []
    for _ in range(3):
        alone += [time_round(*step) for _ in range(5)]
        crowd, idle = start("mesh", 256)
        beside += [time_round(*step) for _ in range(5)]
        crowd.stop().get()
        del idle
    return np.median(beside) / np.median(alone)


def main():
    imports, *starts = np.transpose(
        [[time_import(), *map(time_start, LIBRARIES)] for _ in range(STARTS)]
    )
    meshes = [start("mesh")]
    idle, crowded = idle_share(), time_beside_crowd(meshes[0][1])
    meshes += map(start, LIBRARIES[1:])
    print("| | mesh | Monarch | lead over Monarch |\n| --- | --- | --- | --- |")
    contenders = [cases(actors) for _, actors in meshes]
    for name in contenders[0]:
        rounds = [[time_round(*steps[name]) for steps in contenders] for _ in range(ROUNDS)]
        print_row(name, np.transpose(rounds))
    print_row("start, with torch imported in each", starts)
    print(f"\nA process that only imports torch takes {np.median(imports) * 1e3:,.0f} ms.")
    print(f"Idle for 10 s, mesh's four actors together use {idle:.2%} of a core.")
    print(f"Beside 256 idle actors, a call takes {crowded:.2f} times as long as alone.")
    for procs, _ in meshes:
        procs.stop().get()


if __name__ == "__main__" and len(sys.argv) > 1:
    importlib.import_module(f"{sys.argv[1]}.actor")
    began = time.perf_counter()
    procs, _ = start(sys.argv[1])
    print(time.perf_counter() - began)
    procs.stop().get()
elif __name__ == "__main__":
    main()
