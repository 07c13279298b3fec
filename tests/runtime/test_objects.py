"""Objects whose large parts are sent from where they lie. pickle gives the expected values."""

import os
import pickle
import signal
import tracemalloc

import numpy as np
import psutil
import pytest
import torch
from support.system import eventually

import mesh as mon

LARGE = 1 << 20


def make_object(seed):
    random = np.random.default_rng(seed)
    data, frozen = random.bytes(LARGE + seed), random.random(LARGE // 8)
    frozen.flags.writeable = False
    # The text and the bytes before `data` end as the opcode of large bytes would.
    opcode = pickle.BINBYTES + len(data).to_bytes(4, "little")
    return {
        "twice": [opcode, data, data],
        "mutable": bytearray(random.bytes(LARGE)),
        "text": "é" * LARGE,
        "arrays": [random.random((400, 500)).T, frozen, np.arange(3), np.empty(0)],
        "tensors": [torch.from_numpy(random.random(LARGE // 8))] * (1 + seed),
    }


def check_object(received, seed):
    expected = pickle.loads(pickle.dumps(make_object(seed), 5))
    for key in ("twice", "mutable", "text"):
        assert received[key] == expected[key] and type(received[key]) is type(expected[key])
    assert type(received["twice"][1]) is bytes and received["twice"][1] is received["twice"][2]
    for ours, theirs in zip(received["arrays"], expected["arrays"], strict=True):
        assert np.array_equal(ours, theirs) and ours.strides == theirs.strides
        assert ours.flags.writeable == theirs.flags.writeable
    torch.testing.assert_close(received["tensors"], expected["tensors"], rtol=0, atol=0)


def test_large_parts_keep_their_types_and_identities(routed):
    def body(rank):
        mon.send_object(make_object(rank), 1 - rank, tag=1)
        mon.send_object(make_object(rank + 2), 1 - rank, tag=2)
        work = mon.isend_object(changing := make_object(rank), 1 - rank, tag=3)
        changing["mutable"][0] ^= 1
        changing["arrays"][0][:] = changing["tensors"][0][:] = 0
        for tag, seed in ((2, 3 - rank), (3, 1 - rank), (1, 1 - rank)):
            check_object(mon.recv_object(tag=tag), seed)
        work.wait()

    routed(2).run(body)


def test_collectives_carry_objects_of_mixed_sizes(routed):
    def body(rank):
        own = make_object(rank) if rank else 7
        mon.all_gather_object(everywhere := [None] * 3, own)
        mon.gather_object(own, at_root := [None] * 3 if rank == 1 else None, dst=1)
        mon.broadcast_object_list(copies := list(everywhere) if rank == 2 else [None] * 3, src=2)
        for objects in filter(None, (everywhere, at_root, copies)):
            assert objects[0] == 7
            check_object(objects[1], 1), check_object(objects[2], 2)
        mon.scatter_object_list(mine := [None], everywhere if rank == 0 else None)
        assert mine == [7] if rank == 0 else check_object(mine[0], rank) is None

        for length in (0, 10, 100, 5000):
            mon.all_gather_object(everywhere, "x" * (rank * length))
            assert everywhere == ["x" * (member * length) for member in range(3)]

    routed(3).run(body)


def resident_mib():
    return psutil.Process().memory_info().rss / LARGE


@pytest.mark.parametrize("make", [bytes, bytearray, lambda size: np.ones(size, np.uint8)])
def test_a_large_part_is_not_copied_into_a_pickle(ranks, make):
    def body(rank):
        if rank == 1:
            return len(mon.recv_object(0)[0])
        value = [make(8 * LARGE)]
        tracemalloc.start()
        mon.send_object(value, 1)
        return tracemalloc.get_traced_memory()[1] // LARGE

    assert ranks(2).run(body) == [0, 8 * LARGE]


def test_each_large_tensor_frees_its_own_memory_and_can_grow(ranks):
    def body(rank):
        if rank == 0:
            return mon.send_object([torch.full((4 * LARGE + n,), float(n)) for n in range(4)], 1)
        tensors = mon.recv_object(0)
        kept, before = tensors[2], resident_mib()
        del tensors
        assert before - resident_mib() > 45 and kept.data_ptr() % 64 == 0
        assert kept.resize_(8 * LARGE)[: 4 * LARGE + 2].eq(2).all()

    ranks(2).run(body)


def test_a_tensor_kept_from_each_object_holds_little_more_than_its_size(ranks):
    def body(rank):
        value = {"kept": torch.ones(LARGE // 16), "dropped": bytearray(4 * LARGE)}
        kept, before = [], resident_mib()
        for _ in range(100):
            mon.send_object(value, 1) if rank == 0 else kept.append(mon.recv_object(0)["kept"])
        return resident_mib() - before

    assert ranks(2).run(body)[1] < 60  # The tensors are 25 MiB.


def test_a_large_object_reaches_its_own_sender(ranks):
    def body(rank):
        mon.send_object(make_object(1), 0)
        check_object(mon.recv_object(0), 1)

    ranks(1).run(body)


class InterruptsOnce:
    """Its first unpickling keeps the array that it was given, and is interrupted."""

    def __reduce__(self):
        return self.rebuild, (np.arange(LARGE),)

    @staticmethod
    def rebuild(array):
        if not hasattr(np, "kept_by_test"):
            np.kept_by_test = array
            raise KeyboardInterrupt
        return array


def test_an_interrupted_unpickling_loses_nothing(ranks):
    def body(rank):
        if rank == 0:
            return mon.send_object([make_object(0), InterruptsOnce()], 1)
        with pytest.raises(KeyboardInterrupt):
            mon.recv_object(0)
        assert mon.probe() == 0
        first, second = mon.recv_object(0)
        check_object(first, 0)
        assert np.array_equal(second, np.arange(LARGE))
        del first, second
        assert np.array_equal(np.kept_by_test, np.arange(LARGE))

    ranks(2).run(body)


def test_ctrl_c_loses_no_large_object_whose_sender_is_stopped(routed):
    """The receive has matched the object, and has at most a part of it, when the signal comes."""

    def body(rank):
        if rank == 0:
            mon.send_object(os.getpid(), 1)
            return mon.send_object([np.arange(8 * LARGE), np.arange(8 * LARGE)], 1)
        sender = psutil.Process(mon.recv_object(0))
        eventually(lambda: mon.probe() == 0)
        sender.suspend()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        received = []
        with pytest.raises(KeyboardInterrupt):
            received = mon.recv_object(0)  # A direct copy needs no sender, and so may end.
            signal.pause()
        sender.resume()
        first, second = received or mon.recv_object(0)
        assert np.array_equal(first, np.arange(8 * LARGE)) and np.array_equal(first, second)
        assert mon.probe() is None

    routed(2).run(body)


def test_an_object_whose_send_timed_out_is_never_delivered(routed, tmp_path):
    def body(rank):
        if rank == 0:
            with pytest.raises(mon.MeshTimeoutError):
                mon.send_object([np.ones(8 * LARGE), np.ones(8 * LARGE)], 1, timeout=0.05)
            (tmp_path / "gave up").touch()
            mon.barrier()
            mon.send_object(make_object(0), 1)
        else:
            eventually((tmp_path / "gave up").exists)
            assert mon.probe() is None
            mon.barrier()
            check_object(mon.recv_object(0), 0)

    routed(2, {"MESH_BUFFER_LIMIT": "0"}).run(body)
