"""Seeded random programs under SIGKILL, SIGSTOP and Ctrl-C. `make soak` runs this.

Each world runs one program, is stopped and resumed a few times, and then ends in good order, by
the death of a rank, or by Ctrl-C on one. Every payload is checked in full.
"""

import argparse
import multiprocessing
import random
import re
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from support.ranks import NO_DIRECT_COPY, TINY, Ranks, start_server
from support.system import is_gone

import mesh as mon
from mesh._runtime.world import end_session

LARGEST = 1 << 17  # Elements.
BURST = 4000
PATTERN = np.random.default_rng(0).integers(1 << 20, size=2 * LARGEST)


class Program:
    """The same steps on every rank, drawn from a seed."""

    def __init__(self, rank, size, seed, largest):
        self.rank, self.size, self.largest = rank, size, largest
        self.chance = random.Random(seed)
        self.messages = 0

    def payload(self, rank, salt, count):
        return PATTERN[salt : salt + count] + rank

    def draw(self):
        count = int(self.largest ** self.chance.random())
        return self.chance.randrange(LARGEST), count

    def partners(self):
        order = self.chance.sample(range(self.size), self.size)
        place = order.index(self.rank)
        return order[(place + 1) % self.size], order[place - 1]

    def burst(self):
        (to, source), (salt, _) = self.partners(), self.draw()
        width, window = self.chance.choice((1, 3, 5)), self.chance.choice((50, 400))
        sent = self.payload(self.rank, salt, BURST * width).reshape(BURST, width)
        received = np.zeros_like(sent)
        expected = self.payload(source, salt, BURST * width).reshape(BURST, width)
        done = 0
        try:
            for start in range(0, BURST, window):
                for row in sent[start : start + window]:
                    mon.send(row, to)
                for row in received[start : start + window]:
                    mon.recv(row, source)
                    done += 1
        finally:
            assert np.array_equal(received[:done], expected[:done]), "a wrong byte in a burst"
            self.messages += done

    def messages_out_of_order(self):
        to, source = self.partners()
        plans = [self.draw() for _ in range(4)]
        send = self.chance.choice((mon.send, mon.isend))
        works = [
            send(self.payload(self.rank, *plan), to, tag=tag + 1) for tag, plan in enumerate(plans)
        ]
        for tag in self.chance.sample(range(4), 4):
            mon.recv(received := np.zeros(plans[tag][1], np.int64), source, tag=tag + 1)
            self.check(received, self.payload(source, *plans[tag]))
        for work in filter(None, works):
            work.wait()

    def objects(self):
        (to, source), plan = self.partners(), self.draw()
        mon.send_object({"data": self.payload(self.rank, *plan)}, to, tag=9)
        self.check(mon.recv_object(source, tag=9)["data"], self.payload(source, *plan))

    def collective(self):
        salt, count = self.draw()
        name = self.chance.choice(
            ("all_reduce", "broadcast", "all_gather_single", "all_to_all_single")
        )
        everyone = np.stack([self.payload(rank, salt, count) for rank in range(self.size)])
        own = mon.empty(count, dtype=torch.int64).numpy() if salt % 2 else np.empty(count, np.int64)
        own[:] = everyone[self.rank]
        output = np.zeros_like(everyone)
        arguments, result, expected = {
            "all_reduce": ((own,), own, everyone.sum(0)),
            "broadcast": ((own, salt % self.size), own, everyone[salt % self.size]),
            "all_gather_single": ((output, own), output, everyone),
            "all_to_all_single": (
                (output, everyone * self.rank),
                output,
                np.outer(range(self.size), own),
            ),
        }[name]
        if work := getattr(mon, name)(*arguments, async_op=self.chance.random() < 0.3):
            work.wait()
        assert np.array_equal(result, expected), f"a wrong byte in {name}"

    def check(self, received, expected):
        assert np.array_equal(received, expected), "a wrong byte in a message"
        self.messages += 1

    def run(self, until):
        steps = [
            self.burst,
            self.messages_out_of_order,
            self.objects,
            self.collective,
            self.collective,
        ]
        over = np.array(False)
        while not over:
            for _ in range(5):
                self.chance.choice(steps)()
            mon.all_reduce(over := np.array(time.monotonic() > until), "max")


