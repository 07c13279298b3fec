"""After a call that failed in part, no message is lost, and none is said to be."""

import warnings

import pytest
import torch
import torch.distributed as dist
from support.system import eventually

import mesh as mon

LARGE = 1 << 20


def test_sendrecv_keeps_the_message_that_it_received_if_its_send_fails(routed):
    def body(rank):
        if rank == 1:
            return mon.send(torch.full((3,), 5.0), 0)
        eventually(lambda: mon.probe() == 1)
        received = torch.zeros(3)
        with pytest.raises(mon.MeshTimeoutError, match="to receive"):
            mon.sendrecv(torch.ones(LARGE), 1, torch.zeros(3), 1, timeout=0.1)
        mon.recv(received, 1, timeout=30)
        return received.tolist(), mon.probe()

    assert routed(2).run(body)[0] == ([5] * 3, None)


def test_a_failed_sendrecv_in_place_gives_the_tensor_back_as_it_was(routed):
    def fail(rank):
        if rank == 1:
            return mon.send(torch.full((LARGE,), 2.0), 0)
        data = torch.ones(LARGE)
        eventually(lambda: mon.probe() == 1)
        with pytest.raises(mon.MeshTimeoutError):
            mon.sendrecv(data, 2, data, 1, timeout=0.5)
        before = data.unique().item()
        mon.recv(data, 1)
        return before, data.unique().item()

    assert routed(3).run(fail, on=[0, 1])[0] == (1, 2)


def test_sendrecv_says_that_its_send_went_through_if_its_receive_fails(routed):
    def body(rank):
        if rank == 1:
            return mon.recv(torch.zeros(3), 0)
        with pytest.raises(mon.MeshTimeoutError, match="send to rank 1 went through"):
            mon.sendrecv(torch.ones(3), 1, torch.zeros(3), 1, timeout=0.1)

    assert routed(2).run(body) == [None, 0]


def test_shutdown_does_not_warn_about_sends_whose_errors_were_raised(routed):
    def give_up(rank):
        with pytest.raises(mon.MeshTimeoutError):
            mon.isend(torch.ones(LARGE), 1, timeout=0.05).wait()

    def finish(rank):
        warnings.simplefilter("error")
        data = torch.full((LARGE,), 1.0 - rank)
        dist.send(data, 1) if rank == 0 else dist.recv(data, 0)
        mon.shutdown()
        return data.unique().item()

    world = routed(2)
    world.run(give_up, on=[0])
    assert world.run(finish) == [1, 1]
