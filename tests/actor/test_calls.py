"""Meshes, the ways of calling, and what arguments and results may be."""

import asyncio
import inspect
import os
import random
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.actors import Runner, values
from support.system import eventually
from support.tensors import DTYPES, LAYOUTS, assert_same, laid_out
from support.tensors import values as random_values

import mesh as mon
from mesh.actor import (
    Actor,
    concurrent_endpoint,
    current_rank,
    current_size,
    endpoint,
    proc_mesh,
    this_host,
)
from mesh.actor._shape import make_shape


@pytest.fixture(scope="module")
def shared(procs):
    return procs.spawn("shared", Runner)


@pytest.fixture
def actors(procs):
    return procs.spawn("runner", Runner)


def test_ranks_and_sizes_follow_the_slice_that_is_called(procs):
    def place(self=None):
        return current_rank().rank, dict(current_rank()), current_size(), mon.get_rank()

    actors = procs.spawn("places", Runner, lambda self: self.log.append(place()))
    everywhere = actors.run.call(place).get()
    assert everywhere.values() == values(actors.run.call(lambda self: self.log[0]))
    assert everywhere.item(hosts=1, gpus=0) == (2, {"hosts": 1, "gpus": 0}, procs.sizes, 2)
    assert [point.rank for point, _ in everywhere.items()] == [0, 1, 2, 3]
    assert values(actors.slice(gpus=1).run.call(place)) == [
        (0, {"hosts": 0}, {"hosts": 2}, 1),
        (1, {"hosts": 1}, {"hosts": 2}, 3),
    ]
    assert actors.slice(hosts=-1, gpus=0).run.call_one(place).get() == (0, {}, {}, 2)
    part = procs.slice(hosts=slice(1, 2)).spawn("part", Runner)
    assert part.run.call(place).get().item(gpus=1)[::3] == (1, 3)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.data())
def test_slices_select_as_numpy_does(lengths, data):
    shape = make_shape({f"d{i}": n for i, n in enumerate(lengths)})
    indices = [data.draw(st.integers(-n, n - 1) | st.slices(n)) for n in lengths]
    expected = np.arange(shape.size()).reshape(lengths)[tuple(indices)]
    chosen = dict(zip(shape.names, indices, strict=True))
    if expected.size == 0:
        with pytest.raises(IndexError, match="selects nothing"):
            shape.select(range(shape.size()), chosen)
    else:
        part, items = shape.select(range(shape.size()), chosen)
        assert (part.lengths, items) == (expected.shape, expected.flatten().tolist())


