"""Collectives on Python objects.

The members first compare their calls and tell each other the sizes, and very small objects ride
along. Then come the pickles, each large part by itself, and last the GPU tensors.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mesh import _gpu
from mesh._errors import MismatchError
from mesh._native import C
from mesh._runtime import pickling
from mesh._runtime.collectives import Group, all_gather, all_to_all, broadcast, scatter
from mesh._runtime.devices import own_gpu
from mesh._runtime.pickling import Packed, make_gpu_buffer
from mesh._runtime.world import current_session
from mesh._settings import Timeout

_NOTHING = Packed(b"")
_NO_BYTES = bytearray()


class _Agreement(NamedTuple):
    sizes: list[int]  # Each member's first pickle has so many bytes.
    has_large_parts: bool
    device: torch.device | None  # Where GPU tensors travel, if any member has some.


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: object = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    timeout: Timeout = None,
) -> None:
    """Replace the items of every member's list by those of the global rank src, by default 0."""
    if members := C.communicator(group, "broadcast_object_list"):
        pack, unpack = _codec(weights_only)
        root = members.root(src, group_src, "src")
        _require_list(object_list, "object_list")
        packed = pack(list(object_list)) if members.me == root else _NOTHING
        call, word = "broadcast_object_list", _describe([packed], weights_only)
        small = None if weights_only else packed.host
        heard = C.gather_small(members, call, root, len(object_list), word, small, timeout)
        if type(heard[0]) is bytes:
            if members.me != root:
                object_list[:] = pickle.loads(heard[root])
            return
        sizes, has_large_parts, device = _interpret(call, members, heard, timeout)
        host = packed.host if members.me == root else _blank(sizes[root])
        broadcast(host, group=members, group_src=root, timeout=timeout)
        large, rooms = packed.large, packed.large
        if has_large_parts and members.me != root:
            large, rooms = _make_room(host)
        for room in rooms:
            broadcast(room, group=members, group_src=root, timeout=timeout)
        gpu = packed.gpu
        if device:
            gpu = gpu if members.me == root else make_gpu_buffer(host, device)
            broadcast(_or_empty(gpu, device), group=members, group_src=root, timeout=timeout)
        if members.me != root:
            object_list[:] = unpack(host, gpu, large)


def all_gather_object(
    object_list: list[Any],
    obj: object,
    group: Group = None,
    weights_only: bool = False,
    *,
    timeout: Timeout = None,
) -> None:
    """Fill object_list with every member's object."""
    if members := C.communicator(group, "all_gather_object"):
        _require_list(object_list, "object_list", members.size)
        call = "all_gather_object"
        if not weights_only and C.is_plain(obj):
            # This is pack() and _describe(), whose calls would cost as much as the collective.
            small = pickle.dumps(obj, 5)
            heard = C.gather_small(members, call, -1, 1, len(small) << 3, small, timeout)
            if type(heard[0]) is bytes:
                object_list[:] = map(pickle.loads, heard)
                return
            packed = Packed(small)
        else:
            packed = _codec(weights_only)[0](obj)
            heard = C.gather_sizes(members, call, -1, 1, _describe([packed], weights_only), timeout)
        sizes, _, device = _interpret(call, members, heard, timeout)
        hosts = list(map(_blank, sizes))
        all_gather(hosts, packed.host, members, timeout=timeout)
        large, rooms = zip(*map(_make_room, hosts), strict=True)
        for index in range(max(map(len, rooms))):
            outputs = [_part_at(parts, index) for parts in rooms]
            all_gather(outputs, _part_at(packed.large, index), members, timeout=timeout)
        gpus = _exchange_on_gpu(members, hosts, [packed] * members.size, device, timeout)
        object_list[:] = map(_codec(weights_only)[1], hosts, gpus, large)


def gather_object(
    obj: object,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
    weights_only: bool = False,
    *,
    timeout: Timeout = None,
) -> None:
    """Fill object_gather_list on the global rank dst, by default 0, with every member's object."""
    if members := C.communicator(group, "gather_object"):
        pack, unpack = _codec(weights_only)
        root = members.root(dst, group_dst, "dst")
        if members.me == root:
            _require_list(object_gather_list, "object_gather_list", members.size)
        elif object_gather_list:
            raise ValueError("'object_gather_list' must be given only on the root rank")
        packed = pack(obj)
        agreed = _agree("gather_object", weights_only, members, root, [packed], timeout)
        hosts = [_blank(size if members.me == root else 0) for size in agreed.sizes]
        outgoing = [packed if member == root else _NOTHING for member in range(members.size)]
        gpus, large = _exchange("gather_object", members, hosts, outgoing, agreed, timeout)
        if object_gather_list:
            object_gather_list[:] = map(unpack, hosts, gpus, large)


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
    weights_only: bool = False,
    *,
    timeout: Timeout = None,
) -> None:
    """Put each member's item of the input list of the global rank src first in its output list."""
    if members := C.communicator(group, "scatter_object_list"):
        pack, unpack = _codec(weights_only)
        root = members.root(src, group_src, "src")
        _require_list(scatter_object_output_list, "scatter_object_output_list")
        if not scatter_object_output_list:
            raise ValueError("'scatter_object_output_list' must have room for one object")
        outgoing, sizes = [_NOTHING] * members.size, []
        if members.me == root:
            _require_list(scatter_object_input_list, "scatter_object_input_list", members.size)
            outgoing = list(map(pack, scatter_object_input_list or []))
            sizes = [np.array(len(packed.host)) for packed in outgoing]
        agreed = _agree("scatter_object_list", weights_only, members, root, outgoing, timeout)
        size = np.array(0)
        scatter(size, sizes, group=members, group_src=root, timeout=timeout)
        hosts = [_blank(int(size) if member == root else 0) for member in range(members.size)]
        gpus, large = _exchange("scatter_object_list", members, hosts, outgoing, agreed, timeout)
        scatter_object_output_list[0] = unpack(hosts[root], gpus[root], large[root])


