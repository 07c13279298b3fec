"""What a model consists of, and where two ranks' models differ."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from mesh._train.subclasses import plain_tensors, shard_of

_IGNORE_LIST = "_ddp_params_and_buffers_to_ignore"
_SHARD_HINT = (
    ". Pass as 'group' the ranks that hold the same shards, such as mesh['dp'].get_group()"
)


@dataclass(frozen=True)
class Entry:
    """A parameter or buffer, as ranks compare it."""

    kind: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    shard: tuple[int, ...] = ()
    persistent: bool = field(default=True, compare=False)
    dim_order: tuple[int, ...] = field(default=(), compare=False)
    is_new: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        whole = f"the {self.kind} '{self.name}' of shape {list(self.shape)} and {self.dtype}"
        return f"shard {list(self.shard)} of {whole}" if self.shard else whole


class Contents(NamedTuple):
    parameters: list[torch.Tensor]  # A tied one may come several times.
    buffers: list[torch.Tensor]
    ignored: list[torch.Tensor]  # What is marked for DDP to ignore, and so in neither of those.


class Inventory:
    """Only weak references: hooks lead here, and Python's collector cannot see through them."""

    def __init__(self, model: nn.Module) -> None:
        self._modules: list[tuple[str, weakref.ref[nn.Module]]] = [("", weakref.ref(model))]
        # A tensor stays ignored when pruning or a wrapper gives it another name.
        self._ignored: weakref.WeakValueDictionary[int, torch.Tensor] = (
            weakref.WeakValueDictionary()
        )

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """If the user has dropped a container and kept its parts, those stay in sync."""
        seen: set[nn.Module] = set()
        for prefix, reference in self._modules:
            if (module := reference()) is not None:
                yield from module.named_modules(seen, prefix)
                if not prefix:
                    return

    def remember_modules(self) -> None:
        self._modules = [(name, weakref.ref(module)) for name, module in self.modules()]

    def contents(self, skipped_buffers: set[str]) -> Contents:
        """This runs at every step."""
        parameters: list[Any] = []
        buffers: dict[int, torch.Tensor] = {}
        for prefix, module in self.modules():
            parameters += module._parameters.values()
            for name, buffer in module._buffers.items():
                if (
                    buffer is not None
                    and buffer.layout == torch.strided
                    and _join(prefix, name) not in skipped_buffers
                ):
                    buffers[id(buffer)] = buffer
            if _IGNORE_LIST in module.__dict__:
                self._ignored.update((id(tensor), tensor) for tensor in _marked_in(module))
        ignored = dict(self._ignored) if self._ignored else {}
        return Contents(
            [p for p in parameters if p is not None and id(p) not in ignored],
            [
                without_repeats(plain)
                for key, buffer in buffers.items()
                if key not in ignored
                for plain in ((buffer,) if type(buffer) is torch.Tensor else plain_tensors(buffer))
            ],
            list(ignored.values()),
        )

    def parameter_named(self, name: str) -> torch.Tensor | None:
        model = self._modules[0][1]()
        return None if model is None else _tensor_named(model, name)

    def entries(self, known: dict[int, Entry]) -> list[tuple[Entry, torch.Tensor]]:
        found: dict[int, tuple[Entry, torch.Tensor]] = {}
        ignored = set(map(id, self.contents(set()).ignored))
        for prefix, module in self.modules():
            for kind, members in (("parameter", module._parameters), ("buffer", module._buffers)):
                for name, tensor in members.items():
                    if tensor is None or id(tensor) in found or id(tensor) in ignored:
                        continue
                    _require_usable(kind, _join(prefix, name), tensor)
                    entry = Entry(
                        kind,
                        _join(prefix, name),
                        tuple(tensor.shape),
                        tensor.dtype,
                        shard_of(tensor),
                        persistent=name not in module._non_persistent_buffers_set,
                        dim_order=_dim_order(tensor),
                        is_new=not _is_as_before(tensor, known.get(id(tensor))),
                    )
                    found[id(tensor)] = entry, tensor
        return list(found.values())


def _marked_in(module: nn.Module) -> list[torch.Tensor]:
    # DDP puts a dot before the names of a model's own parameters, so some lists have one.
    found = (_tensor_named(module, name.lstrip(".")) for name in module.__dict__[_IGNORE_LIST])
    return [tensor for tensor in found if tensor is not None]


def _tensor_named(module: nn.Module, name: str) -> torch.Tensor | None:
    *path, last = name.split(".")
    for step in path:
        if (part := module._modules.get(step)) is None:
            return None
        module = part
    return module._parameters.get(last, module._buffers.get(last))


def first_difference(entries_by_rank: dict[int, list[Entry]]) -> str | None:
    (first_rank, first), *others = entries_by_rank.items()
    for index in range(max(map(len, entries_by_rank.values()))):
        for rank, entries in others:
            ours, theirs = (
                e[index] if index < len(e) else "nothing more" for e in (first, entries)
            )
            if ours != theirs:
                hint = (
                    _SHARD_HINT
                    if getattr(ours, "shard", ()) and getattr(theirs, "shard", ())
                    else ""
                )
                return f"rank {first_rank} has {ours}, where rank {rank} has {theirs}{hint}"
    return None


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor cannot be written to, but the elements that it repeats can."""
    if tensor.is_contiguous():
        return tensor
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]


def _is_as_before(tensor: torch.Tensor, entry: Entry | None) -> bool:
    """Assigning to .data, as in resizing an embedding, keeps the parameter's identity."""
    return entry is not None and (entry.shape, entry.dtype) == (tensor.shape, tensor.dtype)


def _dim_order(tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return ()
    return tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _require_usable(kind: str, name: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ValueError(
            f"the {kind} '{name}' has no shape yet; run the model once before distribute()"
        )
    if tensor.is_meta:
        raise ValueError(
            f"the {kind} '{name}' is on the meta device; give it memory before distribute()"
        )


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
