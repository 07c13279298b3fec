"""Random sequences of calls, some of which fail, all sent before the first has run."""

import asyncio
import os
import random
import time
from contextlib import suppress

import pytest
import torch
from support.actors import Runner, values
from support.system import eventually

import mesh as mon
from mesh.actor import ActorError, current_rank

SIZE = 4
STEPS = ["sum", "large sum", "async sum", "pending sum", "ring", "large ring", "pair", "new group"]
STEPS += ["backward"] * 2


def join(self, hosts):
    os.environ["MESH_HOST_ID"] = str(hosts[current_rank().rank])
    mon.init()
    self.pair = mon.new_group([mon.get_rank() % 2, mon.get_rank() % 2 + 2])
    self.model = mon.distribute(torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4))))
    self.wrong, self.pending = [], {}


def fail_if(fails):
    if fails:
        raise ValueError("no good")


def run_steps(self, call, steps, culprit, fails_at, delays):
    """Each step's data is unique, so a collective that pairs with another gives a wrong sum."""
    rank, checks = mon.get_rank(), []
    time.sleep(delays[rank])
    for index, step in enumerate([*steps, None]):
        fails = (rank, index) == (culprit, fails_at)
        if step != "backward":
            fail_if(fails)
        value = 100 * call + index
        data = torch.full((100_000 if "large" in str(step) else 3,), value)
        if step in ("sum", "large sum"):
            mon.all_reduce(data)
            checks.append((None, data, SIZE * value))
        elif step in ("async sum", "pending sum"):
            into = checks if step == "async sum" else self.pending.setdefault(call, [])
            into.append((mon.all_reduce(data, async_op=True), data, SIZE * value))
        elif step in ("ring", "large ring"):
            received = torch.empty_like(data)
            mon.sendrecv(data, (rank + 1) % SIZE, received, (rank - 1) % SIZE)
            checks.append((None, received, value))
        elif step == "pair":
            mon.all_reduce(data, group=self.pair)
            checks.append((None, data, 2 * value))
        elif step == "new group":
            group = mon.new_group()
            mon.all_reduce(data, group=group)
            mon.destroy_group(group)
            checks.append((None, data, SIZE * value))
        elif step == "backward":
            self.model.zero_grad()
            hidden = self.model[:2](torch.ones(8))
            hidden.register_hook(lambda _, fails=fails: fail_if(fails))
            (self.model[2:](hidden).sum() * (value + 2 * rank)).backward()
            checks.append((None, self.model[3].bias.grad.clone(), value + SIZE - 1))
        check(self, [entry for entry in checks if entry[0] is None])
    check(self, checks)


def check(self, checks):
    for work, data, expected in checks:
        if work is not None:
            work.wait()
        if not bool((data == expected).all()):
            self.wrong.append((expected, data[0].item()))


def finish(self, failed):
    for call, checks in self.pending.items():
        with suppress(*([mon.MeshError] if call in failed else [])):
            check(self, checks)
    self.pending.clear()
    return self.wrong


@pytest.mark.parametrize("hosts", [[0, 0, 0, 0], [0, 0, 1, 1]])
def test_only_the_calls_that_raise_fail_and_no_result_is_wrong(own_procs, hosts):
    actors = own_procs(SIZE, {"MESH_OVERLAP": "1", "MESH_TUNING": "bucket_bytes=256"}).spawn(
        "runner", Runner
    )
    actors.run.call(join, hosts).get(60)
    first, count = map(int, os.environ.get("MESH_TEST_SEEDS", "0 12").split())
    for seed in range(first, first + count):
        draw, futures, failed = random.Random(seed), {}, set()
        for call in range(1, 9):
            steps = draw.choices(STEPS, k=draw.randrange(5))
            culprit = draw.randrange(SIZE) if draw.random() < 0.4 else None
            failed |= {call} if culprit is not None else set()
            delays = draw.choices([0, 0, 0, 0.003, 0.03], k=SIZE)
            arguments = call, steps, culprit, draw.randint(0, len(steps)), delays
            futures[call] = actors.run.call(run_steps, *arguments)
        for call, future in futures.items():
            if call in failed:
                with pytest.raises(ActorError, match="no good"):
                    future.get(30)
            else:
                future.get(30)
        assert values(actors.run.call(finish, failed)) == [[]] * SIZE, seed


