"""Meshes of processes."""

from __future__ import annotations

import inspect
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from mesh._errors import MeshError
from mesh.actor._definition import Actor, bare_signature, endpoints_of
from mesh.actor._future import Future
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.client import client
from mesh.actor._rpc.handle import ActorMesh
from mesh.actor._rpc.instance import running_instance
from mesh.actor._rpc.replies import Reply, check_arguments
from mesh.actor._shape import Index, Reshapable, Shape
from mesh.actor._supervision.borrowed import BorrowedManager
from mesh.actor._supervision.spawning import Manager

if TYPE_CHECKING:
    from mesh.actor._hosts import HostMesh


class ProcMesh(Reshapable):
    """Processes. They end with stop(), or with the process that started them."""

    def __init__(
        self, manager: Manager, shape: Shape, ranks: list[int], _hosts: HostMesh | None = None
    ) -> None:
        self._manager = manager
        self._shape = shape
        self._ranks = ranks
        self._host_mesh = _hosts

    @property
    def host_mesh(self) -> HostMesh:
        """The hosts on which the whole mesh was started."""
        if self._host_mesh is None:
            raise MeshError("this_proc() was not started on a mesh of hosts; use this_host()")
        return self._host_mesh

    def spawn(
        self, name: str, cls: type[Actor], /, *args: Any, max_restarts: int = 0, **kwargs: Any
    ) -> ActorMesh:
        """Build `cls(*args, **kwargs)` in each process. Calls may be made at once.

        A process that dies is started again up to `max_restarts` times, and this actor built anew.
        """
        if not isinstance(name, str):
            raise TypeError(f"'name' must be a string, not {type(name).__name__}")
        if not (isinstance(cls, type) and issubclass(cls, Actor)):
            raise TypeError(f"spawn takes a subclass of mesh.actor.Actor, not {cls!r}")
        if isinstance(max_restarts, bool) or not isinstance(max_restarts, int):
            raise TypeError(f"'max_restarts' must be an integer, not {max_restarts!r}")
        if max_restarts < 0:
            raise ValueError(f"'max_restarts' must be zero or more, not {max_restarts}")
        if inspect.isfunction(cls.__init__):
            check_arguments(cls.__name__, bare_signature(cls.__init__), args, kwargs)
        signatures = {n: bare_signature(method) for n, method in endpoints_of(cls).items()}
        addresses, call = self._manager.spawn(
            self._shape, self._ranks, name, (cls, *args), kwargs, max_restarts
        )
        actors = ActorMesh(self._shape, addresses, signatures, call, max_restarts > 0)
        if (owner := running_instance.get()) and owner.address.number != 0:
            owner.owned.append(lambda: ActorMesh.stop(actors, "its owner was stopped"))
        return actors

    def slice(self, /, **indices: Index) -> ProcMesh:
        """Some of the processes. A number drops its dimension, and a slice keeps it."""
        return ProcMesh(self._manager, *self._shape.select(self._ranks, indices), self._host_mesh)

    def stop(self, reason: str = "") -> Future[None]:
        """End the processes, once this process's calls have finished or MESH_LINGER has passed."""
        return self._manager.stop(self._ranks)

    async def logging_option(self, *_: object, **__: object) -> None:
        """Monarch's programs call this to see their actors' output, which mesh always shows."""

    @property
    def initialized(self) -> Future[ProcMesh]:
        """Done when the processes run. Awaiting the mesh is the same."""
        return Reply(client(), self._manager.started, self._started)

    def _started(self, call: Call) -> ProcMesh:
        call.results()
        return self

    def __await__(self) -> Generator[Any, None, ProcMesh]:
        return self.initialized.__await__()

    def __enter__(self) -> ProcMesh:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._manager.stop(self._ranks, 0 if error_type else None).get()

    async def __aenter__(self) -> ProcMesh:
        return await self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        await self._manager.stop(self._ranks, 0 if error_type else None)

    def __reduce__(self) -> tuple[Any, ...]:
        manager = BorrowedManager.of(self._manager)
        return ProcMesh, (manager, self._shape, self._ranks, self._host_mesh)

    def _reshaped(self, shape: Shape) -> ProcMesh:
        return ProcMesh(self._manager, shape, self._ranks, self._host_mesh)

    def __repr__(self) -> str:
        return f"ProcMesh({self.sizes})"
