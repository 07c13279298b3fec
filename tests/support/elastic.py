"""A training run under elastic(), the same run in plain torch, and processes that come and go."""

import os
import signal
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

import mesh as mon
from mesh._launch.environment import JobEnvironment
from support.namespaces import enter_network
from support.network import rank_variables
from support.ranks import Ranks
from support.system import eventually

# The last batch of an epoch has two samples, so some ranks get none.
SAMPLES, BATCH = 62, 12
STEPS_PER_EPOCH = 6


class Net(nn.Module):
    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        # With the usual eps, a batch of two would amplify rounding errors from step to step.
        layers = nn.Linear(4, 8, bias=False), norm(8, eps=1.0), nn.Tanh(), nn.Linear(8, 1)
        self.body = nn.Sequential(*layers)
        # Each step adds to a sample's entry how often the sample was in it.
        self.tally = nn.Parameter(torch.zeros(SAMPLES))
        self.double()

    def loss(self, index, x, y):
        return (self.body(x) - y).square().mean() - self.tally[index].mean()


class Plan:
    """A state of the user's own."""

    def __init__(self):
        self.batches, self.is_done, self.on_load = 0, False, lambda: None

    def state_dict(self):
        return {"batches": self.batches, "is_done": self.is_done}

    def load_state_dict(self, state):
        self.on_load()
        vars(self).update(state)


class Run:
    """With `accumulate`, each step takes that many batches. `scale` adds a GradScaler."""

    def __init__(self, norm, accumulate=1, scale=False):
        generator = torch.Generator().manual_seed(1)
        x, y = (torch.randn(SAMPLES, n, generator=generator, dtype=torch.float64) for n in (4, 1))
        self.data = torch.utils.data.TensorDataset(torch.arange(SAMPLES), x, y)
        self.model, self.accumulate, self.plan = Net(norm), accumulate, Plan()
        self.optimizer = torch.optim.SGD(self.model.body.parameters(), lr=0.02, momentum=0.5)
        self.counter = torch.optim.SGD([self.model.tally], lr=1)
        schedules = torch.optim.lr_scheduler
        self.by_step = schedules.ExponentialLR(self.optimizer, 0.999)
        self.by_epoch = schedules.ExponentialLR(self.optimizer, 0.99)
        self.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=7, enabled=scale)

    def take(self, batch, weight, at=lambda point: None):
        self.plan.batches += 1
        at("forward")
        loss = self.model.loss(*batch) * weight
        self.scaler.scale(loss).backward()
        if self.plan.batches % self.accumulate == 0:
            self.scaler.unscale_(self.optimizer)
            at("before the step")
            self.model.tally.grad.ne_(0).neg_() if self.accumulate > 1 else self._count()
            self.counter.step()
            self.scaler.step(self.optimizer)
            at("after the step")
            self.scaler.update()
            self.by_step.step()
            self.model.zero_grad()

    def _count(self):
        """A sample that was in the batch twice would have twice the smallest gradient."""
        gradient = self.model.tally.grad
        gradient.div_(gradient[gradient != 0].abs().min()).round_()

    def result(self):
        rates = [self.optimizer.param_groups[0]["lr"], self.scaler.get_scale(), self.plan.batches]
        return self.model.state_dict() | {"rates": torch.tensor(rates, dtype=torch.float64)}


def train_alone(epochs, **options):
    """The answer, without mesh."""
    run = Run(nn.BatchNorm1d, **options)
    for epoch in range(epochs):
        order = torch.from_numpy(np.random.RandomState([0, 0, epoch]).permutation(SAMPLES))
        for indices in order.split(BATCH):
            run.take(run.data[indices], 1)
        run.by_epoch.step()
    return run.result()


