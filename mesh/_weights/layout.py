"""Which elements of a tensor a rank has, and where two ranks' elements meet."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

# A dimension's local indices are these runs of global ones, each a start and a length, in order.
Runs = tuple[tuple[int, int], ...]
Spans = tuple[Runs, ...]  # This has the runs of each dimension.


class Grid(NamedTuple):
    """A DeviceMesh, as this rank sees it."""

    shape: tuple[int, ...]
    ranks: tuple[int, ...]
    coordinate: tuple[int, ...] | None  # This is None if the rank is not in it.


class Sharding(NamedTuple):
    """How a DTensor is spread."""

    grid: Grid
    placements: tuple[Any, ...]
    shape: tuple[int, ...]  # This is the whole tensor's.

    def spans(self, key: str) -> Spans | None:
        """Returns None if this rank is not in the mesh."""
        for placement in self.placements:
            if not placement.is_replicate() and not hasattr(placement, "dim"):
                raise ValueError(
                    f"{key!r} has the placement {placement!r}; redistribute it to Shard or "
                    "Replicate first"
                )
        if self.grid.coordinate is None:
            return None
        spans = list(whole(self.shape))
        for placement, parts, own in zip(
            self.placements, self.grid.shape, self.grid.coordinate, strict=True
        ):
            if not placement.is_replicate():
                # FSDP2 shards what tensor parallelism has split before, although its placement
                # comes first. `split_factor` is the number of those earlier parts.
                factor, runs = int(getattr(placement, "split_factor", 1)), spans[placement.dim]
                pieces = (_chunk(_chunk(runs, factor, i), parts, own) for i in range(factor))
                spans[placement.dim] = _merge(itertools.chain(*pieces))
        return tuple(spans)

    def is_first_replica(self) -> bool:
        pairs = zip(self.placements, self.grid.coordinate or (), strict=False)
        return not any(placement.is_replicate() and own for placement, own in pairs)

    def describe(self) -> str:
        return f"{self.placements} over a mesh of {self.grid.shape}"


def whole(shape: Sequence[int]) -> Spans:
    return tuple(((0, size),) if size else () for size in shape)


def shape_of(spans: Spans) -> tuple[int, ...]:
    return tuple(sum(length for _, length in runs) for runs in spans)


def _chunk(runs: Runs, parts: int, index: int) -> Runs:
    """As torch.chunk: all chunks but the last ones have the size that is rounded up."""
    size = -(-sum(length for _, length in runs) // parts)
    begin, end, kept = index * size, (index + 1) * size, []
    for start, length in runs:
        if (first := max(begin, 0)) < (last := min(end, length)):
            kept.append((start + first, last - first))
        begin, end = begin - length, end - length
    return tuple(kept)


def _merge(runs: Iterator[tuple[int, int]]) -> Runs:
    merged: list[tuple[int, int]] = []
    for start, length in runs:
        if merged and sum(merged[-1]) == start:
            merged[-1] = merged[-1][0], merged[-1][1] + length
        else:
            merged.append((start, length))
    return tuple(merged)


class Box(NamedTuple):
    """Elements that two local tensors share, and where they start in each."""

    size: tuple[int, ...]
    wanted: tuple[int, ...]
    stored: tuple[int, ...]


def intersect(wanted: Spans, stored: Spans) -> Iterator[Box]:
    for parts in itertools.product(*map(_intersect_runs, wanted, stored)):
        yield Box(*(tuple(part[i] for part in parts) for i in range(3)))


def _intersect_runs(wanted: Runs, stored: Runs) -> list[tuple[int, int, int]]:
    shared, wanted_at = [], 0
    for wanted_start, wanted_length in wanted:
        stored_at = 0
        for stored_start, stored_length in stored:
            first = max(wanted_start, stored_start)
            last = min(wanted_start + wanted_length, stored_start + stored_length)
            if first < last:
                shared.append(
                    (
                        last - first,
                        wanted_at + first - wanted_start,
                        stored_at + first - stored_start,
                    )
                )
            stored_at += stored_length
        wanted_at += wanted_length
    return shared


class Footprint(NamedTuple):
    """The bytes of a box in a contiguous tensor: one run, repeated along some axes."""

    offset: int
    run: int
    axes: list[tuple[int, int]]  # Each is a count and a stride, with the outermost first.


def footprint(
    start: Sequence[int], size: Sequence[int], shape: Sequence[int], itemsize: int
) -> Footprint:
    offset, run, stride = 0, itemsize, itemsize
    axes: list[tuple[int, int]] = []
    for dim in reversed(range(len(shape))):
        offset += start[dim] * stride
        if run == stride:
            run *= size[dim]
        elif size[dim] > 1:
            axes.insert(0, (size[dim], stride))
        stride *= shape[dim]
    return Footprint(offset, run, axes)


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
