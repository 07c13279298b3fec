"""What a connection between hosts promises, whether TCP or UCX carries its bytes."""

import os
import random
import signal
import socket
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
import torch
from support.system import eventually, held_resources
from support.ucx import UCX, needs_ucx

import mesh as mon

MIB = 1 << 20


@pytest.fixture(params=["tcp", pytest.param("ucx", marks=needs_ucx)])
def hosts(request, ranks):
    """Starts so many hosts of one rank."""
    env = UCX if request.param == "ucx" else {"MESH_TRANSPORT": "tcp"}
    return lambda size: ranks(size, env, hosts=range(size))


def random_bytes(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count,), dtype=torch.uint8, generator=generator)


def test_messages_on_both_sides_of_every_threshold_arrive_intact(hosts):
    def body(rank):
        for edge in (1, 32, 8 << 10, 128 << 10, 256 << 10, 2 * MIB, 9 * MIB):
            for count in (edge - 1, edge, edge + 1):
                received = torch.empty(count, dtype=torch.uint8)
                mon.sendrecv(random_bytes(count, rank), 1 - rank, received, 1 - rank)
                assert torch.equal(received, random_bytes(count, 1 - rank)), count

    hosts(2).run(body)


def test_a_sender_that_outruns_its_receiver_loses_nothing_and_neither_grows(hosts):
    def body(rank):
        data, before = torch.empty(4096, dtype=torch.int64), psutil.Process().memory_info().rss
        if rank == 1:
            time.sleep(0.5)
        for number in range(6000):
            part = data[: 1 if number % 2 else None]
            if rank == 0:
                mon.send(part.fill_(number), 1)
            else:
                mon.recv(part, 0)
                assert part[0] == part[-1] == number
        return psutil.Process().memory_info().rss - before

    assert max(hosts(2).run(body)) < 32 * MIB  # About 100 MB were sent.


def test_a_rank_that_has_just_waited_and_now_computes_takes_in_a_posted_receive(hosts):
    def receive(rank):
        mon.barrier()
        data = torch.zeros(16 * MIB, dtype=torch.uint8)
        work = mon.irecv(data, 0)
        eventually(lambda: torch.equal(data, random_bytes(16 * MIB, 1)))  # This never calls mesh.
        work.wait()

    def send(rank):
        mon.barrier()
        mon.send(random_bytes(16 * MIB, 1), 1)

    world = hosts(2)
    world.start(lambda rank: (send, receive)[rank](rank))
    world.results()


def test_what_a_rank_sent_before_it_left_arrives_and_its_end_is_no_death(hosts):
    def send(rank):
        for number in range(50):
            mon.send(random_bytes(3000, number), 2)
        mon.shutdown()

    def receive(rank):
        data = torch.empty(3000, dtype=torch.uint8)
        for number in range(50):
            mon.recv(data, 0)
            assert torch.equal(data, random_bytes(3000, number))
        with pytest.raises(mon.PeerDiedError, match="shut down"):
            mon.recv(data, 0)

    world = hosts(4)  # Ranks 0 and 2 are no neighbours, so the first send has to connect them.
    world.run(send, on=[0])
    world.kill(0)
    world.run(receive, on=[2])


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_in_the_middle_of_a_stream_is_named(hosts, victim):
    def body(rank):
        data = torch.ones(8 * MIB)
        with pytest.raises(mon.PeerDiedError) as caught:
            while True:
                mon.recv(data, 0) if rank else mon.send(data, 1)
        return caught.value.rank, "network" in str(caught.value)

    world = hosts(2)
    world.start(body)
    assert world.is_busy(1 - victim, 0.3)
    world.kill(victim)
    assert world.results(on=[1 - victim]) == [(victim, False)]


def test_a_receive_that_times_out_half_way_is_left_alone_and_keeps_its_message(hosts):
    count = 64 * MIB

    def time_out(rank, sender):
        data = torch.zeros(count, dtype=torch.uint8)
        work = mon.irecv(data, 0, timeout=1)
        while not data[0] and not work.is_completed():
            pass
        os.kill(sender, signal.SIGSTOP)
        with suppress(TimeoutError):
            work.wait()
            mon.send(torch.ones(count, dtype=torch.uint8), 1)  # It all came before the stop.
        data.zero_()
        os.kill(sender, signal.SIGCONT)
        mon.recv(again := torch.empty_like(data))
        return int(data.max()), int(again.min())

    world = hosts(2)
    world.start(lambda rank: mon.send(torch.ones(count, dtype=torch.uint8), 1), on=[0])
    assert world.run(time_out, world.pid(0), on=[1]) == [(0, 1)]


def test_an_idle_rank_uses_no_processor_time(hosts):
    world = hosts(2)
    world.run(lambda rank: mon.all_reduce(torch.ones(MIB)) and None)
    process = psutil.Process(world.pid(0))
    before = sum(process.cpu_times()[:2])
    time.sleep(1)
    assert sum(process.cpu_times()[:2]) - before < 0.1


def test_strangers_cost_a_bounded_number_of_descriptors_and_hold_nobody_up(ranks):
    def port_of(rank):
        (listener,) = (c for c in psutil.Process().net_connections() if c.status == "LISTEN")
        return listener.laddr.port

    def descriptors():
        return world.run(lambda rank: held_resources()["descriptors"], on=[2])[0]

    world = ranks(4, {"MESH_TRANSPORT": "tcp"}, hosts=range(4))
    (port,), before, rubbish = world.run(port_of, on=[2]), descriptors(), random.Random(0)
    with ExitStack() as stack:
        for number in range(300):
            stranger = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            with suppress(ConnectionError):
                stranger.sendall(rubbish.randbytes([0, 1, 47, 48, 100_000][number % 5]))
        eventually(lambda: descriptors() > before)
        world.run(lambda rank: mon.send_object("first contact", 2), on=[0])
        assert world.run(lambda rank: mon.recv_object(0), on=[2]) == ["first contact"]
        assert descriptors() <= before + 32 + 2
