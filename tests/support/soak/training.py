"""Training under elastic(), with faults at random moments. Its result must be one process's."""

import itertools
import random
import signal
import time
from contextlib import closing

import pytest

from support.elastic import SAMPLES, STEPS_PER_EPOCH, Job, check
from support.network import routed_network
from support.ranks import TINY, RankFailed

FAULTS_PER_WORLD = 20
TIMEOUT = 2


class Scene:
    def __init__(self, seed, record, network):
        self.random = random.Random(seed)
        self.record, self.network = record, network
        self.size = self.random.randint(3, 5)
        self.hosts = [self.random.randrange(3) for _ in range(self.size)]
        if network:
            self.hosts = [network.hosts[host] for host in self.hosts]
        env = self.random.choice([{}, TINY]) | {"MESH_OVERLAP": self.random.choice("01")}
        self.job = Job(self.size, self.hosts if network or seed % 2 else None, env)
        self.options = {"accumulate": self.random.choice([1, 1, 2, 3]), "scale": seed % 3 == 0}
        self.loading = {"num_workers": int(seed % 5 == 0), "persistent_workers": seed % 5 == 0}
        self.members = []  # These are in the order of their ranks.

    def start(self, ranks):
        self.job.train(on=ranks, elastic={"timeout": TIMEOUT}, loading=self.loading, **self.options)

    def absent(self):
        return sorted(set(range(self.size)) - set(self.members))

    def settle(self, fault, lost=(), since=None):
        self.members = [rank for rank in self.members if rank not in lost]
        stepped = self.job.await_step(self.members)
        self.record.faults[fault] += 1
        if since is not None:
            self.record.delays[fault].append(stepped - since)

    def kill(self):
        victim = self.random.choice(self.members)
        self.job.signal(victim, signal.SIGKILL)
        self.settle("kill", [victim], time.monotonic())

    def kill_during_recovery(self):
        first, second = self.random.sample(self.members, 2)
        self.job.signal(first, signal.SIGKILL)
        time.sleep(self.random.uniform(0, 0.08))
        self.job.signal(second, signal.SIGKILL)
        self.record.faults["kill"] += 1
        self.settle("kill during a recovery", [first, second], time.monotonic())

    def join(self):
        self.start([rank := self.random.choice(self.absent())])
        self.members.append(rank)
        self.settle("join")

    def kill_during_join(self):
        self.start([rank := self.random.choice(self.absent())])
        time.sleep(self.random.uniform(0, 0.5))
        victim = self.random.choice([*self.members, rank] if len(self.members) > 1 else [rank])
        self.job.signal(victim, signal.SIGKILL)
        self.members.append(rank)
        self.record.faults["join"] += 1
        self.settle("kill during a join", [victim])

    def short_stop(self):
        victim = self.random.choice(self.members)
        self.job.signal(victim, signal.SIGSTOP)
        time.sleep(self.random.uniform(0, 0.3))
        self.job.signal(victim, signal.SIGCONT)
        self.settle("short stop")

    def lasting_stop(self):
        victim = self.random.choice(self.members[len(self.members) == 2 :])
        self.job.signal(victim, signal.SIGSTOP)
        self.settle("lasting stop", [victim], time.monotonic())
        self.job.signal(victim, signal.SIGCONT)
        with pytest.raises(RankFailed, match="was left out"):
            self.job.results([victim])

    def cutting(self):
        host = self.hosts[self.random.choice(self.members)]
        pairs = itertools.product([host], [other for other in self.network.hosts if other != host])
        here = [rank for rank in self.members if self.hosts[rank] == host]
        return here, self.network.dropping([p for pair in pairs for p in (pair, pair[::-1])])

    def short_cut(self):
        with self.cutting()[1]:
            time.sleep(self.random.uniform(0, 0.3))
        self.settle("short cut")

    def lasting_cut(self):
        here, cut = self.cutting()
        there = [rank for rank in self.members if rank not in here]
        losers = min(here, there, key=lambda side: (len(side), self.members[0] in side))
        with cut:
            self.settle("lasting cut", losers, time.monotonic())
            for rank in losers:
                with pytest.raises(RankFailed, match="no majority"):
                    self.job.results([rank])

    def choose_fault(self):
        count, has_room = len(self.members), bool(self.absent())
        is_spread = self.network and len({self.hosts[rank] for rank in self.members}) > 1
        weights = {
            self.kill: 6 * (count > 1),
            self.kill_during_recovery: 4 * (count > 2),
            self.join: 12 * has_room,
            self.kill_during_join: 4 * has_room,
            self.short_stop: 1,
            self.lasting_stop: 1.5 * (count > 1),
            self.short_cut: 2 * bool(is_spread),
            self.lasting_cut: 3 * bool(is_spread),
        }
        return self.random.choices(list(weights), list(weights.values()))[0]

    def play(self, faults):
        with closing(self.job):
            self.members = list(range(self.size))
            self.start(self.members)
            self.job.await_step(self.members)
            while self.record.faults.total() < faults:
                time.sleep(self.random.uniform(0, 0.03))
                self.choose_fault()()
            outcomes = self.job.finish(self.members)
        check(outcomes, **self.options)
        assert [worlds[-1][0] for _, _, worlds in outcomes] == list(range(len(self.members)))
        epochs = outcomes[0][0]
        self.record.checked.update(samples=epochs * SAMPLES, batches=epochs * STEPS_PER_EPOCH)


def run_on_one_host(seed, record, faults=FAULTS_PER_WORLD):
    Scene(seed, record, None).play(faults)


def run_across_namespaces(seed, record):
    with routed_network(3) as network:
        Scene(seed, record, network).play(FAULTS_PER_WORLD)
