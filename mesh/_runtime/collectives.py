"""Collectives on tensors. They come straight from the extension, without a Python frame."""

from __future__ import annotations

import torch
import torch.distributed as dist

from mesh._native import C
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