def _codec(weights_only: bool) -> tuple[Callable[[Any], Packed], Callable[..., Any]]:
    if weights_only:
        return pickling.pack_weights, pickling.unpack_weights
    return pickling.pack, pickling.unpack


def _describe(own: list[Packed], weights_only: bool) -> int:
    """One word, with the size of the first pickle and three flags."""
    has_large_parts = any(packed.large for packed in own)
    has_gpu_tensors = any(packed.gpu is not None for packed in own)
    return len(own[0].host) << 3 | has_large_parts << 2 | has_gpu_tensors << 1 | bool(weights_only)


def _agree(
    call: str,
    weights_only: bool,
    members: C.Communicator,
    root: int,
    own: list[Packed],
    timeout: Timeout,
) -> _Agreement:
    words = C.gather_sizes(members, call, root, 1, _describe(own, weights_only), timeout)
    return _interpret(call, members, words, timeout)


def _interpret(
    call: str, members: C.Communicator, words: list[int], timeout: Timeout
) -> _Agreement:
    """GPU tensors travel on the CPU if the group has no GPU route."""
    if len({word & 1 for word in words}) > 1:
        raise MismatchError(f"only some of the ranks have called {call} with weights_only=True")
    sizes, has_large_parts = [word >> 3 for word in words], any(word & 4 for word in words)
    if not any(word & 2 for word in words):
        return _Agreement(sizes, has_large_parts, None)
    session = current_session(call)
    neighbours = session.hosts.count(session.hosts[session.placement.rank])
    needs_own_gpu = members.spans_hosts or not session.settings.cuda_ipc
    able = _gpu.count() >= (neighbours if needs_own_gpu else 1)
    all_able = all(C.gather_sizes(members, call, -1, 0, able, timeout))
    return _Agreement(sizes, has_large_parts, own_gpu() if all_able else torch.device("cpu"))


def _make_room(host: Any) -> tuple[list[Any], list[torch.Tensor]]:
    """The large parts that belong to this pickle, still blank, and the tensors to fill them by."""
    blanks = [pickling.make_blank(kind, size) for kind, _, size in pickling.list_large_parts(host)]
    return [part for part, _ in blanks], [room for _, room in blanks]


def _part_at(parts: Sequence[Any], index: int) -> Any:
    return parts[index] if index < len(parts) else _NO_BYTES


def _exchange(
    call: str,
    members: C.Communicator,
    hosts: list[Any],
    outgoing: list[Packed],
    agreed: _Agreement,
    timeout: Timeout,
) -> tuple[list[torch.Tensor | None], Sequence[list[Any]]]:
    """Fills `hosts`, and returns the GPU buffer and the large parts that belong to each."""
    all_to_all(hosts, [item.host for item in outgoing], members, timeout=timeout)
    large, rooms = zip(*map(_make_room, hosts), strict=True)
    if agreed.has_large_parts:
        most = max(len(item.large) for item in outgoing)
        for index in range(max(C.gather_sizes(members, call, -1, 0, most, timeout))):
            inputs = [_part_at(item.large, index) for item in outgoing]
            all_to_all(
                [_part_at(parts, index) for parts in rooms], inputs, members, timeout=timeout
            )
    return _exchange_on_gpu(members, hosts, outgoing, agreed.device, timeout), large


def _exchange_on_gpu(
    members: C.Communicator,
    hosts: list[Any],
    outgoing: list[Packed],
    device: torch.device | None,
    timeout: Timeout,
) -> list[torch.Tensor | None]:
    """The GPU buffers that belong to `hosts`."""
    gpus = [make_gpu_buffer(host, device) if device and len(host) else None for host in hosts]
    if device:
        inputs = [_or_empty(packed.gpu, device) for packed in outgoing]
        all_to_all([_or_empty(gpu, device) for gpu in gpus], inputs, members, timeout=timeout)
    return gpus


def _or_empty(gpu: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=device) if gpu is None else gpu.to(device)


def _blank(size: int) -> Any:
    return np.empty(size, np.uint8)


def _require_list(value: object, name: str, length: int | None = None) -> None:
    if not isinstance(value, list):
        raise TypeError(f"'{name}' must be a list, not {type(value).__name__}")
    if length is not None and len(value) != length:
        raise ValueError(
            f"'{name}' must have an item for each of the {length} rank(s), but has {len(value)}"
        )
