"""Calls are ordered on streams, and wait for no more than they must."""

import os

import pytest
import torch
from support import gpu
from support.ranks import TINY, RankFailed
from support.system import eventually

import mesh as mon

pytestmark = gpu.available
COUNT = 200  # Two pieces, and one round.


def filled(value, count=COUNT):
    return torch.full((count,), float(value), device=mon.get_device())


def late(value):
    """A tensor that gets its value only after its stream has been busy for a while."""
    data = filled(-1)
    gpu.current_stream().synchronize()
    gpu.sleep(0.1)
    return data.fill_(value)


def warm_up(rank):
    mon.all_reduce(filled(0))
    mon.sendrecv(filled(0), 1 - rank, filled(0), 1 - rank)
    gpu.current_stream().synchronize()
    mon.barrier()


def reduce_late_inputs(rank):
    warm_up(rank)
    with torch.Stream(mon.get_device()):
        data = late(rank + 1) if rank else filled(1)
        mon.all_reduce(data, async_op=True).wait()
        assert data.tolist() == [3] * COUNT


def test_collectives_come_after_their_inputs_and_before_their_readers(on_gpus):
    on_gpus(2).run(reduce_late_inputs)


@gpu.simulated_only
@pytest.mark.parametrize("call", ["cuStreamWaitEvent", "cuStreamWaitValue32"])
def test_the_simulation_notices_a_missing_wait(ranks, call):
    with pytest.raises(RankFailed, match=r"assert data.tolist|ended"):
        ranks(2, TINY | {"SIM_IGNORE": call}, gpus="shared").run(reduce_late_inputs)


def test_messages_are_ordered_on_both_sides(on_gpus):
    def body(rank):
        warm_up(rank)
        with torch.Stream(mon.get_device()):
            for start in (mon.send, mon.isend) if rank else (mon.recv, mon.irecv):
                data = late(7 * rank)  # At the receiver, this must not overwrite the message.
                work = start(data, 1 - rank)
                if isinstance(work, mon.Work):
                    work.wait()
                assert rank or data.tolist() == [7] * COUNT
                data.fill_(-2)

    on_gpus(2).run(body)


def test_a_collective_returns_before_the_gpu_has_run_it(on_gpus):
    def body(rank):
        warm_up(rank)
        data = filled(1)
        gpu.sleep(1)
        mon.all_reduce(data)
        work = mon.all_reduce(data, async_op=True)
        work.wait()
        assert not gpu.current_stream().query() and not work.is_completed()
        assert data.tolist() == [4] * COUNT
        eventually(work.is_completed)

    on_gpus(2).run(body)


def test_a_future_orders_its_callbacks_and_its_waiter(on_gpus):
    def body(rank):
        warm_up(rank)
        future = mon.all_reduce(late(rank + 1), async_op=True).get_future()
        assert future.then(lambda done: done.value()[0].clone()).wait().tolist() == [3] * COUNT

    on_gpus(2).run(body)


def test_dropped_handles_keep_their_tensors(on_gpus):
    def body(rank):
        warm_up(rank)
        for _ in range(3):
            mon.all_reduce(late(1) if rank else filled(1), async_op=True)
            mon.isend(filled(5), 1 - rank)
        for _ in range(3):
            mon.recv(data := filled(0), 1 - rank)
            assert data.tolist() == [5] * COUNT
        mon.shutdown()

    on_gpus(2).run(body)


@gpu.simulated_only
def test_transfers_neither_cross_the_host_nor_wait_for_the_whole_gpu(on_gpus):
    def body(rank):
        warm_up(rank)
        before = gpu.counter("bytes_through_host"), gpu.counter("device_syncs")
        staging = gpu.counter("allocations")
        data = filled(rank, 20_000)
        mon.send(data, 1 - rank)
        mon.recv(data, 1 - rank)
        mon.all_reduce(data, "max")
        assert data.cpu().unique().tolist() == [1] and gpu.counter("kernels") > 0
        assert (gpu.counter("bytes_through_host"), gpu.counter("device_syncs")) == before
        assert gpu.counter("allocations") <= staging + 1

    on_gpus(2).run(body)


@gpu.simulated_only
def test_a_cpu_job_never_starts_cuda(ranks):
    def body(rank):
        mon.init()
        mon.all_reduce(torch.ones(3))
        mon.send_object({"a": torch.ones(3)}, 1 - rank)
        mon.recv_object()
        model = mon.distribute(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        mon.shutdown()
        return gpu.counter("inits")

    assert ranks(2, gpus="shared", init=False).run(body) == [0, 0]


@gpu.simulated_only
def test_staging_is_freed_once_nobody_has_it_open(on_gpus):
    def body(rank):
        for _ in range(4):
            mon.init(device="auto")
            warm_up(rank)
            mon.shutdown()
        return gpu.counter("allocations"), gpu.counter("nccl_communicators", "libnccl.so.2")

    # What the other rank still had open at the last shutdown stays until the next.
    assert all(left <= 2 and nccl == 0 for left, nccl in on_gpus(2, init=False).run(body))


@gpu.simulated_only
def test_another_librarys_stream_goes_on_after_the_call(ranks):
    class Foreign:
        """As a CuPy array: it has DLPack, and names its own current stream."""

        def __init__(self, tensor, stream):
            self.__dlpack__ = lambda **options: torch.utils.dlpack.to_dlpack(tensor)
            self.__dlpack_device__ = lambda: (12, 0)  # DLPack's kDLExtDev
            self.__cuda_array_interface__ = {"stream": stream, "data": (0, False), "strides": None}

    def body(rank):
        warm_up(rank)
        data = late(rank + 1)
        with torch.Stream(mon.get_device()) as theirs:
            array = Foreign(data, gpu.library("libtorch_device.so").sim_current_stream())
        mon.all_reduce(array)
        with theirs:
            assert data.tolist() == [3] * COUNT
        array.__cuda_array_interface__["data"] = (0, True)
        with pytest.raises(ValueError, match="read-only"):
            mon.all_reduce(array)

    ranks(2, TINY, gpus="shared").run(body)


@gpu.simulated_only
def test_capture_and_a_second_gpu_are_refused(ranks):
    def body(rank):
        with pytest.raises(ValueError, match="one process per GPU"):
            mon.send(torch.ones(1, device=f"{gpu.TYPE}:{1 - rank}"), rank)
        os.environ["SIM_CAPTURING"] = "1"
        with pytest.raises(mon.MeshError, match="CUDA graph"):
            mon.all_reduce(filled(1))

    ranks(2, gpus="distinct").run(body)


@gpu.real_only
def test_cupy_arrays(on_gpus):
    def body(rank):
        import cupy

        with cupy.cuda.Device(mon.get_device().index), cupy.cuda.Stream(non_blocking=True):
            data = cupy.full((300, 2), rank + 1, cupy.float32)
            mon.all_reduce(data[:, 0])
            mon.sendrecv(data, 1 - rank, received := cupy.zeros_like(data), 1 - rank)
            with pytest.raises(ValueError, match="reversed"):
                mon.all_reduce(data[::-1])
            return received[-1].tolist()

    assert on_gpus(2).run(body) == [[3, 2], [3, 1]]


@gpu.real_only
def test_expandable_segments(on_gpus):
    on_gpus(2, {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}).run(reduce_late_inputs)


@gpu.real_only
def test_sparse_all_reduce(on_gpus):
    def body(rank):
        mon.all_reduce(data := torch.eye(3, device=mon.get_device())[rank].to_sparse())
        return data.to_dense().tolist()

    assert on_gpus(2).run(body) == [[1, 1, 0]] * 2
