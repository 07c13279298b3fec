"""A GPU call that cannot finish says why, and leaves no stream stuck."""

import os
import signal

import pytest
import torch
from support import gpu
from support.gpu import filled, warm_up
from support.ranks import TINY
from support.system import eventually

import mesh as mon
from mesh._runtime.status import find_ranks, read_rank
from mesh._runtime.world import current_session

pytestmark = gpu.available


@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_a_rank_killed_in_the_middle_of_a_message(on_gpus, victim):
    def body(rank):
        warm_up(rank)
        data = filled(rank, 5000)
        if rank == victim:
            gpu.sleep(30)  # So its pieces are enqueued, and never copied.
            mon.isend(data, 1) if rank == 0 else mon.irecv(data, 0)
            mon.send_object("go", 1 - rank, tag=8)
            with pytest.raises(mon.MeshTimeoutError):
                mon.recv(torch.empty(1), 1 - rank, tag=9, timeout=0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        mon.recv_object(victim, tag=8)
        with pytest.raises(mon.PeerDiedError) as caught:
            mon.send(data, 1) if rank == 0 else mon.recv(data, 0)
        torch.accelerator.synchronize()
        return caught.value.rank

    world = on_gpus(2)
    world.start(body)
    assert world.results(on=[1 - victim]) == [victim]


def test_a_death_after_the_call_returned_frees_the_stream_and_voids_the_result(on_gpus):
    def enqueue(rank):
        warm_up(rank)
        groups = [None, mon.new_group()]
        mon.all_reduce(filled(1), group=groups[1])
        gpu.sleep(30 * rank)
        for group in groups:  # Two communicators are stuck at once.
            mon.all_reduce(filled(1), group=group)
        gpu.kept_work = torch.distributed.all_reduce(filled(1), async_op=True)
        gpu.kept_work.wait()

    def survive(rank):
        torch.accelerator.synchronize()
        with pytest.raises(mon.PeerDiedError, match="are not valid"):
            gpu.kept_work.wait()
        with pytest.raises(mon.PeerDiedError, match=r"all_reduce.*are not valid") as caught:
            mon.all_reduce(filled(1))
        mon.shutdown()
        return caught.value.rank

    world = on_gpus(2)
    world.run(enqueue)
    world.kill(1)
    assert world.run(survive, on=[0]) == [1]


def test_a_timeout_also_covers_the_part_on_the_gpu(on_gpus):
    def body(rank):
        warm_up(rank)
        gpu.sleep(1.5 * rank)
        mon.all_reduce(filled(1), timeout=0.5 if rank == 0 else None)
        torch.accelerator.synchronize()
        with pytest.raises(mon.MeshTimeoutError if rank == 0 else mon.MeshError):
            mon.all_reduce(filled(1))
        mon.all_reduce(data := filled(1), group=mon.new_group())
        return data[0].item()

    assert on_gpus(2).run(body) == [2, 2]


def test_a_receive_that_times_out_half_way_keeps_its_message(on_gpus):
    def body(rank):
        warm_up(rank)
        expected = torch.arange(5000.0)
        if rank == 0:
            # Any sooner, and the barrier might buffer the whole message.
            job = read_rank(os.getpid())["job"]
            eventually(
                lambda: "recv(5000 x float32" in str([r for r in find_ranks() if r["job"] == job])
            )
            return mon.send(expected.to(mon.get_device()), 1)
        data = filled(0, 5000)
        gpu.sleep(0.5)  # The first pieces are enqueued behind this, and the rest have no slot.
        with pytest.raises(mon.MeshTimeoutError):
            mon.recv(data, 0, timeout=0.2)
        data.fill_(-1)
        mon.recv(other := filled(0, 5000), 0)
        assert torch.equal(other.cpu(), expected)

    on_gpus(2).run(body)


def test_a_send_that_times_out_half_way_is_never_delivered(on_gpus):
    def body(rank):
        warm_up(rank)
        if rank == 1:
            mon.recv(data := filled(0, 5000), 0)
            return data.cpu().unique().tolist()
        gpu.sleep(0.5)
        with pytest.raises(mon.MeshTimeoutError):
            mon.send(filled(1, 5000), 1, timeout=0.2)
        mon.send(filled(2, 5000), 1)

    assert on_gpus(2).run(body)[1] == [2]


def test_an_object_whose_tensors_are_late_is_kept(ranks):
    def body(rank):
        warm_up(rank)
        if rank == 0:
            gpu.sleep(0.5)
            return mon.send_object([filled(3)], 1)
        eventually(lambda: mon.probe() == 0)
        with pytest.raises(mon.MeshTimeoutError):
            mon.recv_object(timeout=0.1)
        return mon.recv_object()[0][0].item()

    assert ranks(2, TINY, gpus="shared").run(body)[1] == 3


def test_what_was_sent_arrives_after_its_sender_has_shut_down(on_gpus):
    def body(rank):
        data = filled(rank + 1)
        gpu.sleep(0.2 * rank)
        mon.all_reduce(data)
        mon.send(data, 1) if rank == 0 else mon.recv(data.fill_(0), 0)
        mon.shutdown()
        return data[-1].item()

    assert on_gpus(2).run(body) == [3, 3]


def test_a_slow_gpu_is_no_deadlock(ranks):
    def body(rank):
        gpu.sleep(4 * rank)
        data = filled(rank)
        for step in (rank, 1 - rank):
            mon.send(data, 1 - rank) if step else mon.recv(data, 1 - rank)
        return data[0].item()

    assert ranks(2, gpus="shared").run(body) == [1, 1]


@gpu.simulated_only
@pytest.mark.parametrize(
    ("route", "env", "cause"),
    [
        ("distinct", {"SIM_NO_NCCL": "1"}, "could not load libnccl.so.2"),
        ("distinct", {"SIM_NCCL_VERSION": "21903"}, "NCCL is too old"),
        ("shared", {"SIM_MEMORY": "1000"}, "staging memory on the GPU: out of memory"),
        ("shared", {"MESH_CUDA_IPC": "0"}, "ranks 0 and 1 share a GPU"),
    ],
)
def test_a_collective_that_cannot_start_names_the_cause_everywhere(ranks, route, env, cause):
    def body(rank):
        with pytest.raises(mon.MeshError, match=cause):
            mon.all_reduce(filled(1))
        mon.all_reduce(data := torch.ones(1))
        return data.item()

    assert ranks(2, env, gpus=route).run(body) == [2, 2]


@gpu.simulated_only
@pytest.mark.parametrize("access", ["no", "lie"])
def test_without_peer_access_messages_take_nccl(ranks, access):
    def body(rank):
        mon.send(filled(rank, 5000), 1 - rank)  # One that is buffered, and one that is awaited.
        mon.recv(first := filled(-1, 5000), 1 - rank)
        mon.sendrecv(filled(rank + 2), 1 - rank, second := filled(-1), 1 - rank)
        assert first.tolist() == [1 - rank] * 5000 and second.tolist() == [3 - rank] * 200
        assert gpu.counter("bytes_through_host") < 100
        return current_session("test").engine.gpu_message_route(1 - rank)

    routes = ranks(2, TINY | {"SIM_PEER_ACCESS": access}, gpus="distinct").run(body)
    assert routes == ["NCCL, since the GPUs have no peer access"] * 2


@gpu.simulated_only
def test_without_peer_access_and_nccl_both_are_named_and_the_message_is_kept(ranks):
    def body(rank):
        if rank == 0:
            return mon.send(filled(4), 1)
        with pytest.raises(mon.MeshError, match=r"no peer access.*could not load libnccl"):
            mon.recv(filled(0), 0)
        mon.recv(data := torch.empty(200), 0)
        assert data.tolist() == [4] * 200

    ranks(2, {"SIM_PEER_ACCESS": "no", "SIM_NO_NCCL": "1"}, gpus="distinct").run(body)


@pytest.mark.parametrize("route", gpu.nccl_routes())
@pytest.mark.parametrize("cause", ["timeout", "death", "timeout while stopped"])
def test_nobody_takes_the_garbage_of_an_abort_for_a_result(ranks, route, cause):
    """Rank 0 aborts first, which ends rank 1's kernel too. Rank 2's GPU never gets that far."""

    def enqueue(rank):
        mon.all_reduce(filled(0))
        mon.barrier()
        gpu.sleep(30 * (rank == 2))
        timeout = 0.3 if rank == 0 and cause != "death" else None
        gpu.kept_work = mon.all_reduce(filled(1), async_op=True, timeout=timeout)
        gpu.kept_work.wait()

    def find_out(rank):
        torch.accelerator.synchronize()
        with pytest.raises(mon.MeshError, match="are not valid"):
            mon.barrier() if "stopped" in cause else gpu.kept_work.wait()

    world = ranks(3, gpus=route)
    world.run(enqueue)
    if cause == "death":
        world.kill(2)
    elif "stopped" in cause:
        world.stop(1)
        world.run(find_out, on=[0])
        world.signal(1, signal.SIGCONT)
    world.run(find_out, on=[1])


@gpu.simulated_only
def test_a_message_whose_sender_has_aborted_is_not_delivered(ranks):
    def start(rank):
        if rank == 0:
            gpu.sleep(0.5)
        gpu.kept_work = (mon.irecv if rank else mon.isend)(filled(1 - rank, 100), 1 - rank)
        eventually(lambda: not gpu.kept_work.is_completed() and "launch" in gpu.take_calls())

    def receive(rank):
        with pytest.raises(mon.MeshError):
            gpu.kept_work.wait()

    world = ranks(2, TINY | {"MESH_LINGER": "0"}, gpus="hosts")
    world.run(warm_up)
    world.run(lambda rank: gpu.take_calls())
    world.run(start)
    world.stop(1)
    world.run(lambda rank: mon.shutdown(), on=[0])
    world.signal(1, signal.SIGCONT)
    world.run(receive, on=[1])


@gpu.simulated_only
def test_a_death_frees_a_host_that_waits_inside_nccl(ranks):
    def connect(rank):
        # An empty all_to_all makes the communicator, but launches nothing that would connect it.
        mon.all_to_all_single(filled(0, 0), filled(0, 0))

    def wait_inside(rank):
        with pytest.raises(mon.PeerDiedError, match="rank 1 died"):
            mon.all_reduce(filled(1))
        mon.shutdown()
        return gpu.counter("nccl_communicators", "libnccl.so.2")

    world = ranks(2, {"MESH_AGREE": "0"}, gpus="distinct")
    world.run(connect)
    world.start(wait_inside, on=[0])
    assert world.is_busy(0, 0.1)
    world.kill(1)
    assert world.results(on=[0]) == [0]


@gpu.simulated_only
def test_a_failure_of_nccl_ends_both_sides_of_a_message(ranks):
    def body(rank):
        with pytest.raises(mon.MeshError, match="Duplicate GPU"):
            mon.send(filled(1, 9000), 1) if rank == 0 else mon.recv(filled(0, 9000), 0)

    ranks(2, TINY | {"MESH_CUDA_IPC": "0"}, gpus="shared").run(body)


@gpu.simulated_only
def test_a_full_gpu_takes_messages_in_on_the_host(ranks):
    def body(rank):
        data = filled(rank, 1 << 20)
        mon.send(data, 1 - rank)
        mon.recv(received := torch.empty(1 << 20), 1 - rank)
        return received.unique().tolist()

    env = {"SIM_MEMORY": str(3 << 20), "MESH_TUNING": "gpu_piece_bytes=64K"}
    assert ranks(2, env, gpus="shared").run(body) == [[1], [0]]
