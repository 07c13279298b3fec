"""Matches a reader's tensors with the publishers' shards."""

from __future__ import annotations

import difflib
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mesh._errors import MismatchError
from mesh._native import C
from mesh._weights import layout, manifest
from mesh._weights.replicas import CHUNK_BYTES
from mesh._weights.tensors import Copies, Stored, Tensors


class Published(NamedTuple):
    """One shard, as far as a plan depends on it."""

    entries: dict[str, manifest.Entry]
    manifest_size: int
    has_ipc: bool  # Whether this process can open its GPU memory.


class Source(NamedTuple):
    shard: int
    part: int
    gpu: int | None  # The part is opened on this GPU, or else read from this host's file.


class ReadPlan:
    """Raises MismatchError if the tensors do not fit the version."""

    def __init__(self, tensors: Tensors, shards: Sequence[Published], version: int) -> None:
        self.copies = Copies()
        self._version = version
        self._sources: dict[Source, int] = {}
        self._ranges: list[C.ByteRanges] = []
        count = len(tensors.keys)
        # As in load_state_dict(), the last key of a tied tensor decides its values.
        last_keys = set({tensors.native.first_alias(i): i for i in range(count)}.values())
        for index in range(count):
            shape, spans = tensors.describe(index)
            entries = self._find(tensors.keys[index], shards)
            self._check(tensors.keys[index], shape, tensors.values[index].dtype, entries)
            if spans is not None and index in last_keys and tensors.values[index].numel():
                self._add(tensors, index, spans, entries, shards)
        self.sources = list(self._sources)
        self.chunks = [ranges.split(CHUNK_BYTES) for ranges in self._ranges]
        self._ranges.clear()

    def _find(self, key: str, shards: Sequence[Published]) -> list[manifest.Entry]:
        entries = [shard.entries[key] for shard in shards if key in shard.entries]
        if not entries:
            known = list(shards[0].entries)
            similar = [name for name in known if name.endswith(key) or key.endswith(name)]
            similar = similar or difflib.get_close_matches(key, known[:2000], 1)
            hint = f"; it has {similar[0]!r}" if similar else ""
            raise MismatchError(f"version {self._version} has no key {key!r}{hint}")
        if len(entries) < len(shards):
            raise MismatchError(
                f"only {len(entries)} of the {len(shards)} ranks that published version "
                f"{self._version} had the key {key!r}"
            )
        return entries

    def _check(
        self, key: str, shape: tuple[int, ...], dtype: torch.dtype, entries: list[manifest.Entry]
    ) -> None:
        first, where = entries[0], f"in version {self._version}"
        for other in entries[1:]:
            if other[:3] != first[:3]:
                raise MismatchError(
                    f"the publishers disagree about {key!r} {where}: {first[:3]} against "
                    f"{other[:3]}"
                )
        if first.shape != shape:
            raise MismatchError(f"{key!r} has the shape {shape} here, but {first.shape} {where}")
        if first.dtype != dtype and not (dtype.is_floating_point and first.dtype.is_floating_point):
            raise MismatchError(
                f"{key!r} has the dtype {dtype} here, but {first.dtype} {where}; only floating "
                "dtypes are converted"
            )

    def _add(
        self,
        tensors: Tensors,
        index: int,
        spans: layout.Spans,
        entries: list[manifest.Entry],
        shards: Sequence[Published],
    ) -> None:
        covered, gpu = 0, tensors.gpu_of(index)
        for number, (entry, shard) in enumerate(zip(entries, shards, strict=True)):
            if entry.spans is None:
                continue
            for box in layout.intersect(spans, entry.spans):
                source = Source(number, entry.part, gpu if entry.part and shard.has_ipc else None)
                if source not in self._sources:
                    self._sources[source] = len(self._ranges)
                    self._ranges.append(C.ByteRanges())
                start, shape = (
                    manifest.start_of(entry, shard.manifest_size),
                    layout.shape_of(entry.spans),
                )
                stored = Stored(self._sources[source], start, entry.dtype, shape)
                self.copies.add(tensors, index, stored, box)
                there = layout.footprint(box.stored, box.size, shape, entry.dtype.itemsize)
                self._ranges[stored.part].add(start + there.offset, there.run, there.axes)
                covered += math.prod(box.size)
        if covered != tensors.values[index].numel():
            raise MismatchError(
                f"the shards of {tensors.keys[index]!r} in version {self._version} do not add up "
                "to the whole tensor"
            )
