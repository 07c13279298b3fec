"""The soak's ranks: a seeded random program of messages and collectives, all checked in full."""

import random
import signal
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

import mesh as mon
from mesh._runtime.world import end_session

LARGEST, SALTS = 1 << 21, 1 << 17  # Elements.
PATTERN = np.random.default_rng(0).integers(1 << 20, size=SALTS + LARGEST)
COLLECTIVES = (
    "barrier",
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather_single",
    "gather",
    "scatter",
    "reduce_scatter_single",
    "all_to_all_single",
    "all_to_all",
)


@dataclass(frozen=True)
class Outcome:
    """What a rank has checked, and when and how its program ended."""

    rank: int
    checked: Counter
    when: float
    error: str | None
    blamed: int | None
    text: str | None


class Program:
    """The same steps on every rank, drawn from a seed."""

    def __init__(self, rank, size, seed, largest, burst):
        self.rank, self.size, self.largest, self.burst_length = rank, size, largest, burst
        self.chance = random.Random(seed)
        self.checked = Counter()
        everyone = tuple(range(size))
        some = [self.chance.sample(everyone, self.chance.randint(2, size)) for _ in range(2)]
        self.memberships = [everyone] * 4 + [tuple(sorted(ranks)) for ranks in some]
        self.groups = {everyone: None}

    def payload(self, rank, salt, count):
        return PATTERN[salt : salt + count] + rank

    def draw(self):
        count = int(self.largest ** self.chance.random())
        return self.chance.randrange(SALTS), count

    def partners(self):
        order = self.chance.sample(range(self.size), self.size)
        place = order.index(self.rank)
        return order[(place + 1) % self.size], order[place - 1]

    def burst(self):
        (to, source), (salt, _) = self.partners(), self.draw()
        width, window = self.chance.choice((1, 3, 5)), self.chance.choice((50, 400))
        length = self.burst_length
        sent = self.payload(self.rank, salt, length * width).reshape(length, width)
        received = np.zeros_like(sent)
        expected = self.payload(source, salt, length * width).reshape(length, width)
        done = 0
        try:
            for start in range(0, length, window):
                for row in sent[start : start + window]:
                    mon.send(row, to)
                for row in received[start : start + window]:
                    mon.recv(row, source)
                    done += 1
        finally:
            assert np.array_equal(received[:done], expected[:done]), "a wrong byte in a burst"
            self.checked["messages"] += done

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
        """Among all ranks, or among some, who make their group when they first need it."""
        members = self.chance.choice(self.memberships)
        name, root = self.chance.choice(COLLECTIVES), self.chance.choice(members)
        (salt, count), is_async = self.draw(), self.chance.random() < 0.3
        if self.rank not in members:
            return
        if members not in self.groups:
            self.groups[members] = mon.new_group(members)
        arguments, result, expected = self.prepare(name, members, root, salt, count)
        if work := getattr(mon, name)(*arguments, group=self.groups[members], async_op=is_async):
            work.wait()
        assert np.array_equal(result, expected), f"a wrong byte in {name} among {members}"
        self.checked["collectives"] += 1

    def prepare(self, name, members, root, salt, count):
        """The call's arguments, the array that it fills, and what that must then hold."""
        me, is_root, part = members.index(self.rank), self.rank == root, count // len(members)
        own = mon.empty(count, dtype=torch.int64).numpy() if salt % 2 else np.empty(count, np.int64)
        own[:] = self.payload(self.rank, salt, count)
        total = self.payload(0, salt, count) * len(members) + sum(members)
        one, many = np.zeros(part, np.int64), np.zeros((len(members), part), np.int64)

        def rows(values):
            return values[: many.size].reshape(many.shape)

        def row_of_each(row):
            return rows(self.payload(0, salt, count))[row] + np.array(members)[:, None]

        match name:
            case "barrier":
                return (), None, None
            case "all_reduce":
                return (own,), own, total
            case "reduce":
                return (own, root), *((own, total) if is_root else (None, None))
            case "broadcast":
                return (own, root), own, self.payload(root, salt, count)
            case "all_gather_single":
                return (many, own[:part]), many, row_of_each(0)
            case "gather" if is_root:
                return (own[:part], list(many), root), many, row_of_each(0)
            case "gather":
                return (own[:part], None, root), None, None
            case "scatter":
                parts = list(rows(own)) if is_root else None
                return (one, parts, root), one, rows(self.payload(root, salt, count))[me]
            case "reduce_scatter_single":
                return (one, rows(own)), one, rows(total)[me]
            case "all_to_all_single":
                return (many, rows(own)), many, row_of_each(me)
            case "all_to_all":
                # Each pair of ranks has a size of its own.
                sizes = [part // (1 + (self.rank + other) % 3) for other in members]
                outputs, inputs = (
                    [row[:size] for row, size in zip(side, sizes, strict=True)]
                    for side in (many, rows(own))
                )
                filled = np.arange(part) < np.array(sizes)[:, None]
                return (outputs, inputs), many, row_of_each(me) * filled

    def check(self, received, expected):
        assert np.array_equal(received, expected), "a wrong byte in a message"
        self.checked["messages"] += 1

    def run(self, until):
        steps = [
            self.burst,
            self.messages_out_of_order,
            self.objects,
            *[self.collective] * 5,
        ]
        over = np.array(False)
        while not over:
            for _ in range(8):
                self.chance.choice(steps)()
            mon.all_reduce(over := np.array(time.monotonic() > until), "max")


def join(rank):
    """Ctrl-C is held until the program runs, also from the threads that mesh starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    mon.init()


def connect_to_all(rank):
    size = mon.get_world_size()
    for step in range(1, size):
        mon.sendrecv(np.zeros(1), (rank + step) % size, np.zeros(1), (rank - step) % size)


def run_program(rank, seed, largest, burst, until):
    program = Program(rank, mon.get_world_size(), seed, largest, burst)
    ending = (None, None, None)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        program.run(until)
    except (mon.MeshError, KeyboardInterrupt) as error:
        ending = (type(error).__name__, getattr(error, "rank", None), str(error))
    outcome = Outcome(rank, program.checked, time.monotonic(), *ending)
    end_session(crashed=True)
    return outcome
