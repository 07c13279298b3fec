import dataclasses
import threading
import time
from datetime import timedelta

import numpy as np
import psutil
import pytest
import torch
from support.system import eventually, shared_bytes
from support.tensors import ALL_DTYPES

import mesh as mon
from mesh._native import C

MIB = 1 << 20


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_a_ring_of_blocking_256_mib_sends_completes(ranks, size):
    def body(rank):
        data = torch.full((64 * MIB,), rank, dtype=torch.int32)
        mon.send(data, (rank + 1) % size)
        mon.recv(data, (rank - 1) % size)
        return data.min().item(), data.max().item()

    assert ranks(size).run(body) == [((rank - 1) % size,) * 2 for rank in range(size)]


def test_a_ring_completes_with_no_buffer_at_all(routed):
    def body(rank):
        for count in (1, 3 * MIB):
            data = torch.full((count,), float(rank))
            mon.send(data, (rank + 1) % 3)
            mon.recv(data, (rank - 1) % 3)
            assert data.eq((rank - 1) % 3).all()
            mon.send_object([data, data + 1], (rank + 1) % 3)
            assert mon.recv_object((rank - 1) % 3)[1].eq((rank - 2) % 3 + 1).all()
            mon.barrier()

    routed(3, {"MESH_BUFFER_LIMIT": "0"}).run(body)


def test_a_message_and_a_collective_of_just_over_2_gib_arrive_intact(ranks):
    def body(rank):
        pattern = torch.arange(1 << 16, dtype=torch.int64) * 2654435761
        rows = torch.empty((1 << 12) + 1, 1 << 16, dtype=torch.int64)
        numbers = torch.arange(len(rows))
        if rank == 0:
            rows[:] = pattern
            rows[:, 0] = numbers
            mon.send(rows.view(torch.uint8), 1)
        else:
            mon.recv(rows.view(torch.uint8), 0)
        mon.all_reduce(rows.view(torch.uint8), "band")
        assert torch.equal(rows[:, 0], numbers)
        assert torch.equal(rows[:, 1:], pattern[1:].expand(len(rows), -1))

    ranks(2).run(body)


def test_every_dtype_travels(routed):
    def body(rank):
        for dtype in ALL_DTYPES:
            sent = torch.arange(48, dtype=torch.uint8) % 2
            raw = sent.clone() if rank == 0 else torch.zeros_like(sent)
            (mon.send if rank == 0 else mon.recv)(raw.view(dtype), 1 - rank)
            assert torch.equal(raw, sent), dtype
            raw *= rank
            mon.broadcast(raw.view(dtype), 1)
            assert torch.equal(raw, sent), dtype

    routed(2).run(body)


def test_unusual_tensors_are_read_and_written_by_value(ranks):
    def body(rank):
        def through(source, target):
            mon.sendrecv(source, 0, target, 0)
            return target

        z = torch.tensor([1 + 2j, 3 - 4j])
        assert torch.equal(through(z.conj(), torch.empty_like(z)), z.conj())
        assert torch.equal(through(z, torch.empty_like(z).conj()), z)
        assert torch.equal(through(z.conj().imag, torch.empty(2)), torch.tensor([-2.0, 4.0]))
        assert through(torch.tensor(7.0), torch.tensor(0.0)).item() == 7
        assert through(torch.ones(1).expand(4), torch.empty(4)).tolist() == [1] * 4
        assert through(
            torch.ones(2, requires_grad=True), torch.zeros(2, requires_grad=True)
        ).tolist() == [1, 1]
        images = torch.randn(2, 3, 4, 5)
        assert torch.equal(
            through(images, torch.empty_like(images, memory_format=torch.channels_last)), images
        )
        with torch.inference_mode():
            frozen = torch.zeros(3, 2)
        assert through(torch.ones(3), frozen[:, 0]).tolist() == [1] * 3
        unaligned = np.frombuffer(bytearray(17), np.float64, 2, 1)
        assert through(np.array([1.5, 2.5]), unaligned).tolist() == [1.5, 2.5]
        same = torch.arange(4.0)
        assert through(same[:3], same[1:]).tolist() == [0, 1, 2]

    ranks(1).run(body)


@pytest.mark.parametrize("count", [4, MIB])
def test_a_mismatch_names_both_calls_and_keeps_the_message(routed, count):
    def body(rank):
        if rank == 0:
            return mon.send(torch.ones(count), 1, tag=3)
        with pytest.raises(
            mon.MismatchError, match=rf"recv\({count} x int32.*send\({count} x float32"
        ):
            mon.recv(torch.empty(count, dtype=torch.int32), 0, tag=3)
        with pytest.raises(mon.MismatchError):
            mon.irecv(torch.empty(count + 1), tag=3).wait()
        with pytest.raises(mon.MismatchError, match="an object"):
            mon.recv_object(0, tag=3)
        data = torch.empty(count)
        mon.recv(data, 0, tag=3)
        assert data.eq(1).all()

    routed(2).run(body)


