"""Looks inside tensors that only wrap others, such as DTensors."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch

from mesh._runtime import c10d


def is_wrapper(tensor: torch.Tensor) -> bool:
    return hasattr(type(tensor), "__tensor_flatten__")


def _inner_tensors(wrapper: Any) -> dict[str, Any]:
    return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}


def plain_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensors that have its memory."""
    tensor = c10d.await_functional(tensor) if is_wrapper(tensor) else tensor
    if not is_wrapper(tensor):
        yield tensor
        return
    for inner in _inner_tensors(tensor).values():
        if isinstance(inner, torch.Tensor):
            yield from plain_tensors(inner)


def is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import.
    return module is not None and isinstance(tensor, module.DTensor)


def shard_of(tensor: Any) -> tuple[int, ...]:
    """Which part of the whole this rank holds. Different parts must not be averaged."""
    if not is_dtensor(tensor):
        return ()
    places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
    return tuple(index for index, placement in places if not placement.is_replicate())