def train_elastic(folder, epochs, at=None, elastic=None, loading=None, **options):
    """Runs until `epochs`, or until the file "stop" exists. `at(point, batch)` makes the faults.

    Returns the epochs, the result, and the rank and world size of each call of `train`.
    """
    mon.init()
    run, worlds = Run(mon.SyncBatchNorm, **options), []
    plan, log = run.plan, os.open(Path(folder, "steps"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    mon.distribute(run.model)
    loader = mon.data_loader(run.data, global_batch_size=BATCH, shuffle=True, **loading or {})
    mon.barrier()

    def reach(point):
        if at is not None:
            at(point, plan.batches)

    plan.on_load = lambda: reach("loading")
    run.model.body[0].weight.register_hook(lambda _: reach("backward"))

    def train():
        worlds.append((mon.get_rank(), mon.get_world_size()))
        while not plan.is_done:
            for batch in loader:
                run.take(batch, loader.weight, reach)
                os.write(log, f"{os.getpid()} {worlds[-1][1]} {time.monotonic()}\n".encode())
            reach("between epochs")
            if STEPS_PER_EPOCH % run.accumulate == 0:
                assert run.model.tally.tolist() == [loader.epoch] * SAMPLES
            stops = torch.tensor(loader.epoch >= epochs or Path(folder, "stop").exists())
            mon.all_reduce(stops, "max")
            run.by_epoch.step()
            plan.is_done = bool(stops)
        reach("the end")
        return loader.epoch

    states = (run.model, run.optimizer, run.counter, run.by_step, run.by_epoch, run.scaler, plan)
    try:
        return mon.elastic(train, *states, loader, **elastic or {}), run.result(), worlds
    finally:
        os.close(log)


def check(outcomes, **options):
    """All ranks have the same bits, and those are the undisturbed run's up to rounding."""
    epochs, first, _ = outcomes[0]
    torch.testing.assert_close(first, train_alone(epochs, **options), rtol=1e-8, atol=1e-9)
    for other_epochs, result, _ in outcomes:
        assert other_epochs == epochs
        torch.testing.assert_close(result, first, rtol=0, atol=0)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Job:
    """Ranks that go by the launcher's numbers, and can be started again.

    `hosts` has a pretended host, or a `Host` of support.network, for each rank.
    """

    def __init__(self, size, hosts=None, env=None):
        self._stack = ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        (self.folder / "steps").touch()
        self._hosts = hosts or [None] * size
        self._has_networks = hasattr(self._hosts[0], "address")
        self.ranks = {}
        launcher = self._stack.enter_context(closing(JobEnvironment(size, env)))
        self.log = launcher.log
        self._variables = [launcher.of_rank(rank) for rank in range(size)]
        for rank, variables in enumerate(self._variables):
            if self._has_networks:
                variables |= rank_variables(hosts)[rank] | {"MESH_JOB_ID": "", "MESH_JOB_LOG": ""}
                variables["MESH_ELASTIC_FILE"] = str(self.folder / "ranks")
            elif hosts:
                variables["MESH_HOST_ID"] = str(hosts[rank])

    def start(self, function, *args, on=None):
        """Calls `function(rank, *args)` in a new process for each of these ranks."""
        for rank in range(len(self._hosts)) if on is None else on:
            if rank in self.ranks:
                self.ranks[rank].close()
            process = self.ranks[rank] = Ranks(1, self._variables[rank], init=False)
            if self._has_networks:
                process.run(lambda _, name=self._hosts[rank].name: enter_network(name))
            process.start(function, *args)

    def train(self, epochs=10**9, at=None, on=None, **options):
        """`at` gets the launcher's rank first."""
        folder = self.folder

        def body(rank):
            return train_elastic(
                folder, epochs, at and (lambda *where: at(rank, *where)), **options
            )

        self.start(body, on=on)

    def results(self, on):
        return [self.ranks[rank].results()[0] for rank in on]

    def finish(self, on):
        (self.folder / "stop").touch()
        return self.results(on)

    def signal(self, rank, number):
        self.ranks[rank].signal(0, number)

    def await_step(self, on, seconds=40):
        """Waits until these ranks, and no others, step together. Returns the time of that step."""
        pids, first = {self.ranks[rank].pid(0) for rank in on}, {}
        with open(self.folder / "steps") as log:
            log.seek(0, os.SEEK_END)
            pending = ""

            def have_stepped():
                nonlocal pending
                *lines, pending = (pending + log.read()).split("\n")
                for pid, size, when in map(str.split, lines):
                    if int(pid) in pids and int(size) == len(pids):
                        first.setdefault(int(pid), float(when))
                for rank in on:
                    if not self.ranks[rank].is_busy(0, 0):
                        raise AssertionError(f"rank {rank} has ended: {self.results([rank])}")
                return first.keys() == pids

            eventually(have_stepped, seconds)
        return max(first.values())

    def close(self):
        for process in self.ranks.values():
            with suppress(ProcessLookupError):
                process.close()
        self._stack.close()
