"""Ctrl-C at any bytecode of a call leaves the caller able to go on."""

import asyncio
import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from support.actors import Runner, values

from mesh.actor import ActorError, proc_mesh
from mesh.actor._state import state

pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine .* was never awaited"
)


@pytest.fixture(scope="module")
def actors():
    with proc_mesh(gpus=2) as procs:
        yield procs.spawn("runner", Runner).initialized.get(60)


def is_interrupted(action, at):
    """Runs the action, and raises KeyboardInterrupt at that bytecode of the actor layer's."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_globals.get("__name__", "").startswith("mesh.actor"):
            return None
        frame.f_trace_opcodes = True
        count += event == "opcode"
        if count > at:
            raise KeyboardInterrupt
        return trace

    def run():
        with suppress(KeyboardInterrupt):
            try:
                sys.settrace(trace)
                action()
            finally:
                sys.settrace(None)

    # On a thread of its own, a lock that the action leaves held blocks the rest of the test.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()
    return count > at


@pytest.mark.parametrize("size", [0, 20_000])
def test_a_call_goes_to_all_ranks_or_to_none_with_its_arguments_intact(actors, size):
    def note(self, number, tensor):
        self.log.append((number, tensor is None or bool((tensor == number).all())))

    actors.run.call(lambda self: self.log.clear()).get(30)
    # With other tests' buffers in the pool, the number of bytecodes would jump between calls.
    state.pool._free.clear()
    for at in itertools.count():
        tensor = torch.full((size,), float(at)) if size else None
        if not is_interrupted(lambda at=at, tensor=tensor: actors.run.call(note, at, tensor), at):
            break
    first, second = values(actors.run.call(lambda self: self.log))
    assert first == second and 1 < len(first) < at and all(intact for _, intact in first)


@pytest.mark.parametrize("reply", ["small", "large", "late", "failure"])
def test_no_reply_is_lost_and_no_lock_stays_held(actors, reply):
    def answer(self, number):
        if reply == "failure":
            raise ValueError(number)
        time.sleep(0.003 * (reply == "late"))
        return torch.full((20_000,), number) if reply == "large" else number

    def outcome(future):
        try:
            return [int(torch.as_tensor(value).float().mean()) for value in values(future)]
        except ActorError as error:
            return [error.exception.args[0]] * 2

    # The path through a wait varies, so one run to its end does not show that all was tried.
    whole_runs = 0
    for at in itertools.count():
        future = actors.run.call(answer, at)
        whole_runs += not is_interrupted(lambda future=future: outcome(future), at)
        assert outcome(future) == [at] * 2
        if whole_runs == 100:
            break


def test_an_interrupted_await_can_be_repeated(actors):
    async def awaited(future):
        return (await future).values()

    whole_runs = 0
    for at in itertools.count():
        future = actors.run.call(lambda self, number: time.sleep(0.003) or number, at)
        whole_runs += not is_interrupted(lambda future=future: asyncio.run(awaited(future)), at)
        assert asyncio.run(asyncio.wait_for(awaited(future), 30)) == [at] * 2
        if whole_runs == 100:
            break
