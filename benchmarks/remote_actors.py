"""Calls to another host, beside Monarch's ProcessJob and Ray. run_all.py starts this beside Ray.

All three stay up in one network namespace, and take turns. The script is on none of the hosts.
"""

import os
import time

import monarch.actor
import monarch.job
import numpy as np
import ray
import torch
from actors import time_round

import mesh.actor
import mesh.job

ROUNDS = 15
LARGE = torch.arange(4 << 20, dtype=torch.float32)


def start_actors(api, hosts):
    class Worker(api.Actor):
        @api.endpoint
        def add_one(self, number):
            return number + 1

        @api.endpoint
        def last(self, tensor):
            return tensor[-1].item()

    actors = hosts.spawn_procs({"gpus": 2}).spawn("workers", Worker)
    one = actors.slice(hosts=1, gpus=0)
    return (
        lambda name, value: getattr(one, name).call_one(value).get(),
        lambda name, value: list(getattr(actors, name).call(value).get().values()),
    )


def start_ray():
    @ray.remote(num_cpus=1)
    class Worker:
        def add_one(self, number):
            return number + 1

        def last(self, array):
            return array[-1].item()

    ray.init("auto", log_to_driver=False)
    group = ray.util.placement_group([{"CPU": 2}] * 2, "STRICT_SPREAD")
    place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
    actors = [Worker.options(scheduling_strategy=place(group, n // 2)).remote() for n in range(4)]

    # Ray moves arrays with fewer copies than tensors, and one put() serves all of a node's actors.
    def convert(value):
        return ray.put(value.numpy()) if isinstance(value, torch.Tensor) else value

    def on_all(name, value):
        value = convert(value)
        return ray.get([getattr(actor, name).remote(value) for actor in actors])

    return lambda name, value: ray.get(getattr(actors[2], name).remote(convert(value))), on_all


def cases(on_one, on_all):
    def check(found, expected):
        assert found == expected

    last = len(LARGE) - 1
    return {
        "one call, there and back": lambda: check(on_one("add_one", 1), 2),
        "a call on 2 hosts of 2": lambda: check(on_all("add_one", 1), [2] * 4),
        "a 16 MiB tensor as argument": lambda: check(on_one("last", LARGE), last),
        "the same, to 2 hosts of 2": lambda: check(on_all("last", LARGE), [last] * 4),
    }


def describe(seconds):
    low, median, high = np.percentile(seconds, [25, 50, 75])
    value, unit = (median * 1e6, "µs") if median < 2e-3 else (median * 1e3, "ms")
    return f"{value:,.{int(value < 100)}f} {unit} ±{(high - low) / 2 / median:.0%}"


def main():
    ours, theirs = mesh.job.ProcessJob({"hosts": 2}), monarch.job.ProcessJob({"hosts": 2})
    contenders = [
        cases(*start_actors(mesh.actor, ours.state().hosts)),
        cases(*start_actors(monarch.actor, theirs.state(cached_path=None).hosts)),
        cases(*start_ray()),
    ]
    for steps in contenders:
        for step in steps.values():
            step()
    time.sleep(5)  # Ray's workers go on starting for a while.
    print("| | mesh | Monarch | Ray | times as fast as the better |\n" + "| --- " * 5 + "|")
    for name in contenders[0]:
        rounds = [[time_round(steps[name], 1) for steps in contenders] for _ in range(ROUNDS)]
        own, *others = np.median(rounds, axis=0)
        cells = " | ".join(map(describe, np.transpose(rounds)))
        print(f"| {name} | {cells} | {min(others) / own:.1f} |", flush=True)
    os._exit(0)  # All processes end with the namespace.


if __name__ == "__main__":
    main()
