"""The libraries that are compared. Each gives an operation as a function and its arguments."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import mesh
from mesh._bench.plan import MPIS
from mesh._native import C
from mesh._runtime.world import current_session

Call = tuple[Callable[..., Any], tuple[Any, ...]]


def message_partner() -> int:
    """The rank that exchanges messages with rank 0: one of another host, if there is any."""
    hosts = current_session("bench").hosts
    return next((rank for rank, host in enumerate(hosts) if host != hosts[0]), 1)


class Contender:
    """mesh's and torch's calls have the same names and arguments."""

    def __init__(
        self, library: Any, group: Any = None, empty: Callable[[int], torch.Tensor] = torch.empty
    ) -> None:
        self._library = library
        self._group = () if group is None else (group,)
        self.empty = empty
        self.barrier: Callable[[], Any] = mesh.barrier  # Timed calls start from this.

    def send(self, tensor: torch.Tensor, dst: int) -> Call:
        return self._library.send, (tensor, dst, *self._group)

    def recv(self, tensor: torch.Tensor, src: int) -> Call:
        return self._library.recv, (tensor, src, *self._group)

    def collective(self, operation: str, source: torch.Tensor, target: torch.Tensor) -> Call:
        summed = (dist.ReduceOp.SUM, *self._group) if self._group else ()
        whole = target if operation == "gather" else source
        parts = list(whole.tensor_split(mesh.get_world_size())) if mesh.get_rank() == 0 else None
        name, arguments = {
            "barrier": ("barrier", self._group),
            "broadcast": ("broadcast", (target, 0, *self._group)),
            "all_reduce": ("all_reduce", (target, *summed)),
            "all_gather": ("all_gather_single", (target, source, *self._group)),
            "reduce_scatter": ("reduce_scatter_single", (target, source, *summed)),
            "all_to_all": ("all_to_all_single", (target, source, None, None, *self._group)),
            "reduce": ("reduce", (target, 0, *summed)),
            "gather": ("gather", (source, parts, 0, *self._group)),
            "scatter": ("scatter", (target, parts, 0, *self._group)),
        }[operation]
        if not hasattr(self._library, name):  # Before torch 2.13.
            name = {"all_gather": "all_gather_into_tensor"}.get(operation, "reduce_scatter_tensor")
        return getattr(self._library, name), arguments


class Mpi(Contender):
    """Through mpi4py, given NumPy views made in advance: its best case."""

    def __init__(self) -> None:
        from mpi4py import MPI

        super().__init__(MPI.COMM_WORLD)
        self._in_place = MPI.IN_PLACE
        # Ranks leave a barrier over TCP microseconds apart, which must not be mesh's doing here.
        if len(set(current_session("bench").hosts)) > 1:
            self.barrier = MPI.COMM_WORLD.Barrier

    def send(self, tensor: torch.Tensor, dst: int) -> Call:
        return self._library.Send, (tensor.numpy(), dst)

    def recv(self, tensor: torch.Tensor, src: int) -> Call:
        return self._library.Recv, (tensor.numpy(), src)

    def collective(self, operation: str, source: torch.Tensor, target: torch.Tensor) -> Call:
        world, pair = self._library, (source.numpy(), target.numpy())
        reduced = (self._in_place, pair[1]) if world.rank == 0 else (pair[1], None)
        return {
            "barrier": (world.Barrier, ()),
            "broadcast": (world.Bcast, (pair[1], 0)),
            "all_reduce": (world.Allreduce, (self._in_place, pair[1])),
            "all_gather": (world.Allgather, pair),
            "reduce_scatter": (world.Reduce_scatter_block, pair),
            "all_to_all": (world.Alltoall, pair),
            "reduce": (world.Reduce, reduced),
            "gather": (world.Gather, pair),
            "scatter": (world.Scatter, pair),
        }[operation]


class BareSocket(Contender):
    """One TCP connection with no header and no matching, on which both ends spin."""

    def __init__(self) -> None:
        super().__init__(C)
        rank, partner = mesh.get_rank(), message_partner()
        address = current_session("bench").tcp_addresses[0][0] or "127.0.0.1"
        if rank == 0:
            self._socket = self._accept(address, partner)
        elif rank == partner:
            self._socket = socket.create_connection((address, mesh.recv_object(0)), timeout=60)
            mesh.send_object(self._socket.getsockname()[1], 0)
        else:
            return
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, tensor: torch.Tensor, dst: int) -> Call:
        return C.bare_send, (self._socket.fileno(), tensor.data_ptr(), tensor.nbytes)

    def recv(self, tensor: torch.Tensor, src: int) -> Call:
        return C.bare_recv, (self._socket.fileno(), tensor.data_ptr(), tensor.nbytes)

    @staticmethod
    def _accept(address: str, partner: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, 0), family=family) as listener:
            listener.settimeout(60)
            mesh.send_object(listener.getsockname()[1], partner)
            partner_port = mesh.recv_object(partner)
            while True:
                connection, caller = listener.accept()
                if caller[1] == partner_port:
                    return connection
                connection.close()


CONTENDERS: dict[str, Callable[[], Contender]] = {
    "mesh": lambda: Contender(mesh),
    "mesh-empty": lambda: Contender(mesh, empty=mesh.empty),
    "dist-mesh": lambda: Contender(dist, dist.new_group(backend="mesh")),
    **dict.fromkeys(MPIS, Mpi),
    "gloo": lambda: Contender(dist, dist.new_group(backend="gloo")),
    "tcp": BareSocket,
}
