"""The soak's worlds on this machine's own network, under SIGKILL, SIGSTOP and Ctrl-C."""

import random
import signal
import time

from support.ranks import NO_DIRECT_COPY, TINY, Ranks
from support.soak.program import join, run_program
from support.system import is_gone

LARGEST, LARGEST_TINY, BURST = 1 << 17, 2000, 4000


def stop_and_resume(world, chance, record):
    for _ in range(chance.randint(0, 2)):
        time.sleep(chance.uniform(0, 0.2))
        world.signal(stopped := chance.randrange(world.size), signal.SIGSTOP)
        time.sleep(chance.uniform(0, 0.06))
        world.signal(stopped, signal.SIGCONT)
        record.faults["SIGSTOP"] += 1


def end_by_signal(world, victim, number, record, label):
    """Every survivor must name a killed rank, and only the interrupted one may see Ctrl-C."""
    world.signal(victim, number)
    struck = time.monotonic()
    record.faults[number.name] += 1
    living = [rank for rank in range(world.size) if number != signal.SIGKILL or rank != victim]
    for outcome in record.collect(world, living):
        if number == signal.SIGKILL:
            assert (outcome.error, outcome.blamed) == ("PeerDiedError", victim), (victim, outcome)
            record.delays[label].append(outcome.when - struck)
        else:
            assert outcome.error, (victim, outcome)
            assert (outcome.error == "KeyboardInterrupt") == (outcome.rank == victim), outcome


def run_world(seed, record):
    """One program is stopped and resumed a few times, and then ends in order or by a signal."""
    chance = random.Random(seed)
    size = chance.randint(2, 8)
    route = chance.choice(["direct", "direct", "fallback", "tiny", "hosts"])
    hosts = [rank % 2 for rank in range(size)] if route == "hosts" else None
    ending = chance.choice([None, signal.SIGKILL, signal.SIGKILL, signal.SIGINT])
    world = Ranks(size, {"fallback": NO_DIRECT_COPY, "tiny": TINY}.get(route), hosts, init=False)
    pids = [world.pid(rank) for rank in range(size)]
    try:
        world.run(join)
        until = time.monotonic() + (0.5 if ending is None else 40)
        world.start(run_program, seed, LARGEST_TINY if route == "tiny" else LARGEST, BURST, until)
        time.sleep(0.1)
        stop_and_resume(world, chance, record)
        time.sleep(chance.uniform(0, 0.4))
        if ending is None:
            for outcome in record.collect(world):
                assert outcome.error is None, outcome
        else:
            label = "SIGKILL, between pretended hosts" if hosts else "SIGKILL, on one host"
            end_by_signal(world, chance.randrange(size), ending, record, label)
    finally:
        world.close()
    assert all(map(is_gone, pids))
