"""Writes this process's part of a version."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from mesh._errors import MeshError
from mesh._native import C
from mesh._rdma.service import new_id, services
from mesh._weights import capacity, layout, manifest, turns
from mesh._weights.directory import Allocation, Contents, Directory, Extent, GpuPart, Server, Turn
from mesh._weights.member import Member
from mesh._weights.tensors import Copies, PlanCache, Stored, Tensors
from mesh._weights.waiting import Wait
from mesh.actor._state import state as actor_state

_PAGE = 4096


class _Plan:
    """Where each tensor goes. It depends only on the state's signature."""

    def __init__(self, tensors: Tensors, ranks: tuple[int, ...], position: int) -> None:
        self.gpus: list[int] = []  # Each has a part, after the host's.
        sizes = [0]
        entries: dict[str, manifest.Entry] = {}
        places: dict[int, tuple[int, int]] = {}  # Tied tensors find their first one's here.
        copied: list[tuple[int, manifest.Entry]] = []
        for index, (key, value) in enumerate(zip(tensors.keys, tensors.values, strict=True)):
            shape, spans = tensors.describe(index)
            sharding = tensors.shardings.get(index)
            if sharding is None:
                is_mine = position == 0
            else:  # Of a mesh that is narrower than the group, there is one for each replica.
                is_mine = sharding.is_first_replica() and ranks[0] in sharding.grid.ranks
            text = "" if sharding is None else sharding.describe()
            if not is_mine or spans is None or value.numel() == 0:
                entries[key] = manifest.Entry(value.dtype, shape, text, None, 0, 0)
                continue
            is_new = (first := tensors.native.first_alias(index)) not in places
            if is_new:
                part = self._part_for(tensors.gpu_of(index), sizes)
                places[first] = part, sizes[part]
                sizes[part] += manifest.align(value.numel() * value.element_size())
            entries[key] = manifest.Entry(value.dtype, shape, text, spans, *places[first])
            if is_new:
                copied.append((index, entries[key]))

        self.bytes = sum(sizes)
        self.manifest = manifest.encode(entries)
        self.digest = manifest.digest(self.manifest)
        sizes[0] += manifest.align(len(self.manifest))
        self.sizes = [manifest.align(size, _PAGE) for size in sizes]
        self.copies = Copies()
        for index, entry in copied:
            size = tuple(tensors.values[index].shape)
            start, origin = manifest.start_of(entry, len(self.manifest)), (0,) * len(size)
            stored = Stored(entry.part, start, entry.dtype, size)
            self.copies.add(tensors, index, stored, layout.Box(size, origin, origin))

    def _part_for(self, gpu: int | None, sizes: list[int]) -> int:
        if gpu is None or not actor_state.settings.cuda_ipc:
            return 0
        if gpu not in self.gpus:
            self.gpus.append(gpu)
            sizes.append(0)
        return 1 + self.gpus.index(gpu)


class GpuMemory(NamedTuple):
    """An extent that lies on a GPU of this process."""

    tensor: torch.Tensor
    ticket: bytes
    window: int
    exposure: C.Exposure


class Publisher:
    def __init__(self, member: Member) -> None:
        self.on_gpus: dict[Extent, GpuMemory] = {}
        self._member = member
        self._lock = threading.RLock()
        self._is_publishing = False
        self._own_world = ""
        self._plans: PlanCache[_Plan] = PlanCache()
        self._own_turns = itertools.count(1)

    def publish(self, state: Mapping[str, Any], call: turns.Call) -> int:
        with self._lock:
            if self._is_publishing:
                raise MeshError("publish() cannot be called from a handler that interrupts another")
            try:
                self._is_publishing = True
                return self._publish(state, call, Wait("publish()"))
            except BaseException:
                # The other ranks' version can never be whole now.
                with suppress(MeshError):
                    self._member.post("abandon", call.count_failure())
                raise
            finally:
                self._is_publishing = False

    def _publish(self, state: Mapping[str, Any], call: turns.Call, wait: Wait) -> int:
        member = self._member
        turn = call.take_turn() or Turn(str(member.token), 1, 0, next(self._own_turns))
        if turn.own_world not in ("", self._own_world):
            member.report_the_dead(wait)  # The directory tells a restart by them.
            self._own_world = turn.own_world
        tensors = Tensors(state, is_output=False)
        terms = call.ranks, turn.position
        plan = self._plans.get(tensors, terms, lambda: _Plan(tensors, *terms))
        contents = self._write(tensors, plan, self._allocate(plan, wait))
        return member.update(wait, self._own_version, "commit", turn, contents)

    def _own_version(self, directory: Directory) -> int:
        return directory.participants[self._member.token].last_version

    def _allocate(self, plan: _Plan, wait: Wait) -> Allocation:
        member = self._member
        if not member.is_home:
            member.serve_file()
        if sum(plan.sizes) >= 1 << 48:  # The offsets in the file must not overflow.
            raise MeshError(f"{_describe(plan)} does not fit into any host's memory")
        sizes = tuple((size, C.Extent.span(size)) for size in plan.sizes)
        return member.update(wait, self._own_allocation, "begin", sizes)

    def _own_allocation(self, directory: Directory) -> Allocation:
        return directory.writing[self._member.token]

    def _write(self, tensors: Tensors, plan: _Plan, allocation: Allocation) -> Contents:
        member, (on_host, *on_gpus) = self._member, allocation.extents
        try:
            memory = self._map(on_host)
            gpu_parts = list(map(self._on_gpu, on_gpus, plan.gpus))
        except MeshError as error:
            raise MeshError(f"{_describe(plan)} does not fit: {error}") from None
        memoryview(memory)[: len(plan.manifest)] = plan.manifest
        plan.copies.run(tensors, [memory, *(p.tensor for p in gpu_parts)], into_tensors=False)
        described: tuple[GpuPart, ...] = ()
        if gpu_parts:
            address = services.own().address(towards=member.home_ip)
            described = tuple(GpuPart(p.ticket, Server(address, p.window)) for p in gpu_parts)
        return Contents(member.name, member.host.name, len(plan.manifest), plan.digest, described)

    def _map(self, extent: Extent) -> C.Extent:
        host = self._member.host
        if not host.is_allocated(extent):
            capacity.allocate(host.file.fileno(), extent.offset, extent.size)
        mapped = host.map(extent)
        mapped.is_allocated = True
        return mapped.memory

    def _on_gpu(self, extent: Extent, gpu: int) -> GpuMemory:
        known = self.on_gpus.get(extent)
        if known is None or known.tensor.device.index != gpu:
            buffer, window = C.GpuSharedBuffer(gpu, extent.size), new_id()
            tensor = buffer.as_tensor()
            exposure = services.own().native.expose(window, tensor, False)
            known = self.on_gpus[extent] = GpuMemory(tensor, buffer.ticket, window, exposure)
        return known

    def free_all_but(self, live: list[Extent], end: int) -> None:
        for extent in set(self.on_gpus.copy()).difference(live):
            if extent.offset < end:
                self.on_gpus.pop(extent, None)


def _describe(plan: _Plan) -> str:
    return f"a version of {capacity.describe_size(plan.bytes)}"
