"""Meshes of hosts, on which processes can be started."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mesh._errors import MeshError
from mesh._launch.environment import check_variables
from mesh.actor._future import Future
from mesh.actor._procs import ProcMesh
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.client import client
from mesh.actor._rpc.instance import running_instance
from mesh.actor._rpc.replies import Reply
from mesh.actor._rpc.requests import run_in_thread
from mesh.actor._shape import Index, Reshapable, Shape, make_shape
from mesh.actor._state import state
from mesh.actor._supervision.borrowed import Borrower
from mesh.actor._supervision.local import LocalProcesses
from mesh.actor._supervision.manager import ProcessMeshManager, StartProcesses
from mesh.actor._supervision.own_process import own_agent

if TYPE_CHECKING:
    from mesh.actor._supervision.processes import Processes

_MOST_PROCESSES = 256

Bootstrap = Callable[[], object] | None


class HostMesh(Reshapable):
    """Where processes can be started. Without arguments it is this host."""

    def __init__(
        self,
        _shape: Shape = Shape((), ()),  # noqa: B008
        _hosts: Sequence[str] = (),
        _job: str = "",
        _owner: Address | None = None,
    ) -> None:
        """A mesh that has come from another process has an `_owner`, which starts its processes."""
        self._shape = _shape
        self._hosts = _hosts
        self._job = _job
        self._owner = _owner

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Bootstrap = None,
        name: str | None = None,
        *,
        env: Mapping[str, str] | None = None,
    ) -> ProcMesh:
        """On each host, a process for each place in these dimensions. This does not wait for them.

        Each process calls `bootstrap`, a `def` or an `async def`, before it builds any actor.
        """
        if not isinstance(per_host, Mapping | None):
            raise TypeError(f"'per_host' must be a dict such as {{'gpus': 4}}, not {per_host!r}")
        if bootstrap is not None and (not callable(bootstrap) or inspect.isclass(bootstrap)):
            raise TypeError(f"'bootstrap' must be a function, not {bootstrap!r}")
        own = make_shape(per_host or {})
        if own.size() > _MOST_PROCESSES:
            raise ValueError(
                f"{own.sizes} is {own.size()} processes; the limit is {_MOST_PROCESSES}"
            )
        if twice := set(own.names) & set(self._shape.names):
            raise ValueError(f"the hosts already have the dimension {min(twice)!r}")
        shape = Shape(self._shape.names + own.names, self._shape.lengths + own.lengths)
        arguments = (self._job, self._hosts, name or "processes", shape, check_variables(env))
        if self._owner is None:
            procs = _spawn_procs(*arguments, bootstrap)
        else:
            procs = run_in_thread(
                self._owner, _spawn_procs, *arguments, bootstrap, Borrower.here()
            ).get()
        procs._host_mesh = self
        if owner := running_instance.get():
            owner.owned.append(procs.stop)
        return procs

    def slice(self, /, **indices: Index) -> HostMesh:
        """Some of the hosts. A number drops its dimension, and a slice keeps it."""
        shape, hosts = self._shape.select(self._hosts or [""], indices)
        return HostMesh(shape, hosts if self._job else (), self._job, self._owner)

    def stop(self) -> Future[None]:
        """Stops the processes that a job has on these hosts. The job keeps the hosts."""
        if not self._job:
            raise MeshError("this_host() cannot be stopped; stop its meshes of processes")
        return run_in_thread(self._owner or own_agent(), _stop_procs, self._hosts)

    shutdown = stop

    async def __aenter__(self) -> HostMesh:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    @property
    def initialized(self) -> Future[HostMesh]:
        """A job hands out its hosts only once they are ready, so this is always done."""
        return Reply(client(), Call.finished(), lambda _: self)

    def __await__(self) -> Generator[Any, None, HostMesh]:
        return self.initialized.__await__()

    def __reduce__(self) -> tuple[Any, ...]:
        # Released programs pass this_host() on, and mean the receiver's host by it.
        owner = self._owner or (own_agent() if self._job else None)
        return HostMesh, (self._shape, self._hosts, self._job, owner)

    def __repr__(self) -> str:
        return f"HostMesh({self.sizes})"

    def _reshaped(self, shape: Shape) -> HostMesh:
        return HostMesh(shape, self._hosts, self._job, self._owner)


def _spawn_procs(
    job: str,
    hosts: Sequence[str],
    name: str,
    shape: Shape,
    env: dict[str, str],
    bootstrap: Bootstrap,
    borrower: Borrower | None = None,
) -> ProcMesh:
    owner = next((found for found in state.jobs.copy() if found.id == job), None)
    if job and owner is None:
        raise MeshError("cannot start processes on the hosts of a job that has ended")

    def start_locally(plan: Any, on_event: Any, lock: Any) -> Processes:
        return LocalProcesses(plan, env, on_event, lock=lock)

    start: StartProcesses = start_locally if owner is None else owner.starter(env)
    manager = ProcessMeshManager(name, shape, hosts or [state.host], start, bootstrap)
    if borrower is not None:
        borrower.adopt((manager.id, 0), name)
        borrower.end_with_me(manager)
    return ProcMesh(manager, shape, list(manager.ranks))


def _stop_procs(hosts: Sequence[str]) -> None:
    stops = []
    for manager in state.managers.copy():
        places = [index for index, host in enumerate(manager.plan.hosts) if host in hosts]
        stops.append(manager.stop([r for index in places for r in manager.plan.ranks_on(index)]))
    for stop in stops:
        stop.get()


def this_host() -> HostMesh:
    """The host of this process, as a mesh of one on which processes can be spawned."""
    return HostMesh()


def proc_mesh(*, env: Mapping[str, str] | None = None, **dimensions: int) -> ProcMesh:
    """Start processes on this host, as in proc_mesh(gpus=4). Dimensions may have any names."""
    return this_host().spawn_procs(dimensions, env=env)
