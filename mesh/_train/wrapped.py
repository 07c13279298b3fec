"""Parameters that only wrap other tensors, such as the DTensors of tensor parallelism.

The reducer needs plain memory, so their gradients are averaged here, after backward. A DTensor's
gradient is averaged shard by shard, so the group's members must be those that hold the same shard.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from mesh._native import C
from mesh._runtime import collectives
from mesh._train.subclasses import is_dtensor, is_wrapper, plain_tensors

_NONE, _PLAIN, _WRAPPED = range(3)
_BUCKET_BYTES = 16 << 20


def average_gradients(
    parameters: list[torch.Tensor],
    members: C.Communicator,
    stepping: int,
    contributes: bool,
    to_all: bool = False,
) -> None:
    """The mean is over the `stepping` members that contribute. Only they get it, or `to_all`."""
    gradients = [p.grad if contributes else None for p in parameters]
    kinds = torch.tensor(
        [_NONE if g is None else _WRAPPED if is_wrapper(g) else _PLAIN for g in gradients],
        device="cpu",
    )
    collectives.all_reduce(kinds, "max", members)
    buckets: dict[object, list[torch.Tensor]] = {}
    with torch.no_grad():
        for parameter, gradient, kind in zip(parameters, gradients, kinds.tolist(), strict=True):
            if kind == _NONE:
                parameter.grad = None if to_all else parameter.grad
                continue
            own = _own_copy(parameter, gradient, kind)
            if contributes or to_all:
                parameter.grad = own
            for tensor in plain_tensors(own):
                buckets.setdefault((tensor.dtype, tensor.device), []).append(tensor)
        for tensors in buckets.values():
            for bucket in _divide(tensors):
                _average(bucket, members, stepping)


def _own_copy(parameter: Any, gradient: Any, kind: int) -> torch.Tensor:
    """Autograd may have left a gradient as a view of another, and with any placement."""
    if gradient is None and kind == _PLAIN:
        return torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
    if gradient is None:
        return torch.zeros_like(parameter)
    if is_dtensor(gradient) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    copy: torch.Tensor = gradient.clone()
    return copy


def _divide(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket, size = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        if (size := size + tensor.nbytes) >= _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


def _average(bucket: list[torch.Tensor], members: C.Communicator, stepping: int) -> None:
    flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
    collectives.all_reduce(flat, "avg" if stepping == members.size else "sum", members)
    if stepping != members.size:
        flat /= stepping
    for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
        tensor.copy_(part.view(tensor.shape))