def test_after_a_timeout_the_message_goes_to_the_next_receive(routed):
    def body(rank):
        data = torch.zeros(2)
        if rank == 1:
            with pytest.raises(mon.MeshTimeoutError, match="waiting for rank 0"):
                mon.recv(data, 0, timeout=timedelta(milliseconds=30))
            with pytest.raises(TimeoutError):
                mon.irecv(data, 0, timeout=0.03).wait()
            patient = mon.irecv(data, 0)
            with pytest.raises(TimeoutError):
                patient.wait(0.03)
        mon.barrier()
        if rank == 0:
            return mon.send(torch.ones(2), 1)
        patient.wait()
        assert data.tolist() == [1, 1] and patient.source_rank() == 0

    routed(2).run(body)


def test_a_send_that_timed_out_is_never_delivered(routed):
    def give_up(rank):
        with pytest.raises(mon.MeshTimeoutError, match="rank 1 to receive"):
            mon.send(torch.ones(MIB), 1, timeout=0.05)
        mon.isend(torch.full((MIB,), 2.0), 1)

    def receive(rank):
        data = torch.zeros(MIB)
        mon.recv(data, 0)
        return data.unique().tolist(), mon.probe()

    world = routed(2)
    world.run(give_up, on=[0])
    assert world.run(receive, on=[1]) == [([2.0], None)]


@pytest.mark.parametrize("count", [1, MIB])
def test_asynchronous_calls_finish_without_any_further_call(routed, count):
    def body(rank):
        received, total = torch.zeros(count, 2)[:, 0], torch.ones(count)
        mon.irecv(received, 1 - rank)
        mon.isend(torch.full((count,), 5.0), 1 - rank)
        work = mon.all_reduce(total, async_op=True)
        eventually(lambda: received.eq(5).all() and total.eq(2).all())
        eventually(work.is_completed)
        late = mon.irecv(received, 1 - rank)
        mon.send(total, 1 - rank)
        assert late.get_future().wait()[0] is received and late.is_completed()

    routed(2).run(body)


def test_any_source_and_probe(routed):
    def body(rank):
        if rank != 0:
            return mon.send(torch.tensor(rank), 0, tag=7)
        eventually(lambda: [mon.probe(src, tag=7) for src in (1, 2, 3)] == [1, 2, 3])
        assert mon.probe(tag=8) is None
        value = torch.tensor(0)
        return sorted((mon.probe(tag=7), mon.recv(value, tag=7), value.item()) for _ in range(3))

    assert routed(4).run(body)[0] == [(rank, rank, rank) for rank in (1, 2, 3)]


