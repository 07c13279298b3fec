"""However a call ends, its caller gets an answer, and the actor keeps nothing of it."""

import asyncio
import concurrent.futures
import gc
import sys
import time
import weakref

import pytest
import torch
from support.actors import Runner
from support.system import eventually

import mesh as mon
from mesh.actor import proc_mesh
from mesh.actor._rpc.requests import ask

KINDS = ["run", "run_in_thread", "run_async", "run_concurrently"]


@pytest.fixture(scope="module")
def process():
    with proc_mesh(gpus=1) as procs:
        yield procs


@pytest.fixture
def actor(process):
    return process.spawn("runner", Runner)


def call(actor, kind, function, *args):
    async def as_coroutine(self, *args):
        return function(self, *args)

    is_async = kind in ("run_async", "run_concurrently")
    return getattr(actor, kind).call_one(as_coroutine if is_async else function, *args)


@pytest.mark.parametrize(
    "error",
    [
        StopIteration,
        StopAsyncIteration,
        GeneratorExit,
        KeyboardInterrupt,
        TimeoutError,
        asyncio.CancelledError,
        concurrent.futures.CancelledError,
        concurrent.futures.InvalidStateError,
    ],
)
def test_exceptions_that_asyncio_treats_specially_reach_the_caller(process, actor, error):
    def fail(self):
        raise error("mine")

    async def awaited(future):
        return await asyncio.wait_for(future, 20)

    futures = {kind: call(actor, kind, fail) for kind in KINDS}
    futures["constructor"] = process.spawn("broken", Runner, fail).initialized
    for kind, future in futures.items():
        # Python itself turns a coroutine's StopIteration into a RuntimeError.
        is_replaced = error is StopIteration and kind in ("run_async", "run_concurrently")
        for wait in (lambda f: asyncio.run(awaited(f)), lambda f: f.get(20)):
            with pytest.raises(mon.ActorError, match="in fail") as caught:
                wait(future)
            assert type(caught.value.exception) is (RuntimeError if is_replaced else error)
    for kind in KINDS:
        assert type(call(actor, kind, lambda self: error()).get(20)) is error


def test_an_actor_survives_the_cancelling_of_all_its_tasks(actor):
    async def cancel_all(self):
        for task in asyncio.all_tasks():
            task.cancel()

    asleep = actor.run_concurrently.call_one(lambda self: asyncio.sleep(100))
    actor.run_async.call_one(cancel_all).get(20)
    with pytest.raises(mon.ActorError, match="CancelledError"):
        asleep.get(20)
    assert actor.echo.call_one(1).get(20) == 1


def test_sys_exit_in_an_endpoints_thread_ends_the_process(own_procs):
    actor = own_procs(1).spawn("runner", Runner)
    with pytest.raises(mon.PeerDiedError, match="exited with code 3"):
        actor.run_in_thread.call_one(lambda self: sys.exit(3)).get(60)


@pytest.mark.parametrize("ending", ["returns", "raises", "returns what cannot be pickled"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_call_that_was_asked_about_leaves_nothing_to_the_collector(actor, kind, ending, tmp_path):
    def work(self, argument):
        local, result = torch.ones(1), torch.ones(1)
        self.log += map(weakref.ref, (argument, local, result))
        (tmp_path / "begun").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.002)
        if ending == "raises":
            raise ValueError
        return result if ending == "returns" else (result, (n for n in ()))

    actor.run.call_one(lambda self: gc.disable()).get(60)
    future = call(actor, kind, work, torch.ones(1))
    eventually((tmp_path / "begun").exists)
    ask("status", actor._addresses[0]).get(20)  # A caller does this once it has waited for 1 s.
    (tmp_path / "go").touch()
    if ending == "returns":
        future.get(20)
    else:
        with pytest.raises(mon.ActorError):
            future.get(20)
    alive = actor.run.call_one
    eventually(lambda: alive(lambda self: [r() for r in self.log]).get(20) == [None] * 3, 5)


def test_a_failed_constructor_keeps_no_locals(process, actor):
    def fail(self):
        sys.local_of_constructor = weakref.ref(local := torch.ones(1))
        raise ValueError(len(local))

    actor.run.call_one(lambda self: gc.disable()).get(60)
    with pytest.raises(mon.ActorError, match=r"(?s)constructor had raised ValueError.*in fail"):
        process.spawn("broken", Runner, fail).echo.call_one().get(20)
    assert actor.run.call_one(lambda self: sys.local_of_constructor()).get(20) is None
