"""Buffers that are used again and again move to huge pages, which changes their route."""

import ctypes
import mmap
import os
import re
from pathlib import Path

import numpy as np
import pytest

import mesh as mon

KIB, MIB = 1 << 10, 1 << 20
MADV_COLLAPSE = 25


@pytest.fixture(autouse=True)
def require_huge_pages_on_request():
    if "[madvise]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
        pytest.skip("this system gives huge pages always, or never")
    with mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE) as memory:
        memory.write(bytes(4 * MIB))
        try:
            memory.madvise(MADV_COLLAPSE)
        except OSError:
            pytest.skip("this kernel cannot collapse pages")


def make_memory(size, flags=mmap.MAP_PRIVATE):
    """Numbered words that start at the boundary of a huge page, and are on small pages."""
    words = np.frombuffer(mmap.mmap(-1, size + 2 * MIB, flags), np.int32)
    words = words[-words.ctypes.data % (2 * MIB) // 4 :][: size // 4]
    words[:] = np.arange(len(words))
    return words


def huge_kib(array):
    """What the kernel reports for the mapping in which the array begins."""
    for mapping in re.split(r"\n(?=\w+-\w+ )", Path("/proc/self/smaps").read_text()):
        start, end = (int(bound, 16) for bound in mapping.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            return int(re.search(r"AnonHugePages: +(\d+)", mapping)[1])


def pass_messages(rank, data, turns):
    for turn in range(turns):
        expected = np.arange(len(data), dtype=np.int32) + turn
        data[:] = expected * (rank == 0)
        (mon.send if rank == 0 else mon.recv)(data, 1 - rank)
        assert np.array_equal(data, expected)


def test_a_large_buffer_moves_in_its_fourth_transfer(ranks):
    def body(rank):
        data = make_memory(16 * MIB)
        before = huge_kib(data)
        pass_messages(rank, data, 3)
        assert huge_kib(data) == before
        pass_messages(rank, data, 9)
        return huge_kib(data) - before

    assert ranks(2).run(body) == [16 << 10] * 2


def test_a_small_buffer_takes_its_neighbours_along_unchanged(ranks):
    def body(rank):
        memory = make_memory(8 * MIB)
        inside = slice((4 * MIB - 100 * KIB) // 4, (4 * MIB + 412 * KIB) // 4)
        data, before = memory[inside], huge_kib(memory)
        pass_messages(rank, data, 127)
        assert huge_kib(memory) == before
        pass_messages(rank, data, 20)
        expected = np.arange(len(memory))
        expected[inside] = data
        assert np.array_equal(memory, expected)
        return huge_kib(memory) - before

    assert ranks(2).run(body) == [4 << 10] * 2


def test_untouched_neighbours_stay_out_of_memory(ranks):
    def body(rank):
        memory = np.frombuffer(mmap.mmap(-1, 8 * MIB, mmap.MAP_PRIVATE), np.int32)
        data, before = memory[MIB:][: 64 * KIB], huge_kib(memory)
        pass_messages(rank, data, 300)
        return huge_kib(memory) - before

    assert ranks(2).run(body) == [0, 0]


def test_nothing_moves_without_direct_copies(ranks):
    def body(rank):
        data = make_memory(16 * MIB)
        before = huge_kib(data)
        pass_messages(rank, data, 5)
        for _ in range(5):
            mon.broadcast(data, 0)
        return huge_kib(data) - before

    assert ranks(2, {"MESH_DIRECT_COPY": "0"}).run(body) == [0, 0]


def test_many_smaller_buffers_do_not_keep_a_large_one_from_moving(ranks):
    def body(rank):
        data, others = make_memory(16 * MIB), np.ones(MIB, np.int32)
        before = huge_kib(data)
        for _ in range(4):
            pass_messages(rank, data, 1)
            for start in range(2000):
                (mon.send if rank == 0 else mon.recv)(others[start:][: 33 * KIB], 1 - rank)
        return huge_kib(data) - before

    assert min(ranks(2).run(body)) >= 16 << 10


def test_a_neighbours_pinned_page_keeps_only_its_own_huge_page_from_moving(ranks):
    def body(rank):
        memory = make_memory(18 * MIB)
        data, before = memory[: 17 * MIB // 4], huge_kib(memory)
        # A pipe holds on to a page that was spliced into it.
        iovec = (ctypes.c_size_t * 2)(memory[-1024:].ctypes.data, 4096)
        assert ctypes.CDLL(None).vmsplice(os.pipe()[1], iovec, 1, 0) == 4096
        pass_messages(rank, data, 12)
        return huge_kib(memory) - before

    assert min(ranks(2).run(body)) >= 16 << 10


@pytest.mark.parametrize("size", [300 * KIB, 3 * MIB])
@pytest.mark.parametrize("unmovable", [0, 1])
def test_messages_pass_between_huge_and_small_pages(ranks, size, unmovable):
    def body(rank):
        memory = make_memory(4 * MIB, mmap.MAP_SHARED if rank == unmovable else mmap.MAP_PRIVATE)
        pass_messages(rank, memory[3:][: size // 4], 160 * MIB // size)
        return huge_kib(memory) > 0

    assert ranks(2).run(body) == [rank != unmovable for rank in range(2)]


@pytest.mark.parametrize("root", [0, 1])
@pytest.mark.parametrize("size", [200 * KIB, 3 * MIB])
def test_a_gather_is_right_before_and_after_its_buffers_move(ranks, root, size):
    def body(rank):
        count = size // 4
        memory = make_memory(10 * MIB)
        own, whole = memory[:count], memory[count : 3 * count]
        for turn in range(160 * MIB // size):
            own[:] = 2 * turn + rank
            mon.gather(own, list(whole.reshape(2, -1)) if rank == root else None, root)
            if rank == root:
                assert (whole[:count] == 2 * turn).all() and (whole[count:] == 2 * turn + 1).all()
        return huge_kib(memory) > 0

    assert ranks(2).run(body) == [True, True]


def test_the_main_buffer_of_an_object_moves(ranks):
    def body(rank):
        data = make_memory(4 * MIB)
        before = huge_kib(data)
        for turn in range(24):
            data += 1
            if rank == 0:
                mon.send_object({"turn": turn, "data": data}, 1)
            else:
                received = mon.recv_object(0)
                assert received["turn"] == turn and np.array_equal(received["data"], data)
        return huge_kib(data) - before

    assert ranks(2).run(body)[0] >= 4 << 10
