"""The soak's worlds across network namespaces, with cut links and lost hosts."""

import os
import random
import signal
import time

from mesh._bootstrap.placement import JOB_VARIABLE
from support.namespaces import enter_network
from support.network import rank_variables, routed_network
from support.ranks import TINY, Ranks
from support.soak.program import LARGEST, connect_to_all, join, run_program
from support.soak.signals import LARGEST_TINY, end_by_signal, stop_and_resume
from support.system import is_gone

BURST, MOST_RANKS = 400, 8
# TCP doubles its pauses between tries, so it resumes at most twice this long after the cut began.
# That is well within mesh's limit on silence, around which the long cuts end.
SHORT_CUT, LONG_CUT = (0.1, 2), (4, 12)
CUTS = ("both ways", "one way", "between two hosts only", "unplugged")


class Scene:
    """A world of 2 to 5 hosts with 1 to 3 ranks each, and the faults that can befall it."""

    def __init__(self, seed, chance, network, world, host_of, largest, record):
        self.seed, self.chance, self.network, self.world = seed, chance, network, world
        self.host_of, self.largest, self.record = host_of, largest, record

    def start(self, seconds):
        """Starts a program that goes on for this long after the return."""
        # Some faults come while the ranks still make their first connections.
        lead = self.chance.choice([0, 0.02, 0.3, 1]) * self.chance.random()
        until = time.monotonic() + lead + seconds
        self.world.start(run_program, self.seed, self.largest, BURST, until)
        time.sleep(lead)

    def cut(self, kind):
        """Returns a context in which the link is cut, and the hosts on one side of it."""
        hosts = self.chance.sample(self.network.hosts, len(self.network.hosts))
        if kind == "unplugged":
            return self.network.unplugged(hosts[0]), hosts[:1]
        if kind == "between two hosts only":
            hosts = hosts[:2]
        side = hosts[: self.chance.randrange(1, len(hosts))]
        paths = [(one, other) for one in side for other in hosts if other not in side]
        back = [] if kind == "one way" else [(other, one) for one, other in paths]
        return self.network.dropping(paths + back), side

    def note(self, fault, outcomes, struck):
        self.record.faults[fault] += 1
        for outcome in outcomes:
            if outcome.error:
                assert outcome.error == "PeerDiedError", outcome
                self.record.delays[fault].append(outcome.when - struck)

    def stops(self):
        self.start(1)
        stop_and_resume(self.world, self.chance, self.record)
        for outcome in self.record.collect(self.world):
            assert outcome.error is None, outcome

    def signal(self, number):
        self.start(1000)
        victim = self.chance.randrange(self.world.size)
        end_by_signal(self.world, victim, number, self.record, "SIGKILL, between namespaces")

    def short_cut(self, kind):
        """Nobody may notice."""
        if kind == "unplugged":
            # A rank that dials, and is told that there is no route, gives up at once.
            self.world.run(connect_to_all)
        seconds, (cut, _) = self.chance.uniform(*SHORT_CUT), self.cut(kind)
        self.start(seconds + 0.5)
        with cut:
            time.sleep(seconds)
        for outcome in self.record.collect(self.world):
            assert outcome.error is None, (f"after a cut of {seconds:.1f} s", outcome)
        self.record.faults[f"short cut, {kind}"] += 1

    def long_cut(self, kind):
        """The link returns before, while or after the ranks give up. Each may finish or raise."""
        seconds, (cut, _) = self.chance.uniform(*LONG_CUT), self.cut(kind)
        self.start(seconds + 0.5)
        with cut:
            struck = time.monotonic()
            time.sleep(seconds)
        self.note(f"long cut, {kind}", self.record.collect(self.world), struck)

    def lasting_cut(self, kind):
        """Every rank must raise. If the two sides are fully apart, it names one of the other."""
        cut, side = self.cut(kind)
        self.start(1000)
        with cut:
            struck = time.monotonic()
            outcomes = self.record.collect(self.world)
        self.note(f"lasting cut, {kind}", outcomes, struck)
        is_on_side = [host in side for host in self.host_of]
        for outcome in outcomes:
            assert outcome.error, outcome
            if kind in ("both ways", "unplugged"):
                assert is_on_side[outcome.blamed] != is_on_side[outcome.rank], (is_on_side, outcome)

    def lost_host(self, returns):
        """Its ranks die behind a cut, so no reset tells of it, unless the host comes back."""
        host = self.chance.choice(self.network.hosts)
        others = [other for other in self.network.hosts if other != host]
        lost = [rank for rank, own in enumerate(self.host_of) if own == host]
        living = [rank for rank in range(self.world.size) if rank not in lost]
        paths = [path for other in others for path in ((host, other), (other, host))]
        self.start(1000)
        with self.network.dropping(paths):
            struck = time.monotonic()
            for rank in lost:
                self.world.kill(rank)
            if returns:
                time.sleep(self.chance.uniform(0.5, 5))
            else:
                outcomes = self.record.collect(self.world, living)
        if returns:
            outcomes = self.record.collect(self.world, living)
        self.note("lost host, which comes back" if returns else "lost host", outcomes, struck)
        for outcome in outcomes:
            assert outcome.blamed in lost, (lost, outcome)


FAULTS = [
    *((cut, kind) for kind in CUTS for cut in (Scene.lasting_cut, Scene.long_cut, Scene.short_cut)),
    (Scene.lost_host, False),
    (Scene.lost_host, True),
    (Scene.signal, signal.SIGKILL),
    (Scene.signal, signal.SIGINT),
    (Scene.stops,),
]


def join_from_host(rank, host_of):
    enter_network(host_of[rank].name)
    del os.environ[JOB_VARIABLE]  # With it, the ranks would look for each other on their own host.
    os.environ.update(rank_variables(host_of)[rank])
    join(rank)


def run_world(seed, record):
    """The seeds take the faults in turn."""
    chance = random.Random(seed)
    fault, *arguments = FAULTS[seed % len(FAULTS)]
    is_tiny = chance.random() < 0.3
    with routed_network(chance.randint(2, 5)) as network:
        more = [host for host in network.hosts for _ in range(chance.choice([0, 0, 1, 2]))]
        host_of = (network.hosts + more)[:MOST_RANKS]
        if chance.random() < 0.5:
            chance.shuffle(host_of)
        else:
            host_of.sort(key=network.hosts.index)
        world = Ranks(len(host_of), TINY if is_tiny else None, init=False)
        pids = [world.pid(rank) for rank in range(world.size)]
        try:
            world.run(join_from_host, host_of)
            largest = LARGEST_TINY if is_tiny else LARGEST
            fault(Scene(seed, chance, network, world, host_of, largest, record), *arguments)
        except AssertionError as error:
            places = [network.hosts.index(host) for host in host_of]
            raise AssertionError(
                f"{fault.__name__}{arguments} on hosts {places}: {error}"
            ) from None
        finally:
            world.close()
    assert all(map(is_gone, pids))
