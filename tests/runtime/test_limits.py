"""What is past a limit is refused, with the limit's name."""

import os
import resource
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from support.system import eventually

import mesh as mon


def test_too_many_pending_calls_are_refused_and_nothing_is_lost(ranks):
    def body(rank):
        data, limit = torch.zeros(1), 1 << 18
        first = mon.irecv(data, 0)
        for _ in range(limit - 1):
            mon.irecv(data, 0, tag=1)
        with pytest.raises(mon.MeshError, match=f"{limit} isend and irecv calls.*the limit"):
            mon.irecv(data, 0, tag=1)
        mon.send(torch.ones(1), 0)
        first.wait()
        mon.shutdown()
        return data.item()

    assert ranks(1).run(body) == [1]


@pytest.mark.parametrize("spare", [0, 2, 4])
def test_running_out_of_descriptors_names_the_limit(ranks, spare):
    def body(rank):
        highest = max(map(int, os.listdir("/proc/self/fd")))
        while os.dup(0) < highest:
            pass
        resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 2 + spare, highest + 200))
        with pytest.raises(mon.MeshError, match=r"ulimit -n|start-up") as caught:
            mon.init(timeout=3)
        return str(caught.value)

    assert any("ulimit -n" in text for text in ranks(2, init=False).run(body))


def test_running_out_of_memory_keeps_the_message(ranks):
    def body(rank):
        if rank == 0:
            return mon.send_object(bytes(200 << 20), 1)
        eventually(lambda: mon.probe() == 0)
        with (
            address_space_limited(100 << 20),
            pytest.raises(mon.MeshError, match=r"could not allocate.*ulimit -v"),
        ):
            mon.recv_object()
        return len(mon.recv_object())

    assert ranks(2).run(body)[1] == 200 << 20


@contextmanager
def address_space_limited(spare):
    with open("/proc/self/statm") as sizes:
        used = int(sizes.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, -1))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))


# Only a large tensor or array needs no second copy.
@pytest.mark.parametrize(
    "make",
    [
        lambda n: list(torch.ones(n).view(1024, -1).clone()),
        lambda n: list(np.ones(n, "f4").reshape(1024, -1)),
        lambda n: b"four" * n,
    ],
    ids=["t", "a", "b"],
)
def test_an_object_that_there_is_no_memory_to_unpack_stays_first_in_line(ranks, make):
    def body(rank):
        if rank == 0:
            return mon.send_object(make(20 << 20), 1), mon.send_object("second", 1)
        eventually(lambda: mon.probe() == 0)
        with (
            address_space_limited(120 << 20),
            pytest.raises(mon.MeshError, match=r"allocate 8\d{7} bytes to unpack"),
        ):
            mon.recv_object()
        return mon.probe(), len(mon.recv_object()), mon.recv_object()

    assert ranks(2).run(body)[1] == (0, len(make(20 << 20)), "second")


@pytest.mark.parametrize("limited", ["receiver", "sender"])
def test_a_shared_tensor_that_cannot_be_mapped_is_not_lost(ranks, limited):
    def body(rank):
        is_limited = (rank == 0) == (limited == "sender")
        data = torch.empty(1 << 22) if is_limited else mon.empty(100 << 20)[: 1 << 22]
        data.fill_(1 - rank)
        mon.barrier()
        with address_space_limited(100 << 20) if is_limited else nullcontext():
            mon.barrier()  # A rank that still waited in the first could take the message in early.
            if rank == 0:
                mon.send(data, 1)
            elif is_limited:
                with pytest.raises(mon.MeshError, match=r"could not map \d+ bytes"):
                    mon.recv(data, 0)
        if rank == 1:
            mon.recv(data, 0)
        return data.unique().item()

    assert ranks(2).run(body) == [1, 1]
