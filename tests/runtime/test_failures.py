"""Every wait notices a dead peer, a timeout and Ctrl-C."""

import os
import signal
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from support.system import eventually
from support.ucx import only_over_tcp

import mesh as mon

MIB = 1 << 20

WAITS = {
    "recv": lambda: mon.recv(torch.empty(1), 1),
    "recv_object": lambda: mon.recv_object(1),
    "large send": lambda: mon.send(torch.empty(MIB), 1),
    "irecv": lambda: mon.irecv(torch.empty(1), 1).wait(),
    "all_reduce": lambda: mon.all_reduce(torch.empty(MIB)),
    "async all_reduce": lambda: mon.all_reduce(mon.empty(MIB), async_op=True).wait(),
    "behind an async call": lambda: (mon.barrier(async_op=True), mon.barrier()),
    "dist.recv": lambda: dist.recv(torch.empty(1), 1),
    "dist.barrier": dist.barrier,
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_names_the_rank_that_was_killed(routed, wait):
    def body(rank):
        with pytest.raises(mon.PeerDiedError, match="rank 1 died") as caught:
            WAITS[wait]()
        return caught.value.rank

    world = routed(2)
    world.start(body, on=[0])
    assert world.is_busy(0, 0.03)
    world.kill(1)
    assert world.results(on=[0]) == [1]


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_interrupts_a_wait_and_messages_still_work(ranks, wait):
    def body(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            WAITS[wait]()

    def exchange(rank):
        data = torch.full((3,), float(rank))
        mon.sendrecv(data, 1 - rank, data, 1 - rank, tag=1)
        return data[0].item()

    world = ranks(2)
    world.run(lambda rank: mon.barrier())
    world.run(body, on=[0])
    assert world.run(exchange) == [1, 0]


def test_every_member_names_a_rank_killed_in_the_middle_of_collectives(routed):
    def body(rank):
        data = torch.ones(MIB)
        with pytest.raises(mon.PeerDiedError) as caught:
            while True:
                mon.all_reduce(data.fill_(1))
                assert data.min() == data.max() == 4
                mon.all_gather_into_tensor(data, torch.ones(MIB // 4))
        survivors = mon.new_group([0, 1, 3])
        mon.all_reduce(data.fill_(1), group=survivors)
        return caught.value.rank, data.unique().tolist()

    world = routed(4)
    world.start(body)
    time.sleep(0.3)
    world.kill(2)
    assert world.results(on=[0, 1, 3]) == [(2, [3])] * 3


def test_what_a_dead_rank_had_sent_arrives_and_what_it_had_not_does_not(routed):
    def send_and_wait(rank):
        mon.send(torch.ones(100), 0)
        mon.isend(torch.ones(MIB), 0)

    def receive(rank):
        data = torch.zeros(100)
        mon.recv(data, 1)
        with pytest.raises(mon.PeerDiedError):
            mon.recv(torch.zeros(MIB), 1)
        with pytest.raises(mon.PeerDiedError):
            eventually(lambda: mon.probe(1) is not None)
        return data.sum().item()

    world = routed(2)
    world.run(send_and_wait, on=[1])
    world.kill(1)
    assert world.run(receive, on=[0]) == [100]


def test_any_source_reports_each_death_once_and_then_serves_the_rest(routed):
    def report(rank):
        with pytest.raises(mon.PeerDiedError) as caught:
            mon.recv_object()
        return caught.value.rank

    world = routed(5)
    world.run(lambda rank: mon.shutdown(), on=[4])
    world.kill(1)
    world.kill(2)
    assert sorted(world.run(report, on=[0]) + world.run(report, on=[0])) == [1, 2]
    world.start(lambda rank: mon.recv_object(return_src=True), on=[0])
    assert world.is_busy(0, 0.1)
    world.run(lambda rank: (mon.send_object("last", 0), mon.shutdown()), on=[3])
    assert world.results(on=[0]) == [("last", 3)]
    assert world.run(report, on=[0])[0] in range(1, 5)  # Now nobody is left to send.


def test_after_a_timeout_in_a_collective_the_group_refuses_on_every_rank(routed):
    def time_out(rank):
        with pytest.raises(
            mon.MeshTimeoutError, match=r"all_reduce\(4 x float32, op=sum\), waiting for rank 1"
        ):
            mon.all_reduce(torch.ones(4), timeout=0.05)
        with pytest.raises(mon.MeshError, match="an earlier one ended half-way"):
            mon.barrier()

    def come_late(rank):
        with pytest.raises(mon.MeshError, match="rank 0 timed out"):
            mon.all_reduce(torch.ones(4))
            mon.barrier()

    world = routed(2)
    world.run(lambda rank: mon.barrier())
    world.run(time_out, on=[0])
    world.run(come_late, on=[1])
    world.run(lambda rank: mon.barrier(mon.new_group()))


def test_an_interrupted_ranks_shared_buffer_is_not_written_afterwards(ranks):
    def interrupted(rank):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        data = mon.empty(MIB).fill_(1)
        with pytest.raises(KeyboardInterrupt):
            mon.all_reduce(data)
        mon.recv_object(1)
        return data.unique().tolist()

    def late(rank):
        time.sleep(0.5)
        with pytest.raises(mon.MeshError, match="rank 0 was interrupted"):
            mon.all_reduce(mon.empty(MIB).fill_(1))
        mon.send_object(None, 0)

    world = ranks(2)
    world.run(lambda rank: mon.barrier())
    assert world.run(lambda rank: (interrupted, late)[rank](rank))[0] == [1]


def test_the_timeout_of_init_applies_to_every_call(ranks):
    def body(rank):
        mon.init(timeout=1)
        for wait in (lambda: mon.recv(torch.empty(1), 1), dist.barrier) if rank == 0 else ():
            with pytest.raises(mon.MeshTimeoutError, match="after 1 s"):
                wait()

    ranks(2, init=False).run(body)


def test_a_stopped_rank_is_waited_for(routed):
    def body(rank):
        data = torch.ones(MIB)
        mon.all_reduce(data)
        return data[-1].item()

    world = routed(2)
    world.signal(1, signal.SIGSTOP)
    world.start(body)
    assert world.is_busy(0, 0.2)
    world.signal(1, signal.SIGCONT)
    assert world.results() == [2, 2]


def test_a_forked_child_cannot_communicate_and_does_not_keep_its_parent_alive(routed):
    def fork(rank):
        shared = mon.empty(10_000).fill_(3)
        report, reported = os.pipe()
        if os.fork() == 0:
            try:
                with pytest.raises(mon.MeshError, match="forked child"):
                    mon.send(torch.ones(1), 0)
                with pytest.raises(mon.MeshError, match="forked child"):
                    mon.init()
                mon.shutdown()
                del shared
                os.write(reported, f"{mon.get_rank()} of {mon.get_world_size()}".encode())
                time.sleep(3)
            finally:
                os._exit(0)
        os.close(reported)
        assert os.read(report, 100) == b"1 of 2" and shared.eq(3).all()
        mon.send_object("still here", 0)

    def notice(rank):
        with pytest.raises(mon.PeerDiedError):
            mon.recv_object(1, timeout=2)

    world = routed(2)
    world.run(fork, on=[1])
    # Over UCX, a message that has not been received yet can die with its sender.
    assert world.run(lambda rank: mon.recv_object(1), on=[0]) == ["still here"]
    world.kill(1)
    world.run(notice, on=[0])


def shutdown_warnings(rank):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mon.shutdown()
    return [str(warning.message) for warning in caught]


def test_shutdown_hands_over_what_was_sent(routed):
    def send(rank):
        mon.isend(torch.ones(MIB), 1)
        mon.all_reduce(torch.ones(4), async_op=True)
        return shutdown_warnings(rank)

    def receive(rank):
        data, total = torch.zeros(MIB), torch.ones(4)
        mon.all_reduce(total)
        mon.recv(data, 0)
        return data.sum().item(), total[0].item()

    world = routed(2)
    world.start(send, on=[0])
    assert world.is_busy(0, 0.1)
    world.start(receive, on=[1])
    assert world.results() == [[], (MIB, 2)]


def test_a_send_that_would_not_have_waited_does_not_raise_over_an_orderly_exit(ranks):
    def body(rank):
        if rank == 0:
            return mon.shutdown()
        with pytest.raises(mon.PeerDiedError, match="rank 0 has shut down"):
            mon.recv(torch.ones(1), 0)
        mon.send(torch.ones(16384), 0)
        return shutdown_warnings(rank)

    (warning,) = ranks(2).run(body)[1]
    assert "dropped what it last sent to rank 0" in warning


def test_what_nobody_takes_is_dropped_with_a_warning(routed):
    def send_in_vain(rank):
        mon.send(torch.ones(1), 1)
        mon.isend(torch.ones(MIB), 1)
        mon.barrier(async_op=True)

    def send_too_late(rank):
        with pytest.raises(mon.PeerDiedError, match="rank 0 has shut down"):
            mon.recv(torch.ones(1), 0, tag=1)
        mon.send(torch.ones(1), 0)

    world = routed(2, {"MESH_LINGER": "0.05"})
    world.run(send_in_vain, on=[0])
    assert world.run(shutdown_warnings, on=[0]) == [
        [
            "mesh: rank 0 dropped 1 message(s) that rank 1 never took",
            "mesh: rank 0 dropped 1 collective(s) that the other members never joined",
        ]
    ]
    world.run(send_too_late, on=[1])
    assert world.run(shutdown_warnings, on=[1]) == [
        [
            "mesh: rank 1 dropped what it last sent to rank 0, which had shut down or died",
            "mesh: rank 1 dropped 1 message(s) from rank 0 that it never received",
        ]
    ]


def test_shutdown_ends_the_waits_of_other_threads(ranks):
    def body(rank):
        errors = []

        def wait(call):
            with pytest.raises(mon.MeshError, match=r"shut down|not initialised") as caught:
                call()
            errors.append(caught.value)

        threads = [
            threading.Thread(target=wait, args=(WAITS[name],)) for name in ("recv", "all_reduce")
        ]
        for thread in threads:
            thread.start()
        time.sleep(0.05)
        mon.shutdown()
        for thread in threads:
            thread.join()
        return len(errors)

    assert ranks(2).run(body, on=[0]) == [2]


@only_over_tcp
def test_a_later_message_does_not_pass_for_one_that_died_with_its_sender(routed):
    def receive(rank):
        time.sleep(0.05)
        mon.probe(1)
        with pytest.raises(mon.PeerDiedError):
            mon.recv_object(1)
        return mon.recv_object(1)

    world = routed(2)
    world.run(
        lambda rank: bool(mon.isend_object(torch.ones(MIB), 0)) and mon.send_object("second", 0),
        on=[1],
    )
    world.kill(1)
    assert world.run(receive, on=[0]) == ["second"]


@pytest.mark.parametrize("wait", ["recv", "all_reduce", "behind an async call"])
def test_a_signal_handler_may_shut_down(ranks, wait):
    def body(rank):
        signal.signal(signal.SIGALRM, lambda *_: shutdown_warnings(rank))
        mon.barrier(
            mon.new_group([0])
        )  # A first call imports code, and the signal could come then.
        if wait == "behind an async call":
            mon.barrier(async_op=True)  # The same goes for starting the group's thread.
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(mon.MeshError, match="shut down"):
            WAITS[wait]()
        return mon.is_initialized()

    assert ranks(2, {"MESH_LINGER": "0.05"}).run(body, on=[0]) == [False]


def test_a_root_may_exit_straight_after_its_broadcast(routed):
    def body(rank):
        data = torch.full((4 * MIB,), float(rank))
        mon.broadcast(data, 0)
        mon.shutdown()
        return data.max().item()

    assert routed(3).run(body) == [0] * 3
