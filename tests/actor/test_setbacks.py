"""Errors in endpoints, and what the other ranks of the call make of them."""

import dataclasses
import gc
import itertools
import json
import os
import re
import sys
import threading
import time
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from support.actors import Runner, values
from support.system import eventually, run

import mesh as mon
from mesh.actor import ActorError, current_rank


@pytest.fixture(scope="module")
def actors(procs):
    return procs.spawn("runner", Runner)


@pytest.fixture
def world(actors):
    actors.run.call(lambda self: mon.init()).get(60)
    return actors


def fail_on(rank):
    if current_rank().rank == rank:
        raise ValueError(f"no good on {rank}")


def total(self, group=None):
    mon.all_reduce(data := torch.full((3,), mon.get_rank() + 1.0), group=group)
    return data[0].item()


def test_ranks_that_wait_in_init_raise_too_and_can_init_later(actors):
    for culprit in (0, 2):
        with pytest.raises(ActorError, match=f"no good on {culprit}"):
            actors.run.call(lambda self, r: fail_on(r) or mon.init(), culprit).get(20)
        assert values(actors.run.call(lambda self: mon.init() or total(self))) == [10] * 4
        actors.run.call(lambda self: mon.shutdown()).get(20)


def test_an_error_comes_at_once_with_its_rank_exception_and_traceback(actors, tmp_path):
    def body(self):
        fail_on(1)
        eventually((tmp_path / "go").exists)

    with pytest.raises(ActorError, match=r"(?s)run of 'runner' on rank 3.*in fail_on") as caught:
        actors.slice(hosts=1).run.call(body).get(10)
    (tmp_path / "go").touch()
    assert (caught.value.rank, type(caught.value.exception)) == (3, ValueError)
    assert isinstance(caught.value, mon.MeshError) and values(actors.echo.call(1)) == [1] * 4


def test_what_cannot_be_pickled_is_named(actors):
    class Fragile:
        def __reduce__(self):
            return int, ("not a number",)

    def raise_a_lock(self):
        raise KeyError(threading.Lock())

    one = actors.slice(hosts=0, gpus=0)
    for text, call in [
        ("result cannot be pickled.*lock", lambda: one.run.call_one(lambda self: threading.Lock())),
        ("raised KeyError", lambda: one.run.call_one(raise_a_lock)),
        ("raised ValueError.*not a number", lambda: one.echo.call_one(Fragile())),
        (
            "result of run.*cannot be read.*not a number",
            lambda: one.run.call_one(lambda self: Fragile()),
        ),
    ]:
        with pytest.raises(ActorError, match=text):
            call().get(20)


def test_a_failing_constructor(procs):
    broken = procs.spawn("broken", Runner, lambda self: fail_on(2))
    with pytest.raises(ActorError, match=r"__init__ of 'broken' on rank 2.*no good"):
        broken.initialized.get(20)
    with pytest.raises(ActorError, match=r"constructor had raised.*no good"):
        broken.echo.call().get(20)
    assert values(broken.slice(hosts=0).echo.call(1)) == [1, 1]


def test_a_failed_broadcast_and_a_dropped_future_are_reported(actors, capsys, tmp_path):
    actors.slice(hosts=0).run.broadcast(
        lambda self: fail_on(1) or eventually((tmp_path / "go").exists)
    )
    eventually(lambda: "no good on 1" in capsys.readouterr().err)  # While the other rank runs.
    (tmp_path / "go").touch()
    actors.run.call(lambda self: fail_on(2))
    eventually(lambda: gc.collect() < 0 or "no good on 2" in capsys.readouterr().err)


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


def returned_before_the_failure(self, culprit):
    if current_rank().rank != culprit:
        return mon.all_reduce(torch.full((3,), -100.0), async_op=True) and None
    time.sleep(0.1)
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
    "body", [collective, unfinished_async_collective, ring, stale_message, new_group, swallowed]
)
def test_after_one_rank_raises_the_next_call_finds_the_group_in_step(world, body):
    # All are sent before any has run.
    calls = [(r, world.run.call(body, r), world.run.call(all_is_well)) for r in (1, 0, 3)]
    for culprit, failing, following in calls:
        with pytest.raises(ActorError, match=f"no good on {culprit}"):
            failing.get(30)
        assert values(following) == [((rank - 1) % 4, 10, 10) for rank in range(4)]


def test_a_rank_that_catches_the_error_before_it_hears_the_cause_gets_back_in_step(world):
    def hear_late(self, seconds):
        setbacks = mon.actor._supervision.agent.Agent.setbacks
        if current_rank().rank == 1:
            setbacks.loop.call_soon_threadsafe(time.sleep, seconds)

    world.run.call(total).get(30)
    world.run.call(hear_late, 1).get(30)
    failing, following = world.run.call(swallowed, 3), world.run.call(total)
    with pytest.raises(ActorError, match="no good on 3"):
        failing.get(30)
    assert values(following) == [10] * 4


