"""Collectives. Those on tensors come straight from the extension, without a Python frame."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch.distributed as dist

from mesh._native import C
from mesh._pickling import pack, unpack
from mesh._settings import Timeout

Group = dist.ProcessGroup | C.Communicator | None

barrier = C.barrier
broadcast = C.broadcast
all_reduce = C.all_reduce
reduce = C.reduce
all_gather = C.all_gather
all_gather_single = C.all_gather_single
all_gather_into_tensor = C.all_gather_into_tensor
gather = C.gather
scatter = C.scatter
reduce_scatter = C.reduce_scatter
reduce_scatter_single = C.reduce_scatter_single
reduce_scatter_tensor = C.reduce_scatter_tensor
all_to_all = C.all_to_all
all_to_all_single = C.all_to_all_single


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: object = None,
    group_src: int | None = None,
    *,
    timeout: Timeout = None,
) -> None:
    """Replace the items of every member's list by those of the global rank src, by default 0."""
    if members := C.communicator(group, "broadcast_object_list"):
        root = members.root(src, group_src, "src")
        _require_list(object_list, "object_list")
        packed = pack(list(object_list)) if members.me == root else b""
        sizes = _agree(
            "broadcast_object_list", members, root, len(packed), timeout, len(object_list)
        )
        buffer = packed if members.me == root else _blank(sizes[root])
        broadcast(buffer, group=members, group_src=root, timeout=timeout)
        if members.me != root:
            object_list[:] = unpack(buffer)


def all_gather_object(
    object_list: list[Any], obj: object, group: Group = None, *, timeout: Timeout = None
) -> None:
    """Fill object_list with every member's object."""
    if members := C.communicator(group, "all_gather_object"):
        _require_list(object_list, "object_list", members.size)
        packed = pack(obj)
        buffers = list(
            map(_blank, _agree("all_gather_object", members, None, len(packed), timeout))
        )
        all_gather(buffers, packed, members, timeout=timeout)
        object_list[:] = map(unpack, buffers)


def gather_object(
    obj: object,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
    *,
    timeout: Timeout = None,
) -> None:
    """Fill object_gather_list on the global rank dst, by default 0, with every member's object."""
    if members := C.communicator(group, "gather_object"):
        root = members.root(dst, group_dst, "dst")
        if members.me == root:
            _require_list(object_gather_list, "object_gather_list", members.size)
        elif object_gather_list:
            raise ValueError("'object_gather_list' must be given only on the root rank")
        packed = pack(obj)
        sizes = _agree("gather_object", members, root, len(packed), timeout)
        buffers = [_blank(size if members.me == root else 0) for size in sizes]
        outgoing = [packed if member == root else b"" for member in range(members.size)]
        all_to_all(buffers, outgoing, members, timeout=timeout)
        if object_gather_list:
            object_gather_list[:] = map(unpack, buffers)


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
    *,
    timeout: Timeout = None,
) -> None:
    """Put each member's item of the input list of the global rank src first in its output list."""
    if members := C.communicator(group, "scatter_object_list"):
        root = members.root(src, group_src, "src")
        _require_list(scatter_object_output_list, "scatter_object_output_list")
        if not scatter_object_output_list:
            raise ValueError("'scatter_object_output_list' must have room for one object")
        outgoing, sizes = [b""] * members.size, []
        if members.me == root:
            _require_list(scatter_object_input_list, "scatter_object_input_list", members.size)
            outgoing = list(map(pack, scatter_object_input_list or []))
            sizes = [np.array(len(packed)) for packed in outgoing]
        _agree("scatter_object_list", members, root, 0, timeout)
        size = np.array(0)
        scatter(size, sizes, group=members, group_src=root, timeout=timeout)
        buffers = [_blank(int(size) if member == root else 0) for member in range(members.size)]
        all_to_all(buffers, outgoing, members, timeout=timeout)
        scatter_object_output_list[0] = unpack(buffers[root])


def _agree(
    call: str,
    members: C.Communicator,
    root: int | None,
    size: int,
    timeout: Timeout,
    objects: int = 1,
) -> list[int]:
    """Every member's size, once all are known to be in this same call."""
    return C.gather_sizes(members, call, -1 if root is None else root, objects, size, timeout)


def _blank(size: int) -> Any:
    return np.empty(size, np.uint8)


def _require_list(value: object, name: str, length: int | None = None) -> None:
    if not isinstance(value, list):
        raise TypeError(f"'{name}' must be a list, not {type(value).__name__}")
    if length is not None and len(value) != length:
        raise ValueError(
            f"'{name}' must have an item for each of the {length} rank(s), but has {len(value)}"
        )