def prepare(rank):
    """Ctrl-C is held until the program runs."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def run_program(rank, seed, largest, until):
    """Returns the messages that were checked, how the program ended, and when."""
    program = Program(rank, mon.get_world_size(), seed, largest)
    ending = None
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        program.run(until)
    except (mon.MeshError, KeyboardInterrupt) as error:
        ending = (type(error).__name__, getattr(error, "rank", None), str(error))
    when = time.monotonic()
    end_session(crashed=True)
    return program.messages, ending, when


def run_world(seed, totals, delays):
    chance = random.Random(seed)
    size, route = (
        chance.randint(2, 8),
        chance.choice(["direct", "direct", "fallback", "tiny", "hosts"]),
    )
    hosts = [rank % 2 for rank in range(size)] if route == "hosts" else None
    ending = chance.choice([None, signal.SIGKILL, signal.SIGKILL, signal.SIGINT])
    world = Ranks(size, {"fallback": NO_DIRECT_COPY, "tiny": TINY}.get(route), hosts)
    pids = [world.pid(rank) for rank in range(size)]
    try:
        world.run(prepare)
        until = time.monotonic() + (0.5 if ending is None else 40)
        world.start(run_program, seed, 2000 if route == "tiny" else LARGEST, until)
        time.sleep(0.1)
        for _ in range(chance.randint(0, 2)):
            time.sleep(chance.uniform(0, 0.2))
            world.signal(stopped := chance.randrange(size), signal.SIGSTOP)
            time.sleep(chance.uniform(0, 0.06))
            world.signal(stopped, signal.SIGCONT)
            totals["SIGSTOP"] += 1
        time.sleep(chance.uniform(0, 0.4))
        victim = chance.randrange(size)
        if ending is not None:
            world.signal(victim, ending)
            totals[ending.name] += 1
        struck = time.monotonic()
        living = [rank for rank in range(size) if ending != signal.SIGKILL or rank != victim]
        for rank, (messages, end, when) in zip(living, world.results(living, 30), strict=True):
            totals["messages"] += messages
            if ending == signal.SIGKILL:
                assert end and end[:2] == ("PeerDiedError", victim), (rank, victim, end)
                delays["between hosts" if hosts else "on one host"].append(when - struck)
            elif ending == signal.SIGINT:
                assert end and (end[0] == "KeyboardInterrupt") == (rank == victim), (
                    rank,
                    victim,
                    end,
                )
            else:
                assert end is None, (rank, end)
    finally:
        world.close()
    assert all(map(is_gone, pids))
    totals["worlds"] += 1


def shared_kib():
    return int(re.search(r"Shmem:\s*(\d+)", Path("/proc/meminfo").read_text())[1])


def soak(faults, messages, first_seed=0):
    totals, delays = Counter(), {"on one host": [], "between hosts": []}
    seed = first_seed
    while (
        sum(totals[name] for name in ("SIGKILL", "SIGSTOP", "SIGINT")) < faults
        or totals["messages"] < messages
    ):
        try:
            run_world(seed, totals, delays)
        except BaseException:
            print(f"the world of seed {seed} failed, after {dict(totals)}")
            raise
        if (seed := seed + 1) % 50 == 0:
            print(dict(totals), flush=True)
    return totals, delays


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--messages", type=int, default=100_000_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first world")
    options = parser.parse_args()
    start_server()
    before, start = shared_kib(), time.monotonic()
    totals, delays = soak(options.faults, options.messages, options.seed)
    print(f"passed in {time.monotonic() - start:.0f} s: {dict(totals)}")
    for where, seconds in delays.items():
        median, p99, most = np.percentile(seconds or [np.nan], [50, 99, 100]) * 1e3
        print(f"SIGKILL to error, {where}: median {median:.0f} ms, p99 {p99:.0f}, most {most:.0f}")
    assert not multiprocessing.active_children()
    print(
        f"shared memory left on this machine, beyond that at the start: {shared_kib() - before} KiB"
    )


if __name__ == "__main__":
    import soak as by_name  # The ranks find its functions by their module.

    by_name.main()
