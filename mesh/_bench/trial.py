"""One operation at one size by one contender: its buffers, its timing and its check."""

from __future__ import annotations

import itertools
import time

import numpy as np
import torch

import mesh
from mesh._bench.contenders import Call, Contender, message_partner
from mesh._bench.plan import Plan

_COLD_BYTES = 128 << 20  # Rotating through this much outruns most last-level caches.
_MOST_BUFFERS = 2048


class Trial:
    def __init__(self, plan: Plan, operation: str, size: int, contender: Contender) -> None:
        self._plan = plan
        self._operation = operation
        self._barrier = contender.barrier
        self._rank, self._ranks = mesh.get_rank(), mesh.get_world_size()
        partner = message_partner()
        self._peer = {0: partner, partner: 0}.get(self._rank)
        # As in nccl-tests, `size` is that of the largest buffer.
        whole = max(1, size // 4)
        self._part = max(1, whole // self._ranks)
        split = self._part * self._ranks
        counts = {
            "all_gather": (self._part, split),
            "reduce_scatter": (split, self._part),
            "all_to_all": (split, split),
            "gather": (self._part, split),
            "scatter": (split, self._part),
            "message": (whole, whole),
        }.get(operation, (1, whole))
        copies = (
            min(_MOST_BUFFERS, max(2, _COLD_BYTES // (4 * whole))) if plan.buffers == "cold" else 1
        )
        self._buffers = [
            (contender.empty(counts[0]), contender.empty(counts[1])) for _ in range(copies)
        ]
        self._steps = [self._calls(contender, *pair) for pair in self._buffers]
        self._rotation = itertools.cycle(range(copies))
        for pair in self._buffers:
            self._fill(*pair)

    @property
    def runs_back_to_back(self) -> bool:
        """Only where no rank can run ahead of the others is a loop's time a fair measure."""
        plain = self._plan.buffers == "hot" and not self._plan.compute_us
        return plain and self._operation in ("message", "all_reduce")

    def time_loop(self, repeats: int) -> float:
        """The mean seconds per call on the slowest rank."""
        calls = self._steps[0]
        self._barrier()
        start = time.perf_counter()
        if len(calls) == 2:
            (first, first_args), (second, second_args) = calls
            for _ in range(repeats):
                first(*first_args)
                second(*second_args)
        elif calls:
            ((function, args),) = calls
            for _ in range(repeats):
                function(*args)
        seconds = np.array([time.perf_counter() - start])
        return float(self._slowest(seconds)[0]) / repeats

    def time_each(self, repeats: int) -> np.ndarray:
        """The seconds of each call, begun together, to the slowest rank's completion."""
        seconds = np.zeros(repeats)
        clock, barrier = time.perf_counter, self._barrier
        for repeat in range(repeats):
            index = next(self._rotation)
            calls = self._steps[index]
            if self._plan.buffers == "rewritten":
                for tensor in self._buffers[index]:
                    tensor.fill_(1)
            until = clock() + self._plan.compute_us / 1e6
            while clock() < until:
                pass
            barrier()
            start = clock()
            for function, args in calls:
                function(*args)
            seconds[repeat] = clock() - start
        return self._slowest(seconds)

    def count_wrong(self) -> int:
        """Runs once on fresh values, and counts the elements that are wrong, over all ranks."""
        source, target = self._buffers[0]
        self._fill(source, target)
        for function, args in self._steps[0]:
            function(*args)
        wrong = np.array(int((target != self._expected(source.numel(), target.numel())).sum()))
        if self._rank != 0 and self._operation in ("reduce", "gather"):
            wrong.fill(0)  # Only the root has a result.
        mesh.all_reduce(wrong)
        return int(wrong)

    def _slowest(self, seconds: np.ndarray) -> np.ndarray:
        if self._operation == "message":
            seconds /= 2  # One way of a round trip.
        mesh.all_reduce(seconds, "max")
        return seconds

    def _calls(
        self, contender: Contender, source: torch.Tensor, target: torch.Tensor
    ) -> list[Call]:
        if self._operation != "message":
            return [contender.collective(self._operation, source, target)]
        if self._peer is None:
            return []
        calls = [contender.send(source, self._peer), contender.recv(target, self._peer)]
        return calls if self._rank == 0 else calls[::-1]

    def _fill(self, source: torch.Tensor, target: torch.Tensor) -> None:
        for tensor in (source, target):
            tensor.copy_(_pattern(tensor.numel(), self._rank))

    def _expected(self, source_count: int, target_count: int) -> torch.Tensor:
        ranks = range(self._ranks)
        mine = slice(self._rank * self._part, (self._rank + 1) * self._part)
        rank_sum = sum(ranks)
        match self._operation:
            case "message" if self._peer is not None:
                return _pattern(target_count, self._peer)
            case "broadcast":
                return _pattern(target_count, 0)
            case "all_reduce" | "reduce":
                return _pattern(target_count, 0) * self._ranks + rank_sum
            case "all_gather" | "gather":
                return torch.cat([_pattern(source_count, rank) for rank in ranks])
            case "reduce_scatter":
                return _pattern(source_count, 0)[mine] * self._ranks + rank_sum
            case "scatter":
                return _pattern(source_count, 0)[mine]
            case "all_to_all":
                part = _pattern(source_count, 0)[mine]
                return torch.cat([part + rank for rank in ranks])
        return _pattern(target_count, self._rank)


def _pattern(count: int, rank: int) -> torch.Tensor:
    """Small whole numbers, so that sums are exact in any order."""
    period = 1021
    return torch.arange(rank, rank + period, dtype=torch.float32).repeat(count // period + 1)[
        :count
    ]
