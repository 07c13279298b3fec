"""The libraries that are compared. Each gives an operation as a function and its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import mesh

Call = tuple[Callable[..., Any], tuple[Any, ...]]


class Contender:
    """mesh's and torch's calls have the same names and arguments."""

    def __init__(
        self, library: Any, group: Any = None, empty: Callable[[int], torch.Tensor] = torch.empty
    ) -> None:
        self._library = library
        self._group = () if group is None else (group,)
        self.empty = empty

    def send(self, tensor: torch.Tensor, dst: int) -> Call:
        return self._library.send, (tensor, dst, *self._group)

    def recv(self, tensor: torch.Tensor, src: int) -> Call:
        return self._library.recv, (tensor, src, *self._group)

    def collective(self, operation: str, source: torch.Tensor, target: torch.Tensor) -> Call:
        summed = (dist.ReduceOp.SUM, *self._group) if self._group else ()
        name, arguments = {
            "barrier": ("barrier", self._group),
            "broadcast": ("broadcast", (target, 0, *self._group)),
            "all_reduce": ("all_reduce", (target, *summed)),
            "all_gather": ("all_gather_single", (target, source, *self._group)),
            "reduce_scatter": ("reduce_scatter_single", (target, source, *summed)),
            "all_to_all": ("all_to_all_single", (target, source, None, None, *self._group)),
        }[operation]
        if not hasattr(self._library, name):  # Before torch 2.13.
            name = {"all_gather": "all_gather_into_tensor"}.get(operation, "reduce_scatter_tensor")
        return getattr(self._library, name), arguments


class OpenMpi(Contender):
    """Through mpi4py, given NumPy views made in advance: its best case."""

    def __init__(self) -> None:
        from mpi4py import MPI

        super().__init__(MPI.COMM_WORLD)
        self._in_place = MPI.IN_PLACE

    def send(self, tensor: torch.Tensor, dst: int) -> Call:
        return self._library.Send, (tensor.numpy(), dst)

    def recv(self, tensor: torch.Tensor, src: int) -> Call:
        return self._library.Recv, (tensor.numpy(), src)

    def collective(self, operation: str, source: torch.Tensor, target: torch.Tensor) -> Call:
        world, pair = self._library, (source.numpy(), target.numpy())
        return {
            "barrier": (world.Barrier, ()),
            "broadcast": (world.Bcast, (pair[1], 0)),
            "all_reduce": (world.Allreduce, (self._in_place, pair[1])),
            "all_gather": (world.Allgather, pair),
            "reduce_scatter": (world.Reduce_scatter_block, pair),
            "all_to_all": (world.Alltoall, pair),
        }[operation]


CONTENDERS: dict[str, Callable[[], Contender]] = {
    "mesh": lambda: Contender(mesh),
    "mesh-empty": lambda: Contender(mesh, empty=mesh.empty),
    "dist-mesh": lambda: Contender(dist, dist.new_group(backend="mesh")),
    "openmpi": OpenMpi,
    "gloo": lambda: Contender(dist, dist.new_group(backend="gloo")),
}
