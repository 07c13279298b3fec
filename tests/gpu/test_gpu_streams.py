"""Calls are ordered on streams, and wait for no more than they must."""

import contextlib
import ctypes
import threading

import pytest
import torch
import torch.distributed as dist
from support import gpu
from support.gpu import filled, warm_up
from support.ranks import TINY, RankFailed
from support.system import eventually

import mesh as mon

pytestmark = gpu.available
COUNT = 200


def late(value):
    """A tensor that gets its value only after its stream has been busy for a while."""
    data = filled(-1)
    gpu.current_stream().synchronize()
    gpu.sleep(0.1)
    return data.fill_(value)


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
        assert gpu.counter("allocations") <= staging + 2  # For reducing, and for receiving.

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
        communicators = gpu.counter("nccl_communicators", "libnccl.so.2")
        return gpu.counter("allocations"), communicators, gpu.take_calls()

    # What the other rank still had open at the last shutdown stays until the next.
    for left, nccl, calls in on_gpus(2, init=False).run(body):
        assert left <= 2 and nccl == 0 and "ncclCommAbort" not in calls


class Foreign:
    """As a CuPy array: it has DLPack, and names its own current stream."""

    def __init__(self, tensor, is_managed):
        self.tensor, self.device_type = tensor, 13 if is_managed else 12  # DLPack's numbers.
        stream = gpu.library("libtorch_device.so").sim_current_stream()
        self.__cuda_array_interface__ = {"stream": stream, "data": (0, False), "strides": None}

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, **options):
        capsule = torch.utils.dlpack.to_dlpack(self.tensor)
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int.from_address(address + 8).value = self.device_type
        return capsule


@gpu.simulated_only
@pytest.mark.parametrize("kind", ["own stream", "managed memory", "per-thread stream"])
def test_another_librarys_stream_goes_on_after_the_call(ranks, kind):
    @contextlib.contextmanager
    def on(stream):
        if kind != "per-thread stream":
            with stream:
                yield
        else:
            gpu.library("libtorch_device.so").sim_use_per_thread_stream(True)
            yield
            gpu.library("libtorch_device.so").sim_use_per_thread_stream(False)

    def body(rank):
        warm_up(rank)
        data, theirs, done = late(rank + 1), torch.Stream(mon.get_device()), threading.Event()
        with on(theirs):
            array, result = Foreign(data, kind == "managed memory"), filled(0)
        mon.all_reduce(array, async_op=True).get_future().add_done_callback(lambda _: done.set())
        assert done.wait(20)  # So mesh's thread has run it, and not this one.
        with on(theirs):
            assert result.copy_(data).tolist() == [3] * COUNT
        array.__cuda_array_interface__["data"] = (0, True)
        with pytest.raises(ValueError, match="read-only"):
            mon.all_reduce(array)

    ranks(2, TINY, gpus="shared").run(body)


@gpu.simulated_only
def test_a_second_gpu_is_refused(ranks):
    def body(rank):
        with pytest.raises(ValueError, match="one process per GPU"):
            mon.send(torch.ones(1, device=f"{gpu.TYPE}:{1 - rank}"), rank)

    ranks(2, gpus="distinct").run(body)


def test_a_barrier_waits_for_the_stream(on_gpus):
    def body(rank):
        warm_up(rank)
        for barrier in (mon.barrier, dist.barrier, lambda: mon.barrier(async_op=True).wait()):
            gpu.sleep(0.1)
            barrier()
            assert gpu.current_stream().query()

    on_gpus(2).run(body)


def test_transfers_do_not_wait_behind_unrelated_ones(ranks):
    """A busy stream holds up a large send, a small one, a receive and a group's collective."""

    def body(rank):
        groups = [mon.new_group([0, 1])] + [mon.new_group([0, 2]) for _ in range(6)]
        mine = groups if rank == 0 else groups[:1] if rank == 1 else groups[1:]

        def start_all(peer, groups):
            works = [mon.all_reduce(filled(1), group=g, async_op=True) for g in groups]
            for count in (5000, 10):
                works.append(mon.irecv(filled(0, count), peer))
                works.append(mon.isend(filled(1, count), peer))
            return works

        def finish(works):
            for work in works:
                work.wait()
            gpu.current_stream().synchronize()

        for seconds in (0, 3):  # The first round loads and allocates, which may wait for the GPU.
            if rank != 0:
                finish(start_all(0, mine))
                continue
            with torch.Stream(mon.get_device()) as busy:
                gpu.sleep(seconds)
                held_up = start_all(1, groups[:1])
            finish(start_all(2, groups[1:]))
            assert seconds == 0 or not busy.query()
            with busy:
                finish(held_up)

    ranks(3, TINY | {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}, gpus="shared").run(body)


@gpu.simulated_only
@pytest.mark.parametrize("route", ["shared", "hosts"])
def test_one_staging_pool_serves_all_peers(ranks, route):
    def body(rank):
        for peer in range(1, 4):
            if rank in (0, peer):
                mon.send(filled(1), peer) if rank == 0 else mon.recv(filled(0), 0)
                mon.recv(filled(0), peer) if rank == 0 else mon.send(filled(1), 0)
        return gpu.counter("allocated_bytes") >> 20

    assert ranks(4, gpus=route).run(body) == [66] * 4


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
        with cupy.cuda.Device(mon.get_device().index), cupy.cuda.Stream.ptds:
            with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
                managed = cupy.full(300, rank + 1, cupy.float32)
            mon.all_reduce(managed, async_op=True).wait()
            assert managed.tolist() == [3] * 300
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
