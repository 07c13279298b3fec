"""When a call fails on one rank, the others leave it, and later calls find the world in step."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context

import pytest
import torch
import torch.distributed as dist
from support.actors import Runner, fail_on, total, values
from support.system import eventually

import mesh as mon
from mesh.actor import ActorError, current_rank
from mesh.actor._rpc.client import client
from mesh.actor._supervision.cancellation import _scope_id


@pytest.fixture(scope="module")
def actors(procs):
    return procs.spawn("runner", Runner)


@pytest.fixture
def world(actors):
    actors.run.call(lambda self: mon.init()).get(60)
    return actors


def test_ranks_that_wait_in_init_raise_too_and_can_init_later(actors):
    actors.run.call(lambda self: mon.shutdown()).get(60)
    for culprit in (0, 2):
        with pytest.raises(ActorError, match=f"no good on {culprit}"):
            actors.run.call(lambda self, r: fail_on(r) or mon.init(), culprit).get(20)
        assert values(actors.run.call(lambda self: mon.init() or total(self))) == [10] * 4
        actors.run.call(lambda self: mon.shutdown()).get(20)


def collective(self, culprit):
    total(self)
    fail_on(culprit)
    mon.all_reduce(torch.ones(1 << 18))


def unfinished_async_collective(self, culprit):
    work = mon.all_reduce(torch.ones(5), async_op=True)
    extra = mon.barrier(async_op=True) if current_rank().rank == culprit else None
    fail_on(culprit)
    work.wait(), extra or mon.recv(torch.empty(1), culprit)


def ring(self, culprit):
    rank = current_rank().rank
    if rank == culprit:
        mon.irecv(torch.empty(7), tag=1)
    mon.send(torch.full((1,), -1.0), (rank + 1) % 4)
    fail_on(culprit)
    mon.recv(torch.empty(1), (rank - 1) % 4)
    mon.recv(torch.empty(1), (rank - 1) % 4)


def stale_message(self, culprit):
    fail_on(culprit)
    if current_rank().rank == (culprit - 1) % 4:
        mon.send(torch.full((1,), -1.0), culprit)


def returned_with_a_collective_pending(self, culprit):
    if current_rank().rank != culprit:
        return mon.all_reduce(torch.full((3,), -100.0), async_op=True) and None
    fail_on(culprit)


def new_group(self, culprit):
    fail_on(culprit)
    total(self, mon.new_group())


def swallowed(self, culprit):
    fail_on(culprit)
    with pytest.raises(mon.MeshError):
        dist.barrier()


def all_is_well(self):
    rank = current_rank().rank
    data = torch.full((1,), float(rank))
    mon.sendrecv(data, (rank + 1) % 4, data, (rank - 1) % 4)
    mon.sendrecv(data, rank, data, rank, tag=1)
    group = mon.new_group()
    sums = total(self), total(self, group)
    mon.destroy_group(group)
    return data.item(), *sums


@pytest.mark.parametrize(
    "body",
    [
        collective,
        unfinished_async_collective,
        returned_with_a_collective_pending,
        ring,
        stale_message,
        new_group,
        swallowed,
    ],
)
def test_after_one_rank_raises_the_next_call_finds_the_group_in_step(world, body):
    # All are sent before any has run.
    calls = [(r, world.run.call(body, r), world.run.call(all_is_well)) for r in (1, 0, 3)]
    for culprit, failing, following in calls:
        with pytest.raises(ActorError, match=f"no good on {culprit}"):
            failing.get(30)
        assert values(following) == [((rank - 1) % 4, 10, 10) for rank in range(4)]


def test_a_rank_that_catches_the_error_before_its_agent_hears_gets_back_in_step(world):
    def block_agent(self):
        self.agent_may_go_on = threading.Event()
        if current_rank().rank == 1:
            mon.actor._state.state.cancellation.loop.call_soon_threadsafe(self.agent_may_go_on.wait)

    world.run.call(block_agent).get(30)
    try:
        failing, following = world.run.call(swallowed, 3), world.run.call(total)
        with pytest.raises(ActorError, match="no good on 3"):
            failing.get(30)
        assert values(following) == [10] * 4
    finally:
        world.run.call(lambda self: self.agent_may_go_on.set()).get(30)


@pytest.mark.parametrize("have_gone_on", [False, True])
def test_a_collective_that_was_left_pending_does_not_fail_the_next_call(
    world, have_gone_on, tmp_path
):
    def fail_last(self):
        if current_rank().rank == 2:
            eventually((tmp_path / "go").exists)
        returned_with_a_collective_pending(self, 2)

    def announce_and_add(self):
        (tmp_path / f"begun{current_rank().rank}").touch()
        return total(self)

    replies = world.run.stream(fail_last)
    assert [next(replies).get(30) for _ in range(3)] == [None] * 3
    if have_gone_on:
        following = world.run.call(announce_and_add)
        eventually(lambda: len(list(tmp_path.glob("begun*"))) == 3)
    (tmp_path / "go").touch()
    with pytest.raises(ActorError, match="no good on 2"):
        next(replies).get(30)
    assert values(following if have_gone_on else world.run.call(total)) == [10] * 4


def test_each_call_has_a_scope_of_64_bits_that_all_ranks_share(world):
    def scope_id(self):
        return mon.actor._rpc.scopes.thread_state.scope.id

    ids = [set(values(world.run.call(scope_id))) for _ in range(8)]
    assert all(len(found) == 1 for found in ids) and len(set.union(*ids)) == 8
    token = client().token
    assert (
        len({_scope_id(token, 1 + step * n) for step in (0xFFFF, 1 << 32) for n in range(9)}) == 17
    )
    assert max(set.union(*ids)) >> 63


def test_an_earlier_calls_unreceived_messages_outlive_a_failure(world):
    world.run.call(lambda self: mon.send_object(mon.get_rank(), (mon.get_rank() + 1) % 4)).get(30)
    with pytest.raises(ActorError, match="no good"):
        world.run.call(collective, 2).get(30)
    assert values(world.run.call(total)) == [10] * 4
    assert values(world.run.call(lambda self: mon.recv_object(timeout=30))) == [3, 0, 1, 2]


def test_a_group_with_a_member_outside_the_failed_call_works_again(world):
    # Rank 1 enters a collective of all four ranks, of which only two were called.
    replies = world.slice(hosts=0).run.stream(lambda self: fail_on(0) or total(self))
    for reply in replies:
        with pytest.raises(ActorError, match="no good on 0"):
            reply.get(30)
    assert [values(world.run.call(total)) for _ in range(2)] == [[10] * 4] * 2
    alone = [world.slice(hosts=r // 2, gpus=r % 2).run.call_one(total) for r in range(4)]
    assert [call.get(30) for call in alone] == [10] * 4


def test_a_constructor_that_fails_on_one_rank_leaves_the_world_in_step(procs, world):
    broken = procs.spawn("broken", Runner, lambda self: collective(self, 1))
    with pytest.raises(ActorError, match="no good on 1"):
        broken.initialized.get(30)
    for reply in broken.run.stream(total):
        with pytest.raises(ActorError, match="constructor had raised"):
            reply.get(30)
    assert values(world.run.call(total)) == [10] * 4


def receive_from_the_culprit(self, *_):
    fail_on(0)
    mon.recv(torch.empty(1), 0, tag=5)


async def receive_after_other_steps(self, *_):
    await asyncio.sleep(0)
    receive_from_the_culprit(self)


def receive_in_a_thread_of_ones_own(self):
    with ThreadPoolExecutor(1) as threads:
        threads.submit(copy_context().run, receive_from_the_culprit, self).result()


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("run_in_thread", receive_from_the_culprit),
        ("run", receive_in_a_thread_of_ones_own),
        ("run_async", receive_after_other_steps),
        ("run_concurrently", receive_after_other_steps),
        ("run_concurrently", lambda self: asyncio.create_task(receive_after_other_steps(self))),
        ("run_async", lambda self: asyncio.to_thread(receive_from_the_culprit, self)),
    ],
)
def test_a_wait_is_freed_on_whichever_thread_or_task_the_call_runs(world, kind, body):
    for reply in getattr(world, kind).stream(body):
        with pytest.raises(ActorError, match="no good on 0"):
            reply.get(30)
    assert values(world.run.call(total)) == [10] * 4


def test_concurrent_calls_on_one_thread_keep_their_own_scopes(world):
    async def survivor(self):
        self.turn = asyncio.Event()
        await self.turn.wait()
        mon.send_object(mon.get_rank(), (mon.get_rank() + 1) % 4)
        self.log.append("sent")

    async def failing(self):
        self.turn.set()
        while "sent" not in self.log:
            await asyncio.sleep(0)
        self.log.clear()
        mon.barrier()
        mon.send_object("stale", (mon.get_rank() + 1) % 4)
        raise ValueError("no good")

    first, second = world.run_concurrently.call(survivor), world.run_concurrently.stream(failing)
    first.get(30)
    for reply in second:
        with pytest.raises(ActorError, match="no good"):
            reply.get(30)
    world.run.call(lambda self: mon.send_object("fresh", (mon.get_rank() + 1) % 4)).get(30)
    received = world.run.call(lambda self: [mon.recv_object(timeout=30) for _ in range(2)])
    assert values(received) == [[rank, "fresh"] for rank in (3, 0, 1, 2)]


def test_a_world_may_be_numbered_differently_from_its_mesh(actors, on_job):
    def join_in_reverse(self):
        mon.shutdown()
        self.port, os.environ["MASTER_PORT"] = os.environ["MASTER_PORT"], "1"
        os.environ["RANK"] = str(3 - current_rank().rank)
        try:
            mon.init()
        finally:
            os.environ.update(RANK=str(current_rank().rank), MASTER_PORT=self.port)

    actors.run.call(join_in_reverse).get(60)
    try:
        for reply in actors.run.stream(collective, 0):
            # Between hosts, a rank may hear of the failure before it hears the reason.
            with pytest.raises(ActorError, match="no good on 0" + "|on another rank" * on_job):
                reply.get(30)
        assert values(actors.run.call(total)) == [10] * 4
    finally:
        actors.run.call(lambda self: mon.shutdown()).get(30)


def test_a_rank_that_has_left_the_world_holds_no_group_back(world):
    def leave_and_fail(self):
        self.pair = mon.new_group([0, 1] if mon.get_rank() < 2 else [2, 3])
        mon.barrier()
        if current_rank().rank == 3:
            mon.shutdown()

    world.run.call(leave_and_fail).get(30)
    try:
        with pytest.raises(ActorError, match="no good on 3"):
            world.run.call(lambda self: fail_on(3)).get(30)
        assert values(world.slice(hosts=0).run.call(lambda self: total(self, self.pair))) == [3, 3]
    finally:
        world.run.call(lambda self: mon.shutdown()).get(30)


def test_ranks_finish_a_start_up_that_the_failing_rank_has_finished(actors):
    actors.run.call(lambda self: mon.shutdown()).get(30)
    with pytest.raises(ActorError, match="no good on 0"):
        actors.run.call(lambda self: mon.init() or fail_on(0)).get(60)
    assert values(actors.run.call(total)) == [10] * 4


@pytest.mark.parametrize("connected", [False, True])
def test_a_renewed_group_sees_nothing_of_a_collective_that_timed_out_earlier(world, connected):
    def give_up_before_the_root_comes(self):
        rank = current_rank().rank
        self.root = rank // 2 * 2
        self.pair = mon.new_group([self.root, self.root + 1])
        if connected:
            mon.barrier(self.pair)
        if rank == self.root:
            mon.recv(torch.empty(1), rank + 1)
        with suppress(mon.MeshError):
            mon.broadcast(torch.full((8192,), -1.0), self.root, self.pair, timeout=0.1)
        if rank != self.root:
            mon.send(torch.empty(1), self.root)

    def broadcast(self):
        mon.broadcast(data := torch.full((8192,), float(current_rank().rank)), self.root, self.pair)
        return data.unique().tolist()

    world.run.call(give_up_before_the_root_comes).get(30)
    with pytest.raises(ActorError):
        world.run.call(lambda self: mon.barrier(self.pair)).get(30)
    assert values(world.run.call(broadcast)) == [[0], [0], [2], [2]]


def test_another_actors_failure_leaves_a_running_call_alone(procs, world):
    def steps(self):
        rank = current_rank().rank
        for step in range(10):
            mon.send_object(step, (rank + 1) % 4)
            time.sleep(0.01 * (rank == 1))
            assert (total(self), mon.recv_object((rank - 1) % 4)) == (10, step)

    other = procs.spawn("other", Runner).initialized.get(20)
    running = world.run.call(steps)
    for _ in range(5):
        with pytest.raises(ActorError, match="no good"):
            other.run.call(lambda self: fail_on(1) or time.sleep(0.03)).get(20)
    running.get(30)


def test_training_goes_on_after_a_rank_raised_in_the_middle_of_backward(own_procs):
    def setup(self):
        mon.init()
        self.model = mon.distribute(
            torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
        )

    def step(self, culprit):
        self.model.zero_grad()
        hidden = self.model[0](torch.ones(256))
        hidden.register_hook(lambda _: fail_on(culprit))
        (self.model[1:](hidden).sum() * (current_rank().rank + 1)).backward()
        return self.model[3].bias.grad[0].item(), self.model[0].weight.grad.sum().item()

    actors = own_procs(2, {"MESH_OVERLAP": "1"}).spawn("trainer", Runner, setup)
    expected = values(actors.run.call(step, None))
    assert expected[0] == expected[1] and expected[0][0] == 1.5
    for culprit in (1, 0):
        with pytest.raises(ActorError, match="no good"):
            actors.run.call(step, culprit).get(20)
        assert [values(actors.run.call(step, None)) for _ in range(2)] == [expected] * 2
