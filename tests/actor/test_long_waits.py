"""Deadlocks between actors, warnings about long waits, and `mesh status`."""

import dataclasses
import json
import os
import re
import sys
import threading
import time

import pytest
from support.actors import Runner, total
from support.system import eventually, run

import mesh as mon
from mesh.actor import ActorError, current_rank
from mesh.actor._state import state


@pytest.fixture(scope="module")
def actors(procs):
    return procs.spawn("runner", Runner)


@pytest.fixture
def world(actors):
    actors.run.call(lambda self: mon.init()).get(60)
    return actors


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

    monkeypatch.setattr(state, "_settings", dataclasses.replace(state.settings, warn_after=0.1))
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


def test_a_collective_that_one_actor_enters_alone_is_explained(world, capsys, on_job):
    def add(self):
        return total(self)

    alone, printed = world.slice(hosts=0, gpus=0).run.call_one(add), []
    waiter = threading.Thread(target=alone.get)
    waiter.start()
    eventually(lambda: printed.append(capsys.readouterr().err) or "deadlock" in "".join(printed))
    with pytest.raises(mon.MeshTimeoutError) as caught:
        alone.get(3)
    awaited = [1] if on_job else [1, 2, 3]  # The members of a host meet first.
    for text in ("".join(printed), str(caught.value)):
        assert re.search(r"rank 0 is in run, and waits in all_reduce.*actors.py:\d+", text)
        assert all(f"rank {rank} is idle" in text for rank in awaited)
    others = [world.slice(hosts=r // 2, gpus=r % 2).run.call_one(add) for r in (1, 2, 3)]
    waiter.join()
    assert [call.get(20) for call in (alone, *others)] == [10] * 4