@pytest.mark.parametrize("count", [256, MIB // 4])
def test_a_fast_producer_waits_for_a_slow_consumer(routed, count):
    messages = 64 * MIB // (4 * count)

    def produce(rank):
        for index in range(messages):
            mon.send(np.full(count, index, np.float32), 1)

    def wait_for_something_else(rank):
        before = psutil.Process().memory_info().rss
        with pytest.raises(mon.MeshTimeoutError):
            mon.recv(torch.empty(1), 0, tag=1, timeout=0.7)
        return psutil.Process().memory_info().rss - before

    def consume(rank):
        data = np.empty(count, np.float32)
        for index in range(messages):
            mon.recv(data, 0)
            assert data[0] == data[-1] == index

    world = routed(2, {"MESH_BUFFER_LIMIT": "2M"})
    world.start(produce, on=[0])
    assert world.run(wait_for_something_else, on=[1])[0] < 24 * MIB
    assert world.is_busy(0, 0)
    world.start(consume, on=[1])
    world.results()


def test_past_the_limit_posted_receives_and_collectives_proceed(routed):
    def body(rank):
        data = torch.ones(MIB)
        works = [mon.isend(data, 1, tag=tag) for tag in range(80) if rank == 0]
        total = torch.ones(MIB)
        mon.all_reduce(total)
        for tag in reversed(range(80 * rank)):
            mon.recv(data.zero_(), 0, tag=tag)
            assert data[-1] == 1
        for work in works:
            work.wait()
        return total[-1].item()

    assert routed(2, {"MESH_BUFFER_LIMIT": "1K"}).run(body) == [2, 2]


def test_batches_are_checked_before_anything_is_sent(ranks):
    def body(rank):
        out, into = torch.full((MIB,), float(rank)), torch.empty(MIB)
        with pytest.raises(ValueError, match="out of range"):
            mon.batch_isend_irecv(
                [mon.P2POp(mon.isend, out + 9, 1 - rank), mon.P2POp(mon.irecv, into, 5)]
            )
        theirs = torch.distributed.P2POp(torch.distributed.irecv, into, 1 - rank)
        for work in mon.batch_isend_irecv([mon.P2POp(mon.isend, out, group_peer=1 - rank), theirs]):
            work.wait()
        return into.unique().tolist()

    assert ranks(2).run(body) == [[1], [0]]


@dataclasses.dataclass
class Sample:
    name: str
    parts: dict


def test_objects_carry_tensors_of_any_kind_and_are_snapshots(routed):
    def make():
        torch.manual_seed(0)
        shared = torch.randn(3)
        return {
            "large": torch.randn(MIB),
            "a": shared,
            "b": shared,
            "empty": torch.empty(0, 3),
            "scalar": torch.tensor(True),
            "column": torch.randn(4, 4)[:, 1],
            "bfloat16": torch.randn(5).bfloat16(),
            "conj": torch.randn(2, dtype=torch.cfloat).conj(),
            "parameter": torch.nn.Parameter(torch.ones(2)),
            "sparse": torch.eye(3).to_sparse(),
            "numpy": np.arange(6).reshape(2, 3).T,
            "images": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
            "expanded": torch.ones(1).expand(3),
        }

    def body(rank):
        if rank == 0:
            sample = Sample("x", make())
            work = mon.isend_object(sample, 1)
            sample.parts["large"].zero_()
            return work.wait()
        sample, sender = mon.recv_object(return_src=True)
        parts = sample.parts
        torch.testing.assert_close(parts, make(), rtol=0, atol=0)
        assert (sample.name, sender) == ("x", 0) and parts["a"] is parts["b"]
        assert type(parts["parameter"]) is torch.nn.Parameter and parts["parameter"].requires_grad
        assert parts["images"].is_contiguous(memory_format=torch.channels_last)
        parts["numpy"][0, 0] = 1

    routed(2).run(body)


def test_threads_send_and_receive_at_once(routed):
    def converse(rank, tag, failures):
        for index in range(100):
            count = (1, 3000, 100_000)[index % 3]
            data = np.full(count, index * 10 + tag)
            mon.send(data, 1 - rank, tag=tag)
            mon.recv(data, 1 - rank, tag=tag)
            failures.append(not (data == index * 10 + tag).all())

    def body(rank):
        failures = []
        threads = [
            threading.Thread(target=converse, args=(rank, tag, failures)) for tag in range(4)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return failures

    assert routed(2).run(body) == [[False] * 400] * 2


def test_a_waiting_call_releases_the_gil(ranks):
    def body(rank):
        sender = threading.Thread(target=lambda: (time.sleep(0.05), mon.send(torch.ones(1), 0)))
        sender.start()
        return mon.recv(torch.zeros(1), 0)

    assert ranks(1).run(body) == [0]


def test_empty_is_an_ordinary_tensor_that_gives_its_memory_back(ranks):
    def body(rank):
        early = mon.empty(2, 3).fill_(4)
        mon.init()
        assert (
            mon.empty((2, 0), dtype=torch.int8).shape == (2, 0)
            and mon.empty(1).dtype == torch.float32
        )
        large = mon.empty(16 * MIB).fill_(1)
        view = large[5:]
        del large
        assert C.is_shared(view) and not C.is_shared(view.clone())
        assert shared_bytes("mesh-heap") >= 64 * MIB
        del view
        assert shared_bytes("mesh-heap") < MIB
        with pytest.raises(mon.MeshError, match="this host has only"):
            mon.empty(1 << 42)
        with pytest.raises(ValueError, match="negative"):
            mon.empty(-1)
        mon.shutdown()
        return early.sum().item()

    assert ranks(1, init=False).run(body) == [24]


def test_a_withdrawn_message_causes_no_mismatch(routed):
    def give_up(rank):
        with pytest.raises(mon.MeshTimeoutError):
            mon.send(torch.ones(MIB), 1, timeout=0.02)
        mon.send(torch.ones(1), 1)

    world = routed(2)
    world.run(give_up, on=[0])
    time.sleep(0.05)
    assert world.run(lambda rank: mon.recv(torch.ones(1), 0), on=[1]) == [0]


def test_dlpack_arrays_and_classes_that_cannot_be_imported(ranks):
    def body(rank):
        class Exporter:
            def __init__(self, tensor):
                self.__dlpack__, self.__dlpack_device__ = (
                    tensor.__dlpack__,
                    tensor.__dlpack_device__,
                )

        @dataclasses.dataclass
        class Local:
            data: torch.Tensor

        mon.all_reduce(Exporter(total := torch.ones(2)))
        mon.send_object(Local(total), 1 - rank)
        return mon.recv_object().data.tolist()

    assert ranks(2).run(body) == [[2, 2]] * 2


def test_the_memory_of_buffered_messages_goes_back_to_the_system(ranks):
    def resident():
        usage = psutil.Process().memory_info()
        return usage.rss - usage.shared

    def body(rank):
        data = torch.ones(2 * MIB)
        before = resident()
        for _ in range(3):
            # The sends end only once the receiver, which waits in the barrier, has buffered them.
            for _ in range(3 * (rank == 0)):
                mon.send(data, 1)
            mon.barrier()
            for _ in range(3 * (rank == 1)):
                mon.recv(data, 0)
        return resident() - before

    assert ranks(2).run(body)[1] < 6 * MIB
