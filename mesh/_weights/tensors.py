"""A state dict as a list of local tensors, and the copies between it and a version's memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import torch

from mesh import _gpu
from mesh._native import C
from mesh._runtime import c10d
from mesh._weights import layout
from mesh._weights.layout import Grid, Sharding, Spans

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Plan = TypeVar("Plan")

_PLAIN_TYPES = {torch.Tensor, torch.nn.Parameter}
# A reader may pull a model layer by layer, so many small plans are kept, or a few large ones.
_MOST_PLANS, _MOST_PLANNED_KEYS = 512, 100_000
_MOST_COPY_THREADS = 8


def find_dtensors(state: Mapping[str, Any]) -> dict[int, DTensor]:
    """The key is the place in the state."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"'state' must be a dict of tensors, such as model.state_dict(), not "
            f"{type(state).__name__}"
        )
    if set(map(type, state.values())) <= _PLAIN_TYPES:
        return {}
    from torch.distributed.tensor import DTensor  # This import is slow.

    return {i: value for i, value in enumerate(state.values()) if isinstance(value, DTensor)}


class Tensors:
    """A state's local tensors, checked and pinned for the length of a call."""

    def __init__(self, state: Mapping[str, Any], *, is_output: bool) -> None:
        dtensors = find_dtensors(state)
        self.keys, self.values = list(state), list(state.values())
        self.shardings: dict[int, Sharding] = {}
        if dtensors:
            self._unpack(dtensors)
        self.native = C.TensorList(self.values, self.keys, is_output)
        # Two states with the same signature can use the same plan.
        self.signature = (self.keys, self.native.signature, self.shardings)

    @torch.no_grad()
    def _unpack(self, dtensors: dict[int, DTensor]) -> None:
        grids: dict[int, Grid] = {}
        for index, value in dtensors.items():
            if (grid := grids.get(id(value.device_mesh))) is None:
                ranks, own = value.device_mesh.mesh, value.device_mesh.get_coordinate()
                coordinate = None if own is None else tuple(own)
                grid = Grid(tuple(ranks.shape), tuple(ranks.flatten().tolist()), coordinate)
                grids[id(value.device_mesh)] = grid
            self.shardings[index] = Sharding(grid, value.placements, tuple(value.shape))
            self.values[index] = c10d.await_functional(value.to_local())

    def describe(self, index: int) -> tuple[tuple[int, ...], Spans | None]:
        """The whole tensor's shape, and this rank's part of it."""
        key, shape = self.keys[index], tuple(self.values[index].shape)
        if not isinstance(key, str):
            raise TypeError(f"the keys of 'state' must be strings, but one is {key!r}")
        if (sharding := self.shardings.get(index)) is None:
            return shape, layout.whole(shape)
        spans = sharding.spans(key)
        if spans is None or (0 in shape and 0 in layout.shape_of(spans)):
            return sharding.shape, None
        if layout.shape_of(spans) != shape:
            raise ValueError(
                f"{key!r} has a local tensor of the shape {shape}, but {sharding.describe()} gives "
                f"this rank {layout.shape_of(spans)} of {sharding.shape}"
            )
        return sharding.shape, spans

    def gpu_of(self, index: int) -> int | None:
        device = self.values[index].device
        return device.index if _gpu.is_gpu(device) else None


class PlanCache(Generic[Plan]):
    """Comparing a signature takes less time than hashing it, so this is a list."""

    def __init__(self) -> None:
        self._entries: list[tuple[object, int, Plan]] = []

    def get(self, tensors: Tensors, terms: object, make: Callable[[], Plan]) -> Plan:
        """`terms` is what else the plan depends on."""
        signature = (tensors.signature, terms)
        for known, _, plan in self._entries:
            if known == signature:
                return plan
        plan, kept = make(), self._entries[: _MOST_PLANS - 1]
        while sum(keys for _, keys, _ in kept) > _MOST_PLANNED_KEYS:
            kept.pop()
        self._entries = [(signature, len(tensors.keys), plan), *kept]
        return plan


class _TorchStep(NamedTuple):
    tensor: int
    slices: tuple[slice, ...] | None  # This is None for the whole tensor.
    part: int
    dtype: torch.dtype
    view: tuple[tuple[int, ...], tuple[int, ...], int]  # These are the arguments of as_strided.


class Stored(NamedTuple):
    """A contiguous tensor in a version's memory."""

    part: int
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class Copies:
    """mesh copies what is contiguous on both sides, all at once. torch copies the rest."""

    def __init__(self) -> None:
        self.gpus: set[int] = set()
        self._contiguous: list[tuple[int, int, int, int, int]] = []
        self._native: C.CopyPlan | None = None
        self._by_torch: list[_TorchStep] = []

    def add(self, tensors: Tensors, index: int, stored: Stored, box: layout.Box) -> None:
        value, itemsize = tensors.values[index], stored.dtype.itemsize
        there = layout.footprint(box.stored, box.size, stored.shape, itemsize)
        here = layout.footprint(box.wanted, box.size, value.shape, itemsize)
        offset = stored.offset + there.offset
        is_plain = tensors.native.is_contiguous_on_host(index) and value.dtype == stored.dtype
        if is_plain and not here.axes and not there.axes:
            self._contiguous.append((index, here.offset, stored.part, offset, here.run))
            return
        if (gpu := tensors.gpu_of(index)) is not None:
            self.gpus.add(gpu)
        slices = tuple(slice(at, at + n) for at, n in zip(box.wanted, box.size, strict=True))
        view = (box.size, layout.strides_of(stored.shape), offset // itemsize)
        is_whole = box.size == value.shape
        self._by_torch.append(
            _TorchStep(index, None if is_whole else slices, stored.part, stored.dtype, view)
        )

    def run(
        self, tensors: Tensors, parts: Sequence[C.Extent | torch.Tensor], *, into_tensors: bool
    ) -> None:
        """Returns when the copies have ended, also on GPUs. A part on a GPU is a tensor."""
        if self._native is None:
            self._native = C.CopyPlan(self._contiguous)
        extents = [part if isinstance(part, C.Extent) else None for part in parts]
        threads = max(2, min(torch.get_num_threads(), _MOST_COPY_THREADS))
        self._native.run(tensors.native, extents, into_tensors, threads)
        if self._by_torch:
            try:
                self._run_by_torch(tensors.values, parts, into_tensors)
            finally:
                for gpu in self.gpus:
                    C.synchronize_current_stream(gpu)

    @torch.inference_mode()
    def _run_by_torch(
        self,
        values: list[torch.Tensor],
        parts: Sequence[C.Extent | torch.Tensor],
        into_tensors: bool,
    ) -> None:
        typed: dict[tuple[int, torch.dtype], torch.Tensor] = {}
        for index, slices, part, dtype, view in self._by_torch:
            if (flat := typed.get((part, dtype))) is None:
                memory = parts[part]
                memory = memory.as_tensor() if isinstance(memory, C.Extent) else memory
                flat = typed[part, dtype] = memory.view(dtype)
            own = values[index] if slices is None else values[index][slices]
            if into_tensors:
                own.copy_(flat.as_strided(*view))
            else:
                flat.as_strided(*view).copy_(own)
