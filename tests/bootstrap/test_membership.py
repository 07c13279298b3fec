"""Ranks connect on first use, and still hear of the end of any rank."""

import os
import resource
import signal
import socket
import struct
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from support.system import eventually
from support.ucx import only_over_tcp

import mesh as mon
from mesh._bootstrap import engine
from mesh._bootstrap.deadline import StartupDeadline
from mesh._runtime.state import process

MIB = 1 << 20


@pytest.fixture(params=["one_host", "a_host_each", "two_hosts"])
def placed(request, ranks):
    """As `ranks`, once for each mix of shared memory and TCP."""

    def start(size, env=None, **options):
        hosts = {
            "one_host": None,
            "a_host_each": list(range(size)),
            "two_hosts": [2 * rank // size for rank in range(size)],
        }[request.param]
        return ranks(size, env, hosts=hosts, **options)

    return start


def named_by_receive(rank, source):
    with pytest.raises(mon.PeerDiedError) as caught:
        mon.recv(torch.empty(1), source)
    assert f"rank {caught.value.rank} " in str(caught.value)
    return caught.value.rank


def known_gone():
    return set(process.session.engine.gone())


def await_gone(rank, others):
    eventually(lambda: known_gone() >= set(others))


def shut_down(rank):
    mon.shutdown()


@contextmanager
def no_descriptors_left():
    assert mon.send  # The first use of a call imports its module, which takes a descriptor.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, hard))
    taken = []
    with suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    try:
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("on_one_host", [True, False])
def test_a_ranks_descriptors_do_not_grow_with_the_world(ranks, on_one_host):
    def start(rank):
        before = len(os.listdir("/proc/self/fd"))
        mon.init()
        return before

    def count(rank, before):
        return len(os.listdir("/proc/self/fd")) - before[rank]

    def opened_by_init(size):
        world = ranks(size, hosts=None if on_one_host else range(size), init=False)
        return set(world.run(count, world.run(start)))

    assert opened_by_init(4) == opened_by_init(12)


class CountingStore(dist.Store):
    """Notes the keys that a rank touches, however often it polls them."""

    def __init__(self, path):
        super().__init__()
        self._store = dist.FileStore(path, -1)
        self.keys = Counter()

    def set(self, key, value):
        self.keys[key] += 1
        self._store.set(key, value)

    def get(self, key):
        self.keys[key] += 1
        return self._store.get(key)

    def add(self, key, amount):
        self.keys[key] += 1
        return self._store.add(key, amount)

    def check(self, keys):
        self.keys.update(keys)
        return self._store.check(keys)


def test_only_rank_0_reads_the_keys_of_other_ranks(placed, tmp_path):
    def body(rank):
        store = CountingStore(str(tmp_path / "store"))
        # A wait that has grown long looks for the missing ranks, and a busy machine has long waits.
        with mock.patch.object(StartupDeadline, "check_lazily"):
            mon.init(store=store)
        last_parts = {key.rpartition("/")[2] for key in store.keys}
        return {int(part) for part in last_parts if part.isdecimal()}

    assert placed(6, init=False).run(body) == [{1, 2, 3, 4, 5}, {1}, {2}, {3}, {4}, {5}]


@pytest.mark.parametrize("victim", [0, 3])
def test_a_death_during_start_up_is_named(placed, victim):
    def body(rank):
        if rank == victim:
            engine.create_engine = lambda *arguments: os.kill(os.getpid(), signal.SIGSTOP)
        try:
            mon.init()
        except mon.PeerDiedError as error:
            assert not mon.is_initialized()
            return error.rank
        return named_by_receive(rank, victim)

    world = placed(6, init=False)
    world.start(body)
    eventually(lambda: psutil.Process(world.pid(victim)).status() == psutil.STATUS_STOPPED)
    world.kill(victim)
    survivors = [rank for rank in range(6) if rank != victim]
    assert world.results(on=survivors) == [victim] * 5


@pytest.mark.parametrize("source", [3, None], ids=["directed", "any_source"])
@pytest.mark.parametrize("waits_already", [True, False])
def test_a_death_is_named_to_a_rank_that_never_spoke_to_the_dead(placed, source, waits_already):
    world = placed(6)
    if waits_already:
        world.start(named_by_receive, source, on=[0])
        assert world.is_busy(0, 0.05)
    world.kill(3)
    if not waits_already:
        world.start(named_by_receive, source, on=[0])
    assert world.results(on=[0]) == [3]


@pytest.mark.parametrize("source", [4, None], ids=["directed", "any_source"])
@pytest.mark.parametrize("leavers", [[1, 7], [3, 5], [1, 2, 3, 5, 7]], ids=str)
def test_a_death_is_named_after_neighbours_have_shut_down(placed, source, leavers):
    world = placed(8)
    world.run(shut_down, on=leavers)
    world.run(await_gone, leavers, on=[0])
    world.kill(4)
    assert world.run(named_by_receive, source, on=[0]) == [4]


def test_the_orderly_exit_of_a_stranger_is_no_death(placed):
    def receive(rank):
        await_gone(rank, [3])
        with pytest.raises(mon.PeerDiedError, match="rank 3 has shut down") as caught:
            mon.recv(torch.empty(1), 3)
        return caught.value._left_in_order, mon.recv(torch.empty(1))

    world = placed(6)
    world.run(shut_down, on=[3])
    world.start(receive, on=[0])
    assert world.is_busy(0, 0.1)
    world.run(lambda rank: mon.send(torch.ones(1), 0), on=[4])
    assert world.results(on=[0]) == [(True, 4)]


def test_a_message_outlives_a_sender_that_had_to_dial(placed):
    world = placed(6)
    world.run(lambda rank: (mon.send_object("last", 0), mon.shutdown()), on=[3])
    world.run(await_gone, [3], on=[0])
    assert world.run(lambda rank: mon.recv_object(3), on=[0]) == ["last"]


@pytest.mark.parametrize("elements", [1, MIB])
@pytest.mark.parametrize("receiver", ["computing", "stopped"])
def test_a_first_send_does_not_wait_for_the_receiver(placed, tmp_path, receiver, elements):
    sent = tmp_path / "sent"

    def compute_and_receive(rank):
        while not sent.exists():
            sum(range(100_000))
        mon.recv(data := torch.empty(elements), 0)
        return data.unique().tolist()

    def send(rank):
        # A large message waits for its receive in any case, so that one is only started.
        (mon.send if elements == 1 else mon.isend)(torch.full((elements,), 7.0), 2)

    world = placed(4)
    world.start(compute_and_receive, on=[2])
    if receiver == "stopped":
        world.signal(2, signal.SIGSTOP)
        eventually(lambda: psutil.Process(world.pid(2)).status() == psutil.STATUS_STOPPED)
    world.run(send, on=[0])
    world.signal(2, signal.SIGCONT)
    sent.touch()
    assert world.results(on=[2]) == [[7]]


def test_ranks_that_dial_each_other_at_once_keep_their_order(placed):
    def body(rank):
        others = [other for other in range(6) if other != rank]
        for number in range(3):
            for other in others:
                mon.send_object((rank, number), other)
        return all(mon.recv_object(other) == (other, n) for other in others for n in range(3))

    assert placed(6).run(body) == [True] * 6


def test_a_rank_that_cannot_dial_names_the_limit_and_can_try_again(placed):
    def send(rank):
        with no_descriptors_left(), pytest.raises(mon.MeshError, match="ulimit -n"):
            mon.send(torch.ones(1), 2)
        mon.send(torch.full((1,), 2.0), 2)

    def receive(rank):
        mon.recv(data := torch.empty(1), 0)
        return data.item()

    world = placed(4)
    world.run(send, on=[0])
    assert world.run(receive, on=[2]) == [2]


@only_over_tcp
def test_a_rank_that_cannot_accept_and_its_caller_both_name_the_limit(placed, tmp_path):
    def accept(rank):
        with no_descriptors_left(), pytest.raises(mon.MeshError, match="ulimit -n"):
            mon.send(torch.ones(1), 1)  # Rank 1 is a neighbour, so this needs no descriptor.
            mon.recv(torch.empty(1))

    def dial(rank):
        with pytest.raises(mon.MeshError, match="ulimit -n"):
            mon.send(torch.ones(1), 2)
            mon.recv(torch.empty(1), 2)

    world = placed(4)
    world.start(accept, on=[2])
    world.run(lambda rank: mon.recv(torch.empty(1), 2), on=[1])
    world.start(dial, on=[0])
    world.results(on=[0, 2])


def test_running_out_of_descriptors_during_start_up_names_the_limit(ranks):
    def body(rank):
        mon.init(), mon.shutdown()  # This loads all that a start-up needs.
        with no_descriptors_left(), pytest.raises(mon.MeshError, match="ulimit -n"):
            mon.init()
        mon.init()

    ranks(1, init=False).run(body)


def test_strangers_at_the_tcp_port_hold_up_nobody(ranks):
    def start(rank):
        create = engine.create_engine
        with mock.patch.object(engine, "create_engine", side_effect=create) as spy:
            mon.init()
        bootstrap = spy.call_args.args[0]
        return bootstrap.peers[0].generation, bootstrap.tcp_addresses[rank]

    def exchange(rank):
        mon.sendrecv(torch.ones(1), (rank + 2) % 4, torch.empty(1), (rank + 2) % 4)
        mon.all_reduce(total := torch.ones(1))
        return total.item(), known_gone()

    world = ranks(4, hosts=range(4), init=False)
    generation, address = world.run(start)[2]
    # This is the hello of csrc/transport/handshake.h, as from rank 0 but with a key of zeros.
    wrong_key = struct.pack("<8sQQ", b"meshcon1", generation, 0).ljust(80, b"\0")
    with ExitStack() as stack:

        def call(data):
            stranger = stack.enter_context(socket.create_connection(address, timeout=30))
            stranger.sendall(data)
            return stranger

        for unfinished in (b"", wrong_key[:20]):
            call(unfinished)
        for refused in (b"GET / HTTP/1.1\r\n" * 100, wrong_key):
            with suppress(ConnectionResetError):
                assert call(refused).recv(1) == b""
        assert world.run(exchange) == [(4, set())] * 4


@only_over_tcp
def test_a_passing_shortage_of_descriptors_loses_no_message(placed):
    def run_short(rank):
        with no_descriptors_left():
            mon.send(torch.ones(1), 1)
            mon.recv(torch.empty(1), 1)  # By then rank 0 has dialled.
        return mon.recv_object(0)

    def relay(rank):
        mon.recv(torch.empty(1), 2), mon.send(torch.ones(1), 0)
        mon.recv(torch.empty(1), 0), mon.send(torch.ones(1), 2)

    def dial(rank):
        mon.recv(torch.empty(1), 1), mon.send_object("first", 2), mon.send(torch.ones(1), 1)

    bodies = [dial, relay, run_short, lambda rank: None]
    assert placed(4).run(lambda rank: bodies[rank](rank))[2] == "first"


def test_a_death_is_named_though_both_neighbours_leave_at_that_moment(placed):
    def leave(rank):
        os.kill(os.getpid(), signal.SIGKILL) if rank == 4 else mon.shutdown()

    world = placed(8)
    world.start(leave, on=[3, 4, 5])
    assert world.run(named_by_receive, None, on=[0]) == [4]


def test_ranks_that_all_leave_at_once_are_not_taken_for_dead(placed):
    def last_to_stay(rank):
        await_gone(rank, range(1, 10))
        with pytest.raises(mon.PeerDiedError, match="nobody left to send"):
            mon.recv(torch.empty(1))

    placed(10).run(lambda rank: shut_down(rank) if rank else last_to_stay(rank))
