"""Whether the cores of ranks 0 and 1 share a cache, which decides who wins at some sizes.

A virtual machine reports a topology that it does not keep to. So beside what the kernel says, each
result has the time that a cache line took from one core to the other while it was measured.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import statistics
import time
from pathlib import Path
from typing import Any

import mesh
from mesh._bootstrap.cores import usable_cores
from mesh._bootstrap.memory_file import create_memory_file
from mesh._native import C
from mesh._runtime.world import current_session

_CROSSINGS = 2000


class CacheProbe:
    """All ranks make one, and all call cross_ns()."""

    def __init__(self) -> None:
        self._rank, self._count = mesh.get_rank(), 0
        self._page: mmap.mmap | None = None
        hosts = current_session("bench").hosts
        cores: list[Any] = [None] * len(hosts)
        mesh.all_gather_object(cores, os.sched_getaffinity(0))
        is_bound_apart = cores[0].isdisjoint(cores[1])
        if self._rank > 1 or hosts[0] != hosts[1] or len(hosts) > len(set().union(*cores)):
            return
        with open(create_memory_file("mesh-bench"), "r+b") as file:
            file.truncate(mmap.PAGESIZE)
            own = (f"/proc/{os.getpid()}/fd/{file.fileno()}", is_bound_apart or usable_cores() > 1)
            mesh.send_object(own, 1 - self._rank)
            theirs = mesh.recv_object(1 - self._rank)
            if own[1] and theirs[1]:
                with open((theirs if self._rank else own)[0], "r+b") as shared:
                    self._page = mmap.mmap(shared.fileno(), mmap.PAGESIZE)
            mesh.send_object(None, 1 - self._rank)
            mesh.recv_object(1 - self._rank)

    def cross_ns(self) -> float | None:
        """None where the two ranks are not on two cores of one host."""
        if self._page is None:
            return None
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._page))
        for crossings in (2, _CROSSINGS):  # The first ones wait for the other rank.
            start = time.perf_counter()
            C.pass_cache_line(address, self._count + self._rank, self._count + crossings)
            self._count += crossings
        return (time.perf_counter() - start) / _CROSSINGS * 1e9


def describe_cores(crossings: list[float | None]) -> dict[str, float | None]:
    known = [ns for ns in crossings if ns is not None]
    return {"cache_line_ns": statistics.median(known) if known else None}


def find_shared_cache() -> str | None:
    """The nearest cache that the first two usable cores share, as the kernel reports it."""
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        return None
    first, second = (Path(f"/sys/devices/system/cpu/cpu{core}/cache") for core in cores[:2])
    for cache in sorted(first.glob("index*")):
        users = [(each / cache.name / "shared_cpu_map").read_text() for each in (first, second)]
        if users[0] == users[1]:
            return f"L{(cache / 'level').read_text().strip()}"
    return None
