"""Generators, cancelling, channels, and the other parts of an actor's interface."""

import asyncio
import os
import threading
import time

import numpy as np
import pytest
import torch
from support.actors import Runner, values
from support.system import eventually

import mesh as mon
from mesh.actor import (
    Accumulator,
    Actor,
    CancelledError,
    Channel,
    concurrent_endpoint,
    context,
    current_rank,
    endpoint,
    get_or_spawn_controller,
    send,
    this_proc,
)


class Source(Runner):
    def numbers(self, count):
        try:
            for number in range(count):
                self.log.append(number)
                yield torch.full((count,), number)
            raise ValueError("that was all")
        finally:
            self.log.append("closed")

    @endpoint
    def plain(self, count):
        yield from self.numbers(count)

    @concurrent_endpoint
    def in_thread(self, count):
        yield from self.numbers(count)

    @endpoint
    async def asynchronous(self, count):
        numbers = self.numbers(count)
        try:
            for number in numbers:
                yield number
        finally:
            numbers.close()

    @endpoint
    def words(self):
        yield from (None, (), "last")

    @endpoint(explicit_response_port=True)
    def with_port(self, port, function, *args):
        function(self, port, *args)


@pytest.fixture
def one(procs):
    actor = procs.slice(hosts=1, gpus=0).spawn("source", Source)
    yield actor
    actor.stop().get(30)


def log_of(actor):
    return actor.run.call_one(lambda self: self.log).get(30)


@pytest.mark.parametrize("name", ["plain", "in_thread", "asynchronous"])
def test_a_generator_keeps_pace_with_its_reader_and_closes_when_that_leaves(one, name):
    for number, item in enumerate(getattr(one, name).iterate(100_000)):
        assert item.eq(number).all() and len(item) == 100_000
        assert log_of(one) == list(range(number + 1))
        if number == 2:
            break
    eventually(lambda: log_of(one) == [0, 1, 2, "closed"])

    async def read():
        with pytest.raises(mon.ActorError, match="that was all"):
            async for item in getattr(one, name).iterate(3):
                found.append(item[0].item())

    found = []
    asyncio.run(read())
    assert found == [0, 1, 2]


def test_iterating_ends_with_the_generator_and_needs_one(procs, one):
    assert list(one.words.iterate()) == [None, (), "last"]
    with pytest.raises(mon.ActorError, match="use iterate"):
        one.words.call_one().get(30)
    with pytest.raises(mon.ActorError, match="echo does not"):
        list(one.echo.iterate())
    with pytest.raises(ValueError, match="iterate needs a mesh of one"):
        procs.spawn("several", Source).words.iterate()


def test_the_generator_of_a_reader_that_dies_is_closed(own_procs, one):
    def read_and_die(self, source):
        self.items = source.plain.iterate(5)
        next(self.items)
        os._exit(1)

    with pytest.raises(mon.PeerDiedError):
        own_procs(1).spawn("reader", Runner).run.call_one(read_and_die, one).get(60)
    eventually(lambda: log_of(one) == [0, "closed"])


def test_a_cancelled_call_never_starts_or_is_interrupted(one, tmp_path):
    async def sleep(self):
        self.log.append("began")
        (tmp_path / "began").touch()
        try:
            await asyncio.sleep(100)
        finally:
            self.log.append("interrupted")

    blocking = one.run.call_one(lambda self: eventually((tmp_path / "go").exists))
    queued = one.run.call_one(lambda self: self.log.append("queued"))
    assert queued.cancel() and queued.done() and not queued.cancel()
    (tmp_path / "go").touch()
    blocking.get(30)
    assert not blocking.cancel() and blocking.get() is None
    with pytest.raises(CancelledError):
        queued.get()
    for method in (one.run_async, one.run_concurrently):
        running = method.call_one(sleep)
        eventually((tmp_path / "began").exists)
        (tmp_path / "began").unlink()
        assert running.cancel()
        with pytest.raises(asyncio.CancelledError):
            running.get()
    eventually(lambda: log_of(one) == ["began", "interrupted"] * 2)


def test_cancelling_frees_the_ranks_that_wait_for_one_which_never_starts(own_procs, tmp_path):
    actors = own_procs(2).spawn("runner", Runner, lambda self: mon.init())
    actors.initialized.get(60)
    actors.slice(gpus=1).run.call_one(lambda self: eventually((tmp_path / "go").exists))
    stuck = actors.run.call(lambda self: ((tmp_path / "began").touch(), mon.barrier()))
    eventually((tmp_path / "began").exists)
    assert stuck.cancel()
    (tmp_path / "go").touch()

    def total(self):
        mon.all_reduce(data := torch.ones(1))
        return data.item()

    assert values(actors.run.call(total)) == [2, 2]


def test_a_channel_keeps_each_senders_order_and_loses_nothing_to_a_timeout(procs):
    def count(self, port):
        for number in range(700):
            port.send((current_rank().rank, number))
        port.send((current_rank().rank, np.full(100_000, 700)))

    port, receiver = Channel.open()
    with pytest.raises(mon.MeshTimeoutError):
        receiver.recv().get(0.01)
    procs.spawn("senders", Runner).run.broadcast(count, port)
    by_rank = {}
    for _ in range(4 * 701):
        rank, value = receiver.recv().get(30)
        by_rank.setdefault(rank, []).append(int(np.min(value)))
    assert by_rank == {rank: list(range(701)) for rank in range(4)}
    port.exception(KeyError("bad news"))

    async def receive():
        await receiver.recv()

    with pytest.raises(KeyError, match="bad news"):
        asyncio.run(receive())
    port.send("kept")
    eventually(lambda: receiver.recv().done())
    assert receiver.recv().get(0) == "kept"
    once, _ = Channel.open(once=True)
    once.send(1)
    with pytest.raises(mon.MeshError, match="for one value"):
        once.send(2)


