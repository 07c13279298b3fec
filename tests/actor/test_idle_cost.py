"""A call costs the same however many actors, or callers, are idle."""

import ctypes
import mmap
import re
import sys
from pathlib import Path

import pytest
from support.actors import Runner

from mesh._native import C
from mesh.actor import proc_mesh
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.messages import CALL, write_body

IDLE = 200
# The rings that were used last are polled, and a few more share a bit with the busy one.
MOST_RINGS_TOUCHED = 16


@pytest.fixture(scope="module")
def pair():
    with proc_mesh(gpus=2) as procs:
        yield procs


def make_probes():
    """These are local functions, so that they reach the actors by value."""

    def rings():
        pattern = r"^(\w+)-(\w+) .*memfd:mesh-ring.*\n(?:.*\n)*?Rss: +(\d+)"
        found = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.M)
        return [(int(start, 16), int(end, 16), int(resident)) for start, end, resident in found]

    def forget_touches(self=None):
        """Unmaps the rings' pages. They keep their contents, and are mapped again when touched."""
        for start, end, _ in rings():
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED
            )
        return len(rings())

    def count_touched(self=None):
        return sum(resident > 0 for _, _, resident in rings())

    return forget_touches, count_touched


def count_lines(action):
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return count


def test_a_caller_does_not_look_at_idle_actors(pair):
    forget_touches, count_touched = make_probes()
    busy = pair.slice(gpus=0).spawn("busy", Runner)

    def lines_of_a_call():
        return min(count_lines(lambda: busy.echo.call_one().get(30)) for _ in range(200))

    alone = lines_of_a_call()
    for number in range(IDLE):
        pair.slice(gpus=1).spawn(f"idle{number}", Runner).echo.call_one().get(30)
    assert forget_touches() > 2 * IDLE
    # Under load, one of the two counts may be that of a wait which had to sleep.
    assert lines_of_a_call() < alone + IDLE
    assert count_touched() <= MOST_RINGS_TOUCHED


def test_an_actor_does_not_look_at_idle_callers(pair):
    forget_touches, count_touched = make_probes()
    actor = pair.slice(gpus=0).spawn("popular", Runner).initialized.get(30)
    callers = [C.RpcClient(token, None, None, None) for token in range(IDLE)]
    for caller in callers:
        call, body = Call("echo", actor._addresses), write_body(((), {}), plain=True)
        caller.send(call, actor.echo._receivers.routes, False, CALL, actor.echo._to_one, *body)
        while not caller.wait(lambda call=call: call.done, 1):
            pass
    assert actor.run.call_one(forget_touches).get(30) > 2 * IDLE
    for _ in range(200):
        actor.echo.call_one().get(30)
    assert actor.run.call_one(count_touched).get(30) <= MOST_RINGS_TOUCHED
