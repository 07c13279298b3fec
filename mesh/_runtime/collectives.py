"""Collectives. Those on tensors come straight from the extension, without a Python frame."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from mesh import _gpu
from mesh._errors import MismatchError
from mesh._native import C
from mesh._runtime import pickling
from mesh._runtime.devices import own_gpu
from mesh._runtime.pickling import Packed, make_gpu_buffer
from mesh._runtime.world import current_session
from mesh._settings import Timeout

Group = dist.ProcessGroup | C.Communicator | None

_NOTHING = Packed(b"")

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


def monitored_barrier(
    group: Group = None, timeout: Timeout = None, wait_all_ranks: bool = False
) -> None:
    """As barrier(), whose timeout always names all the ranks that are missing."""
    barrier(group, timeout=timeout)


def gather_single(
    tensor: torch.Tensor,
    gather_tensor: torch.Tensor | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
    *,
    timeout: Timeout = None,
) -> C.Work | None:
    """Fill gather_tensor on the global rank dst with every member's tensor, one after another."""
    parts = None
    members = C.communicator(group, "gather_single")
    if members is None:
        return None
    if members.me == members.root(dst, group_dst, "dst"):
        needed = members.size * tensor.numel()
        if (
            gather_tensor is None
            or not gather_tensor.is_contiguous()
            or gather_tensor.numel() != needed
        ):
            raise ValueError(
                f"on the root, 'gather_tensor' must be contiguous with {needed} elements"
            )
        parts = list(gather_tensor.detach().view(members.size, *tensor.shape))
    return gather(tensor, parts, dst, members, async_op, group_dst, timeout=timeout)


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
        sizes, device = _agree(
            "broadcast_object_list",
            weights_only,
            members,
            root,
            [packed],
            timeout,
            len(object_list),
        )
        host = packed.host if members.me == root else _blank(sizes[root])
        broadcast(host, group=members, group_src=root, timeout=timeout)
        gpu = packed.gpu
        if device:
            gpu = gpu if members.me == root else make_gpu_buffer(host, device)
            broadcast(_or_empty(gpu, device), group=members, group_src=root, timeout=timeout)
        if members.me != root:
            object_list[:] = unpack(host, gpu)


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
        pack, unpack = _codec(weights_only)
        _require_list(object_list, "object_list", members.size)
        packed = pack(obj)
        sizes, device = _agree("all_gather_object", weights_only, members, None, [packed], timeout)
        hosts = list(map(_blank, sizes))
        all_gather(hosts, packed.host, members, timeout=timeout)
        gpus = _exchange_on_gpu(members, hosts, [packed] * members.size, device, timeout)
        object_list[:] = map(unpack, hosts, gpus)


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
        sizes, device = _agree("gather_object", weights_only, members, root, [packed], timeout)
        hosts = [_blank(size if members.me == root else 0) for size in sizes]
        outgoing = [packed if member == root else _NOTHING for member in range(members.size)]
        all_to_all(hosts, [item.host for item in outgoing], members, timeout=timeout)
        gpus = _exchange_on_gpu(members, hosts, outgoing, device, timeout)
        if object_gather_list:
            object_gather_list[:] = map(unpack, hosts, gpus)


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
        _, device = _agree("scatter_object_list", weights_only, members, root, outgoing, timeout)
        size = np.array(0)
        scatter(size, sizes, group=members, group_src=root, timeout=timeout)
        hosts = [_blank(int(size) if member == root else 0) for member in range(members.size)]
        all_to_all(hosts, [item.host for item in outgoing], members, timeout=timeout)
        gpus = _exchange_on_gpu(members, hosts, outgoing, device, timeout)
        scatter_object_output_list[0] = unpack(hosts[root], gpus[root])


def _codec(weights_only: bool) -> tuple[Callable[[Any], Packed], Callable[[Any, Any], Any]]:
    if weights_only:
        return pickling.pack_weights, pickling.unpack_weights
    return pickling.pack, pickling.unpack


def _agree(
    call: str,
    weights_only: bool,
    members: C.Communicator,
    root: int | None,
    own: list[Packed],
    timeout: Timeout,
    objects: int = 1,
) -> tuple[list[int], torch.device | None]:
    """Each member's first size, once all are known to be in this same call.

    If any has GPU tensors, also where those travel: on the CPU, if the group has no GPU route.
    """
    has_tensors = any(packed.gpu is not None for packed in own)
    word = 2 * len(own[0].host) + has_tensors
    word = 2 * word + bool(weights_only)
    words = C.gather_sizes(members, call, -1 if root is None else root, objects, word, timeout)
    if len({word % 2 for word in words}) > 1:
        raise MismatchError(f"only some of the ranks have called {call} with weights_only=True")
    words = [word // 2 for word in words]
    sizes = [word // 2 for word in words]
    if not any(word % 2 for word in words):
        return sizes, None
    session = current_session(call)
    neighbours = session.hosts.count(session.hosts[session.placement.rank])
    needs_own_gpu = members.spans_hosts or not session.settings.cuda_ipc
    able = _gpu.count() >= (neighbours if needs_own_gpu else 1)
    all_able = all(C.gather_sizes(members, call, -1, 0, able, timeout))
    return sizes, own_gpu() if all_able else torch.device("cpu")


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
