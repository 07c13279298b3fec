"""A storage that is resized or moved during a call is never touched after it was freed."""

import threading
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.system import eventually

import mesh as mon

SIZE = 1 << 20

MOVES = {
    "grown": lambda tensor: tensor.resize_(2 * SIZE),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "shared": torch.Tensor.share_memory_,
}


def bystanders():
    """Tensors that would get the memory that has just been freed."""
    return [torch.full((SIZE,), 7.0) for _ in range(3)]


@pytest.mark.parametrize("api", [mon, dist], ids=["mon", "dist"])
def test_a_moved_input_still_arrives_and_a_moved_output_raises(routed, api):
    name = api.__name__

    def body(rank):
        api = mon if name == "mesh" else dist
        for move in MOVES.values():
            sent, received, total = torch.ones(SIZE), torch.zeros(SIZE), torch.ones(SIZE)
            if rank == 0:
                send, receive = api.isend(sent, 1), api.irecv(received, 1)
                reduction = api.all_reduce(total, async_op=True)
                move(sent), move(received), move(total)
                others = bystanders()
                mon.send_object("moved", 1, tag=1)
                send.wait()
                for work in (receive, reduction):
                    with pytest.raises(mon.MeshError, match="resized or moved"):
                        work.wait()
                assert all(other.eq(7).all() for other in others)
            else:
                eventually(lambda: mon.probe(0, tag=1) == 0)
                mon.recv_object(0, tag=1)
                api.recv(received, 0), api.send(sent, 0), api.all_reduce(total)
                assert received.eq(1).all() and total.eq(2).all()

    routed(2).run(body)


def test_another_thread_moves_the_output_of_a_blocking_call(ranks):
    def body(rank):
        if rank == 1:
            mon.recv(torch.zeros(SIZE), 0)
            mon.recv_object(0, tag=1)
            return mon.send(torch.ones(SIZE), 0)
        target, sent = mon.empty(SIZE), torch.ones(SIZE)

        def move():
            mon.recv_object(1, tag=2)
            target.share_memory_()
            mon.send_object("moved", 1, tag=1)

        mover = threading.Thread(target=move)
        mover.start()
        with pytest.raises(mon.MeshError, match="resized or moved"):
            mon.sendrecv(sent, 1, target, 1)
        mover.join()

    def announce(rank):
        eventually(lambda: mon.probe(0) == 0)
        mon.send_object("the call has begun", 0, tag=2)
        body(rank)

    world = ranks(2)
    world.start(body, on=[0])
    world.start(announce, on=[1])
    world.results()


def test_a_tensor_is_its_users_own_again_after_the_call(ranks):
    def body(rank):
        array = np.ones(4, np.float32)
        freed, over_array = weakref.ref(array), torch.from_numpy(array)
        plain, shared = torch.ones(4), torch.ones(4).share_memory_()
        works = [mon.all_reduce(tensor, async_op=True) for tensor in (plain, shared, over_array)]
        eventually(works[0].is_completed)
        plain.resize_(SIZE)
        for work in works:
            work.wait()
        assert torch._lazy_clone(plain)[:4].tolist() == [2] * 4 and shared.is_shared()
        del array, over_array, works, work
        eventually(lambda: freed() is None)

    ranks(2).run(body)
