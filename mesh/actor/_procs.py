"""Meshes of processes."""

from __future__ import annotations

import inspect
from collections.abc import Generator, Mapping
from typing import Any

from mesh.actor._definition import Actor, bare_signature, endpoints_of
from mesh.actor._future import Future
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.client import client
from mesh.actor._rpc.handle import ActorMesh
from mesh.actor._rpc.replies import Reply, check_arguments
from mesh.actor._shape import Index, Shape, Shaped, make_shape
from mesh.actor._supervision.manager import ProcessMeshManager

_MOST_PROCESSES = 256


class ProcMesh(Shaped):
    """Processes on this host. They end with stop(), or with this process."""

    def __init__(self, manager: ProcessMeshManager, shape: Shape, ranks: list[int]) -> None:
        self._manager = manager
        self._shape = shape
        self._ranks = ranks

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
        return ActorMesh(self._shape, addresses, signatures, call)

    def slice(self, /, **indices: Index) -> ProcMesh:
        """Some of the processes. A number drops its dimension, and a slice keeps it."""
        return ProcMesh(self._manager, *self._shape.select(self._ranks, indices))

    def stop(self) -> Future[None]:
        """End the processes, once this process's calls have finished or MESH_LINGER has passed."""
        return self._manager.stop(self._ranks)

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

    def __reduce__(self) -> Any:
        raise TypeError("a ProcMesh stays in the process that made it; pass its actors instead")

    def __repr__(self) -> str:
        return f"ProcMesh({self.sizes})"


class HostMesh:
    """Where processes can be started."""

    def spawn_procs(
        self, per_host: Mapping[str, int] | None = None, *, env: Mapping[str, str] | None = None
    ) -> ProcMesh:
        """A process for each place in these dimensions. This does not wait for them."""
        if not isinstance(per_host, Mapping | None):
            raise TypeError(f"'per_host' must be a dict such as {{'gpus': 4}}, not {per_host!r}")
        shape = make_shape(per_host or {})
        if shape.size() > _MOST_PROCESSES:
            raise ValueError(
                f"{shape.sizes} is {shape.size()} processes; the limit is {_MOST_PROCESSES}"
            )
        return ProcMesh(ProcessMeshManager(shape, env), shape, list(range(shape.size())))


def this_host() -> HostMesh:
    return HostMesh()


def proc_mesh(*, env: Mapping[str, str] | None = None, **dimensions: int) -> ProcMesh:
    """Start processes on this host, as in proc_mesh(gpus=4). Dimensions may have any names."""
    return this_host().spawn_procs(dimensions, env=env)
