"""What a collective costs the host, in which order launches run, and CUDA graphs."""

import os

import pytest
import torch
import torch.distributed as dist
from support import gpu
from support.gpu import filled, warm_up
from support.ranks import TINY

import mesh as mon
from mesh._runtime.world import current_session

pytestmark = gpu.available
over_nccl = pytest.mark.parametrize("route", gpu.nccl_routes())
with_and_without_agreement = pytest.mark.parametrize("agree", ["1", "0"])

# These only change the calling thread's state, or come from the watchdog's thread.
FREE = ("cuCtx", "cuThreadExchange", "cuStreamIsCapturing", "ncclCommGetAsyncError", "ncclGroup")
# The watchdog's counter, and the event that orders the group's next call if its stream differs.
BOOKKEEPING = {"cuStreamWriteValue32": 1, "cuEventRecord": 1}
EXCHANGE = {"cuMemcpyDtoDAsync": 1, "ncclSend": 1, "ncclRecv": 1}


def count_rendezvous():
    return current_session("test").world.gpu_rendezvous_count


def count_calls(step):
    """The calls of CUDA and NCCL, and the host rendezvous, of one step that has run before."""
    for _ in range(3):
        step()
        torch.accelerator.synchronize()
    # After a long wait for a member, a call has a second rendezvous.
    fewest = []
    for _ in range(3):
        mon.barrier()
        threads, before = set(os.listdir("/proc/self/task")), count_rendezvous()
        gpu.take_calls()
        step()
        calls = {name: n for name, n in gpu.take_calls().items() if not name.startswith(FREE)}
        assert set(os.listdir("/proc/self/task")) <= threads
        fewest.append(count_rendezvous() - before)
    return calls, min(fewest)


@gpu.simulated_only
@over_nccl
@with_and_without_agreement
def test_a_collective_is_one_launch_and_at_most_one_rendezvous(ranks, route, agree):
    def body(rank):
        one, two, other = filled(0), filled(0, 400), filled(0, 400)
        for step, expected in [
            (lambda: mon.all_reduce(one), {"ncclAllReduce": 1}),
            (lambda: dist.all_reduce(one), {"ncclAllReduce": 1}),
            (lambda: mon.reduce(one, 0), {"ncclReduce": 1}),
            (lambda: mon.broadcast(one, 0), {"ncclBroadcast": 1}),
            (lambda: mon.all_gather_single(two, one), {"ncclAllGather": 1}),
            (lambda: mon.reduce_scatter_single(one, two), {"ncclReduceScatter": 1}),
            (lambda: mon.all_to_all_single(other, two), EXCHANGE),
            (lambda: dist.all_reduce_coalesced([one, two, other]), {"ncclAllReduce": 3}),
        ]:
            assert count_calls(step) == (expected | BOOKKEEPING | {"launch": 1}, int(agree))

        calls, rendezvous = count_calls(lambda: dist.all_reduce(one, async_op=True).wait())
        assert calls.pop("cuEventQuery", 0) <= 2 and rendezvous == int(agree)
        # As in torch's backend, one event leads to the side stream and one leads back.
        there_and_back = {"cuEventRecord": 3, "cuStreamWaitEvent": 2}
        assert calls == {"ncclAllReduce": 1, "launch": 1} | BOOKKEEPING | there_and_back

    ranks(2, {"MESH_AGREE": agree}, gpus=route).run(body)


@gpu.simulated_only
def test_on_a_shared_gpu_a_collective_has_one_rendezvous_too(ranks):
    def body(rank):
        data = filled(0)
        return count_calls(lambda: mon.all_reduce(data))

    copy_and_reduce = {"cuMemcpyDtoDAsync": 1, "cuStreamWaitValue32": 1, "cuLaunchKernel": 1}
    expected = copy_and_reduce | {"cuStreamWriteValue32": 3, "cuEventRecord": 1}
    assert ranks(2, gpus="shared").run(body) == [(expected, 1)] * 2


@over_nccl
def test_without_the_agreement_the_host_runs_ahead_of_the_other_members(ranks, route):
    def enqueue(rank):
        gpu.kept = filled(rank + 1)
        for _ in range(3):
            mon.all_reduce(gpu.kept)
            mon.all_reduce(gpu.kept, async_op=True).wait()

    world = ranks(2, {"MESH_AGREE": "0"}, gpus=route)
    world.run(warm_up)
    world.run(enqueue, on=[0])
    world.run(enqueue, on=[1])
    assert world.run(lambda rank: gpu.kept.tolist()) == [[96] * 200] * 2