def test_a_receiver_that_does_not_read_holds_the_sender_back(own_procs):
    def flood(self, port):
        for _ in range(40):
            port.send(torch.ones(1 << 18))

    port, receiver = Channel.open()
    sender = own_procs(1, {"MESH_BUFFER_LIMIT": "4M"}).spawn("sender", Runner)
    sending = sender.run.call_one(flood, port)
    eventually(lambda: len(receiver._queue.values) >= 4, 60)
    with pytest.raises(mon.MeshTimeoutError):
        sending.get(0.3)
    assert len(receiver._queue.values) <= 6
    assert sum(receiver.recv().get(30).sum() for _ in range(40)) == 40 << 18
    sending.get(30)


def test_an_endpoint_answers_through_its_port_at_any_time_and_from_anywhere(procs, one, tmp_path):
    def early(self, port):
        port.send("early")
        eventually((tmp_path / "go").exists)

    assert one.with_port.call_one(early).get(30) == "early"
    (tmp_path / "go").touch()
    kept = one.with_port.call_one(lambda self, port: setattr(self, "port", port))
    one.run.call_one(lambda self: self.port.send(torch.ones(50_000))).get(30)
    assert kept.get(30).sum() == 50_000
    other = procs.slice(hosts=0, gpus=1).spawn("other", Runner)

    def pass_on(self, port, other):
        other.run.broadcast(lambda self, port: port.send(os.getpid()), port)

    pid = other.run.call_one(lambda self: os.getpid()).get(30)
    assert one.with_port.call_one(pass_on, other).get(30) == pid
    for function, text in [
        (lambda self, port: port.exception(KeyError("sent")), "KeyError: 'sent'"),
        (lambda self, port: 1 / 0, "ZeroDivisionError"),
        (lambda self, port: None, "dropped its port"),
        (lambda self, port: port.send(threading.Lock()), "cannot be pickled"),
    ]:
        with pytest.raises(mon.ActorError, match=text):
            one.with_port.call_one(function).get(30)


def test_the_context_has_the_actors_own_place_and_that_in_the_call(procs):
    def describe(self):
        found = context()
        return found.actor_instance.name, dict(found.actor_instance.rank), dict(found.message_rank)

    actors = procs.spawn("named", Runner)
    assert values(actors.slice(hosts=1).run.call(describe)) == [
        ("named", {"hosts": 1, "gpus": gpu}, {"gpus": gpu}) for gpu in range(2)
    ]
    assert context().actor_instance.name == "client"


def test_regrouped_dimensions_keep_the_order_of_the_ranks(procs):
    actors = procs.flatten("all").split(all=("dp", "tp"), tp=2).spawn("shaped", Runner)
    grid = np.arange(4).reshape(2, 2)
    renamed = actors.rename(dp="replica")
    assert renamed.sizes == {"replica": 2, "tp": 2} and len(renamed) == 4
    for index in range(2):
        ranks = renamed.slice(tp=index).run.call(lambda self: int(os.environ["RANK"])).get(30)
        assert ranks.rename(replica="x").item(x=1) == grid[1, index]
    for kind, text, call in [
        (ValueError, "does not divide", lambda: actors.split(dp=("a", "b"), b=3)),
        (ValueError, "all but one", lambda: actors.split(dp=("a", "b"))),
        (ValueError, "no new dimension", lambda: actors.split(dp=("a", "b"), b=2, c=1)),
        (ValueError, "one name", lambda: actors.rename(dp="tp")),
        (KeyError, "no dimension 'x'", lambda: actors.rename(x="y")),
    ]:
        with pytest.raises(kind, match=text):
            call()


def test_results_can_be_folded_or_sent_to_a_port(procs):
    def rank_or_fail(self, failing):
        assert current_rank().rank != failing
        return [current_rank().rank]

    actors = procs.spawn("runner", Runner)
    assert Accumulator(actors.run, [9], list.__add__).accumulate(rank_or_fail, 4).get(30) == [
        9,
        *range(4),
    ]
    port, receiver = Channel.open()
    send(actors.run, (rank_or_fail, 2), {}, port)
    found = []
    for _ in range(4):
        try:
            found += receiver.recv().get(30)
        except mon.ActorError as error:
            found.append(-error.rank)
    assert sorted(found) == [-2, 0, 1, 3]


class Counter(Actor):
    def __init__(self, start):
        self.count = start

    @endpoint
    def add(self):
        self.count += 1
        return self.count, os.getpid()


def test_a_controller_is_one_actor_for_all(procs):
    def count(self, name):
        return get_or_spawn_controller(name, Counter, 10).get().add.call_one().get()

    name = f"counter {time.monotonic()}"
    found = values(procs.spawn("users", Runner).run.call(count, name))
    assert sorted(found) == [(number, os.getpid()) for number in range(11, 15)]
    assert get_or_spawn_controller(name, Counter, 0).get().add.call_one().get(30)[0] == 15


def test_an_actor_spawns_in_its_own_process_and_in_a_mesh_that_it_is_given(procs, one):
    def spawn(self, where):
        return (where or this_proc()).spawn("inner", Counter, 0), os.getpid()

    inner, pid = one.run.call_one(spawn, None).get(30)
    assert inner.add.call_one().get(30) == (1, pid)
    pids = values(procs.spawn("outer", Runner).run.call(lambda self: os.getpid()))
    assert values(one.run.call_one(spawn, procs).get(30)[0].add.call()) == [(1, p) for p in pids]
    assert this_proc().spawn("here", Counter, 5).add.call_one().get(30) == (6, os.getpid())
