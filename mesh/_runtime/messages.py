"""Messages of tensors. The calls come straight from the extension, without a Python frame."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from mesh._native import C

Group = dist.ProcessGroup | None

Work = C.Work
send = C.send
recv = C.recv
isend = C.isend
irecv = C.irecv
sendrecv = C.sendrecv
probe = C.probe


class P2POp:
    """One isend or irecv of a batch."""

    def __init__(
        self,
        op: Callable[..., Any],
        tensor: Any,
        peer: int | None = None,
        group: Group = None,
        tag: int = 0,
        group_peer: int | None = None,
    ) -> None:
        if op not in (isend, irecv, dist.isend, dist.irecv):
            raise ValueError(f"'op' must be mesh.isend or mesh.irecv, not {op!r}")
        if group_peer is not None:
            if peer is not None:
                raise ValueError("give 'peer' or 'group_peer', not both")
            peer = group_peer if group is None else dist.get_global_rank(group, group_peer)
        self.op = op
        self.tensor = tensor
        self.peer = peer
        self.group = group
        self.tag = tag

    @property
    def group_peer(self) -> int | None:
        """The peer's rank within the group."""
        if self.group is None or self.peer is None:
            return self.peer
        return dist.get_group_rank(self.group, self.peer)


def batch_isend_irecv(p2p_op_list: Sequence[P2POp | dist.P2POp]) -> list[C.Work]:
    """Check all the operations, start them in order, and return a Work for each."""
    if not isinstance(p2p_op_list, Sequence) or not all(
        isinstance(op, (P2POp, dist.P2POp)) for op in p2p_op_list
    ):
        raise TypeError("'p2p_op_list' must be a list of P2POp")
    return C.batch_isend_irecv(
        [(op.op in (isend, dist.isend), op.tensor, op.peer, op.group, op.tag) for op in p2p_op_list]
    )