def test_a_collective_that_was_left_running_does_not_pair_with_the_next_calls(world):
    with pytest.raises(ActorError, match="no good"):
        world.run.call(returned_before_the_failure, 2).get(30)
    with suppress(ActorError):  # If it came before the others had heard.
        assert values(world.run.call(total)) == [10] * 4
    assert values(world.run.call(total)) == [10] * 4


def test_a_failure_does_not_come_back_when_its_calls_stamp_does(world):
    def post(self):
        mon.send_object(mon.get_rank(), (mon.get_rank() + 1) % 4)

    calls = mon.actor._rpc.client.client()
    world.run.call(total).get(30)
    failed = next(calls._numbers) + 1
    with pytest.raises(ActorError, match="no good"):
        world.run.call(returned_before_the_failure, 2).get(30)
    with suppress(ActorError):  # If it came before the others had heard.
        world.run.call(total).get(30)
    world.run.call(total).get(30)
    calls._numbers = itertools.count(failed + 0xFFFF)
    world.run.call(post).get(30)
    assert values(world.run.call(total)) == [10] * 4
    assert values(world.run.call(lambda self: mon.recv_object(timeout=5))) == [3, 0, 1, 2]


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
        for step in range(30):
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


def test_actors_that_wait_for_each_other_raise(procs):
    async def await_call(self, other):
        await other.echo.call_one()

    def wait_in_turn(self, other, back):
        other.run_async.call_one(await_call, back).get()

    first, second, third = (
        procs.slice(hosts=0, gpus=i % 2).spawn(f"a{i}", Runner) for i in range(3)
    )
    stuck = first.run.call_one(wait_in_turn, second, first)
    patient = third.run.call_one(lambda self, other: other.echo.call_one(4).get(), first)
    with pytest.raises(
        ActorError, match=r"(?s)DeadlockError.*'a1' on rank 1 waits in echo at .*:\d+"
    ):
        stuck.get(20)
    assert patient.get(20) == 4


def test_status_shows_what_each_actor_does(procs, tmp_path):
    busy = procs.slice(hosts=1, gpus=1).spawn("busy", Runner)
    pid = busy.run.call_one(lambda self: os.getpid()).get(60)
    call = busy.run.call_one(lambda self: eventually((tmp_path / "go").exists, 60))
    report = json.loads(run(sys.executable, "-m", "mesh", "status", "--json").stdout)
    (tmp_path / "go").touch()
    call.get()
    # The report also has the actors of this user's other jobs.
    (found,) = (a for a in report["actors"] if (a["pid"], a["name"]) == (pid, "busy"))
    assert (found["rank"], found["calls"][0]["endpoint"]) == (3, "run")


def test_a_long_wait_warns_once_and_says_where_the_actor_is(actors, capsys, monkeypatch, tmp_path):
    def dawdle(self):
        while current_rank().rank == 3 and not os.access(tmp_path / "go", os.F_OK):
            time.sleep(0.2)

    shelf = mon.actor._rpc.messages.shelf()
    monkeypatch.setattr(shelf, "settings", dataclasses.replace(shelf.settings, warn_after=0.1))
    call, printed = actors.run.call(dawdle), []
    waiter = threading.Thread(target=call.get)
    waiter.start()
    eventually(lambda: printed.append(capsys.readouterr().err) or "waiting" in "".join(printed))
    time.sleep(0.6)
    (tmp_path / "go").touch()
    waiter.join()
    text = "".join(printed) + capsys.readouterr().err
    assert text.count("'runner' on rank 3, and goes on waiting") == 1
    assert "'runner' on rank 3 is in run, at " in text


def test_a_collective_that_one_actor_enters_alone_is_explained(world, capsys):
    def add(self):
        return total(self)

    alone, printed = world.slice(hosts=0, gpus=0).run.call_one(add), []
    waiter = threading.Thread(target=alone.get)
    waiter.start()
    eventually(lambda: printed.append(capsys.readouterr().err) or "deadlock" in "".join(printed))
    with pytest.raises(mon.MeshTimeoutError) as caught:
        alone.get(3)
    for text in ("".join(printed), str(caught.value)):
        assert re.search(r"rank 0 is in run, and waits in all_reduce.*test_setbacks.py:\d+", text)
        assert all(f"rank {rank} is idle" in text for rank in (1, 2, 3))
    others = [world.slice(hosts=r // 2, gpus=r % 2).run.call_one(add) for r in (1, 2, 3)]
    waiter.join()
    assert [call.get(20) for call in (alone, *others)] == [10] * 4


def test_a_remote_traceback_has_the_file_and_the_source_line(actors):
    def fail(self):
        raise KeyError(len("a line that only the source has"))

    with pytest.raises(ActorError, match=r"test_setbacks.py.*\n.*a line that only the source has"):
        actors.run.call(fail).get(20)
    with pytest.raises(TypeError, match="a Future stays in its process"):
        actors.echo.call(actors.echo.call(1))