@over_nccl
def test_a_pending_collective_does_not_block_what_its_late_member_needs(ranks, route):
    def body(rank):
        warm_up(rank)
        groups = [mon.new_group(), mon.new_group()]
        for group in groups:
            mon.all_reduce(filled(0), group=group)
        for _ in range(3):
            first, second, message = filled(1), filled(2), filled(rank)
            if rank == 0:
                work = mon.all_reduce(first, group=groups[0], async_op=True)
            mon.all_reduce(second, group=groups[1])
            mon.send(message, 1) if rank == 0 else mon.recv(message, 0)
            assert (second[0].item(), message[0].item()) == (4, 0)
            work.wait() if rank == 0 else mon.all_reduce(first, group=groups[0])
            assert first[0].item() == 2

    ranks(2, gpus=route).run(body)


@gpu.simulated_only
@pytest.mark.parametrize("is_switched_off", [False, True])
def test_the_device_keeps_the_order_of_the_launches(ranks, is_switched_off):
    def body(rank):
        groups = [mon.new_group(timeout=20 - 19 * is_switched_off) for _ in range(2)]
        for seconds in (0, 0.2):
            data, streams = [filled(1), filled(2)], [torch.Stream(mon.get_device()) for _ in groups]
            torch.accelerator.synchronize()
            for index, stream in enumerate(streams):
                with stream:
                    gpu.sleep(seconds * (index == rank))  # Each GPU gets to another one first.
                    mon.all_reduce(data[index], group=groups[index])
            torch.accelerator.synchronize()
        return [part[0].item() for part in data] == [2, 4]

    env = {"NCCL_LAUNCH_ORDER_IMPLICIT": "0"} if is_switched_off else {}
    assert all(ranks(2, env, gpus="distinct").run(body)) != is_switched_off


@over_nccl
@with_and_without_agreement
def test_collectives_are_captured_and_replayed(ranks, route, agree):
    def body(rank):
        data, gathered, columns = filled(0), filled(0, 400), filled(0, 400).view(200, 2)

        def step():
            mon.all_reduce(data)
            dist.all_gather_into_tensor(gathered, data, async_op=True).wait()
            mon.all_reduce(columns[:, 0], "max", async_op=True).wait()

        step()
        replay = gpu.capture(step)
        for value in (1, 5, 9):
            data.fill_(value + rank), columns.fill_(value * rank)
            before = count_rendezvous()
            replay()
            assert count_rendezvous() == before
            assert gathered.tolist() == [2 * value + 1] * 400
            assert columns.tolist() == [[value, value * rank]] * 200
            mon.all_reduce(between := filled(value))
            assert between[0].item() == 2 * value
        mon.shutdown()  # It does not wait for the graph to be deleted.

    ranks(2, TINY | {"MESH_AGREE": agree}, gpus=route).run(body)


@over_nccl
def test_a_death_frees_a_replay_and_voids_it(ranks, route):
    def capture(rank):
        mon.all_reduce(data := filled(1))
        gpu.kept = data, gpu.capture(lambda: mon.all_reduce(data))

    def survive(rank):
        torch.accelerator.synchronize()
        with pytest.raises(mon.PeerDiedError, match="also in CUDA graphs, are not valid"):
            mon.all_reduce(filled(1))

    world = ranks(2, gpus=route)
    world.run(capture)
    world.run(lambda rank: gpu.kept[1](), on=[0])
    world.kill(1)
    world.run(survive, on=[0])


def test_what_cannot_be_captured_says_so_and_spoils_nothing(request, on_gpus):
    def refused(reason, call, *arguments):
        with pytest.raises(mon.MeshError, match=reason):
            call(*arguments)

    def body(rank):
        warm_up(rank)
        data = filled(1)

        def step():
            data.fill_(1)
            refused("a message cannot be captured", mon.send, data, 1 - rank)
            refused("a message cannot be captured", mon.irecv, data, 1 - rank)
            refused("a barrier cannot be captured", mon.barrier)
            if is_shared:
                refused("cannot be captured.*share a GPU", mon.all_reduce, data)

        gpu.capture(step)

        def alone():
            data.fill_(1)
            refused("only some members", mon.all_reduce, data)

        gpu.capture(alone) if rank else alone()
        mon.all_reduce(data)
        return data[0].item()

    is_shared = request.node.callspec.params["on_gpus"] == "shared"
    assert on_gpus(2).run(body) == [2, 2]