def test_a_collective_never_takes_the_data_of_one_that_was_abandoned(own_procs):
    def add(self, value, timeout=None):
        mon.all_reduce(data := torch.full((3,), value), timeout=timeout)
        return data[0].item()

    actors = own_procs(3).spawn("runner", Runner)
    assert values(actors.run.call(lambda self: mon.init() or add(self, 1))) == [3] * 3
    with pytest.raises(ActorError, match="timed out"):
        actors.slice(gpus=slice(2)).run.call(add, 100, 0.05).get(30)
    actors.slice(gpus=slice(2)).echo.call().get(30)  # Both have now cancelled that call.
    assert values(actors.run.call(add, 2)) == [6] * 3


def test_collectives_of_an_earlier_call_outlive_the_failure_of_the_next(own_procs, tmp_path):
    def start(self):
        if mon.get_rank() == 1:
            eventually((tmp_path / "cancelled").exists, 30)
        self.sums = [torch.full((3,), value) for value in (1, 2, 3)]
        self.works = [mon.all_reduce(data, async_op=True) for data in self.sums]
        if mon.get_rank() == 1:
            self.works[-1].wait()

    def fail(self):
        mon.barrier(async_op=True)
        raise ValueError("no good")

    def results(self):
        (tmp_path / "cancelled").touch()
        mon.barrier()
        return [
            work.wait() and data[0].item() for work, data in zip(self.works, self.sums, strict=True)
        ]

    actors = own_procs(2).spawn("runner", Runner)
    actors.run.call(lambda self: mon.init()).get(60)
    first, failing, last = (actors.run.call(body) for body in (start, fail, results))
    assert values(last) == [[2, 4, 6]] * 2
    first.get(30)
    with pytest.raises(ActorError, match="no good"):
        failing.get(30)


def test_the_call_after_an_error_exchanges_no_message_with_the_failed_one(own_procs):
    def collect(self, value, culprit):
        fail_if(mon.get_rank() == culprit)
        if mon.get_rank() != 0:
            return mon.send_object(value, 0)
        return [mon.recv_object() for _ in range(0 if value == "unreceived" else 2)]

    actors = own_procs(3).spawn("runner", Runner)
    actors.run.call(lambda self: mon.init()).get(60)
    for value in ["unreceived", "awaited"] * 10:
        with pytest.raises(ActorError, match="no good"):
            actors.run.call(collect, value, 2).get(30)
        assert values(actors.run.call(collect, "fresh", None))[0] == ["fresh"] * 2


def test_a_concurrent_calls_collective_never_pairs_with_a_dropped_one(own_procs):
    async def failing(self):
        self.queued = asyncio.Event()
        for size in [500_000, 4] * 20:
            mon.all_reduce(torch.ones(size, dtype=torch.int64), async_op=True)
        await self.queued.wait()
        fail_if(mon.get_rank() == 0)

    async def healthy(self):
        work = mon.all_reduce(data := torch.full((4,), 100), async_op=True)
        self.queued.set()
        while not work.is_completed():
            await asyncio.sleep(0.001)
        return work.wait() and data.tolist()

    actors = own_procs(2).spawn("runner", Runner)
    actors.run.call(lambda self: mon.init()).get(60)
    for _ in range(15):
        first, second = (actors.run_concurrently.call(body) for body in (failing, healthy))
        assert values(second) == [[200] * 4] * 2
        with pytest.raises(ActorError, match="no good"):
            first.get(30)