def test_each_process_has_its_variables_and_seeds_of_its_own(shared):
    def look(self):
        names = ("FROM_ENV", "RANK", "WORLD_SIZE")
        return [os.environ[name] for name in names], torch.get_num_threads()

    threads = max(1, mon._bootstrap.cores.usable_cores() // 4)
    assert values(shared.run.call(look)) == [(["yes", str(r), "4"], threads) for r in range(4)]
    for draw in (
        lambda _: torch.rand(1).item(),
        lambda _: np.random.rand(),
        lambda _: random.random(),
    ):
        assert len(set(values(shared.run.call(draw)))) == 4


def test_calls_leave_at_once_and_run_in_order(actors):
    async def note(self, item):
        await asyncio.sleep(0.001 * (item % 2))
        self.log.append(item)

    for item in range(0, 60, 3):
        actors.run.broadcast(lambda self, item: self.log.append(item), item)
        actors.run_async.call(note, item + 1)
        actors.run_async.call(note, item + 2)
    assert values(actors.run.call(lambda self: self.log)) == [list(range(60))] * 4


def test_more_calls_than_the_mailbox_holds_are_all_answered(shared):
    futures = [shared.echo.call(i) for i in range(3000)]
    assert [future.get().values() for future in futures] == [[i] * 4 for i in range(3000)]


def test_stream_gives_replies_as_they_arrive(shared):
    def slow(self):
        time.sleep(0.15 * (3 - current_rank().rank))
        return current_rank().rank

    assert [future.get() for future in shared.run.stream(slow)] == [3, 2, 1, 0]


def test_choose_avoids_busy_ranks(actors, tmp_path):
    def block(self):
        eventually((tmp_path / "go").exists)

    blocked = actors.slice(hosts=0).run.call(block)
    chosen = {actors.run.choose(lambda self: mon.get_rank()).get(20) for _ in range(8)}
    assert chosen == {2, 3} and not blocked.done()
    (tmp_path / "go").touch()
    eventually(blocked.done)


def test_a_timeout_leaves_the_call_running(shared):
    future = shared.run.call(lambda self: time.sleep(0.3) or 5)
    with pytest.raises(mon.MeshTimeoutError, match=r"run at .*test_calls.py.*on rank 0"):
        future.get(timeout=0.01)
    assert values(future) == [5] * 4


def test_concurrent_endpoints_interleave(procs):
    class Gate(Actor):
        def __init__(self):
            self.opened, self.opened_too = asyncio.Event(), threading.Event()

        @concurrent_endpoint
        async def enter(self):
            return await self.opened.wait()

        @concurrent_endpoint
        def enter_blocking(self):
            return self.opened_too.wait()

        @endpoint
        def open(self):
            self.opened.set(), self.opened_too.set()

    gate = procs.slice(hosts=0, gpus=0).spawn("gate", Gate)
    waiting = [way.call_one() for way in (gate.enter, gate.enter_blocking) * 50]
    gate.open.call_one().get(20)
    assert [future.get(20) for future in waiting] == [True] * 100


def test_endpoints_may_have_any_name_and_any_argument_names(procs):
    class Odd(Actor):
        def __init__(self, name, cls):
            self.given = name + cls

        @endpoint
        def slice(self, function, call):
            return self.given + function + call

        @endpoint
        def _size(self):
            return asyncio.run(asyncio.sleep(0, "own loop"))

    odd = procs.spawn("odd", Odd, name="a", cls="b")
    assert values(odd.slice.call(function="c", call="d")) == ["abcd"] * 4
    assert values(odd._size.call()) == ["own loop"] * 4


def test_awaiting(procs):
    async def main():
        actors = await (await procs).spawn("awaited", Runner)
        slow = actors.run.call(lambda self: time.sleep(0.2) or 1)
        ticks = 0
        task = asyncio.ensure_future(slow)
        while not task.done():
            ticks += 1
            await asyncio.sleep(0.01)
        results = await asyncio.gather(*(actors.echo.choose(i) for i in range(200)))
        streamed = [await future for future in actors.echo.stream(7)]
        return ticks > 1, task.result().values(), results, streamed

    assert asyncio.run(main()) == (True, [1] * 4, list(range(200)), [7] * 4)


def test_threads_share_a_handle(shared):
    def work(base):
        results[base] = [
            shared.echo.call(base + i).get(20).item(hosts=1, gpus=1) for i in range(200)
        ]

    results = {}
    threads = [threading.Thread(target=work, args=(base,)) for base in (0, 1000, 2000)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert results == {base: list(range(base, base + 200)) for base in (0, 1000, 2000)}


def test_actors_call_actors_in_their_own_process_and_in_other_meshes(actors, shared):
    async def relay(self, others):
        return (await others.run.call(lambda self: os.getpid())).values()

    pids = values(shared.run.call(lambda self: os.getpid()))
    assert values(actors.run_async.call(relay, shared)) == [pids] * 4
    with this_host().spawn_procs({"workers": 1}) as other:
        far = other.spawn("far", Runner)
        assert (
            far.run.call_one(lambda self, echo: echo.call(3).get().values(), shared.echo).get()
            == [3] * 4
        )


@settings(max_examples=40)
@given(
    st.sampled_from(DTYPES),
    st.sampled_from([0, 1, 100, 15_000, 16_384, 300_000]),
    st.sampled_from(LAYOUTS),
)
def test_tensors_travel_at_any_depth_and_are_snapshots(shared, dtype, count, layout):
    expected = random_values(count, dtype, 1)
    sent = laid_out(expected, layout)
    future = shared.echo.call({"a": [(sent, "text")], "b": b"x" * count})
    sent[...] = 0
    for result in values(future):
        assert_same(result["a"][0][0], expected)
        assert result["b"] == b"x" * count


def test_a_large_tensor_of_an_odd_size_arrives_whole(actors):
    sent = torch.arange((13 << 20) + 3).remainder(251).to(torch.uint8)
    for result in values(actors.echo.call(sent)):
        assert torch.equal(result, sent)


@pytest.mark.parametrize("cores", [1, None])
def test_a_large_argument_leaves_the_callers_cores_as_they_were(actors, cores):
    one, sent = actors.slice(hosts=0, gpus=0), torch.arange(1 << 20, dtype=torch.int32)
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, allowed := set(sorted(before)[:cores]))
    try:
        for _ in range(50):
            assert torch.equal(one.echo.call_one(sent.add_(1)).get(20), sent)
        assert os.sched_getaffinity(0) == allowed
    finally:
        os.sched_setaffinity(0, before)


def test_each_receiver_owns_what_it_gets(actors):
    def change(self, tensor, array):
        self.kept = tensor.add_(current_rank().rank).resize_(2 << 20)[:3]
        array += 1

    sent = torch.ones(1 << 20)
    actors.run.call(change, sent, np.zeros(9)).get()
    actors.echo.call(torch.zeros(1 << 20)).get()  # It takes the same shared buffer.
    assert values(actors.run.call(lambda self: self.kept.tolist())) == [
        [r] * 3 for r in (1, 2, 3, 4)
    ]
    sent.untyped_storage().resize_(0)  # Sending has not pinned its storage.


def test_a_full_mailbox_holds_the_caller_back(actors, tmp_path, monkeypatch, on_job):
    one = actors.slice(hosts=0, gpus=0)
    monkeypatch.setattr(mon.actor._rpc.client.client().rpc, "buffer_limit", 4 << 20)
    limits = [(torch.zeros(1 << 18), 6), (None, 514)]
    # Between hosts the sockets' buffers come on top, which hold up to about 10 MiB.
    for payload, most in [(torch.zeros(1 << 18), 18), (bytes(8000), 1500)] if on_job else limits:
        gate, sent = tmp_path / str(most), []

        def flood(payload=payload, most=most, sent=sent):
            sent.extend(one.echo.call_one(payload) for _ in range(2 * most))

        one.run.broadcast(lambda self, gate: eventually(gate.exists), gate)
        (thread := threading.Thread(target=flood)).start()
        thread.join(0.5)
        assert thread.is_alive() and len(sent) <= most
        gate.touch()
        thread.join()
        assert all(future.get(20) is None or payload is not None for future in sent)


def test_idle_actors_sleep(procs, shared):
    procs.spawn("dozing", Runner).run_async.call(lambda self: asyncio.sleep(1.5))
    processes = [psutil.Process(pid) for pid in values(shared.run.call(lambda self: os.getpid()))]
    time.sleep(0.5)

    def switches():
        return sum(
            sum(psutil.Process(t.id).num_ctx_switches()) for p in processes for t in p.threads()
        )

    before = switches()
    time.sleep(0.5)
    assert switches() == before


def test_calls_show_in_the_profiler(shared):
    with torch.profiler.profile() as profile:
        shared.echo.call().get()
    assert "mesh.actor.echo" in {event.name for event in profile.events()}


def test_wrong_arguments_raise_before_anything_is_sent(procs, shared):
    cases = [
        (TypeError, "echo.*too many positional", lambda: shared.echo.call(1, 2)),
        (TypeError, "missing a required argument: 'function'", lambda: shared.run.broadcast()),
        (
            TypeError,
            "arguments of echo cannot be pickled.*lock",
            lambda: shared.echo.call(threading.Lock()),
        ),
        (TypeError, "pass the Port", lambda: shared.echo.call(mon.actor.Channel.open()[1])),
        (TypeError, r"use echo.call", lambda: shared.echo()),
        (ValueError, "needs a mesh of one", lambda: shared.echo.call_one()),
        (AttributeError, "no endpoint 'ecko'.*'echo'", lambda: shared.ecko),
        (KeyError, "no dimension 'cpus'", lambda: shared.slice(cpus=0)),
        (IndexError, "gpus=2 is out of range", lambda: procs.slice(gpus=2)),
        (TypeError, "Runner.*unexpected keyword", lambda: procs.spawn("x", Runner, nothing=1)),
        (TypeError, "subclass of mesh.actor.Actor", lambda: procs.spawn("x", dict)),
        (ValueError, "at least 1", lambda: proc_mesh(gpus=0)),
        (ValueError, "the limit is 256", lambda: proc_mesh(a=16, b=17)),
        (TypeError, "strings to strings", lambda: proc_mesh(gpus=1, env={"PORT": 1})),
    ]
    for kind, text, call in cases:
        with pytest.raises(kind, match=text):
            call()
    assert values(shared.echo.call(1)) == [1] * 4
    assert "max_restarts" in inspect.signature(procs.spawn).parameters


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_cannot_connect(shared):
    def intrude(self, name):
        import socket

        if (child := os.fork()) == 0:
            os.setuid(12345)
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
                connection.settimeout(20)
                connection.connect("\0" + name)
                os._exit(connection.recv(1) != b"")
        return os.waitpid(child, 0)[1]

    target = shared._addresses[1].socket_name
    assert shared.slice(hosts=0, gpus=0).run.call_one(intrude, target).get(30) == 0
