"""What all kinds of job have in common."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

from mesh._errors import MeshTimeoutError
from mesh._job.hosts import JobHosts
from mesh._job.launcher import Launcher
from mesh._settings import Timeout, to_seconds
from mesh.actor._hosts import HostMesh
from mesh.actor._shape import Shape
from mesh.actor._state import state

# A host that has fallen silent holds up a kill for only this long.
_KILL_SECONDS = 1.0

AnyJob = TypeVar("AnyJob", bound="Job")


class JobState:
    """A job's meshes of hosts, each as the attribute of its name."""

    def __init__(self, meshes: dict[str, HostMesh]) -> None:
        self._meshes = meshes

    def __getattr__(self, name: str) -> HostMesh:
        meshes: dict[str, HostMesh] = vars(self).get("_meshes", {})
        if name not in meshes:
            raise AttributeError(f"the job has no hosts named {name!r}, only {list(meshes)}")
        return meshes[name]

    def __repr__(self) -> str:
        return f"JobState({self._meshes})"


class Job(abc.ABC):
    """Hosts that an engine provides. They are given back by kill(), or when the script ends."""

    _gateway_port = 0

    def __init__(self, meshes: Mapping[str, int]) -> None:
        """`meshes` names groups of hosts, and says how many each has."""
        if not isinstance(meshes, Mapping) or not meshes:
            raise TypeError(f"'meshes' must be a dict such as {{'trainers': 2}}, not {meshes!r}")
        for name, count in meshes.items():
            if not isinstance(name, str) or isinstance(count, bool) or not isinstance(count, int):
                raise TypeError(
                    f"a mesh needs a name and a number of hosts, not {name!r}: {count!r}"
                )
            if count < 1:
                raise ValueError(f"the mesh {name!r} needs at least 1 host, not {count}")
        self._meshes = dict(meshes)
        self._count = sum(meshes.values())
        self._hosts: JobHosts | None = None

    @abc.abstractmethod
    def _make_launcher(self) -> Launcher: ...

    def apply(self) -> None:
        """Ask for the hosts, unless that has been done. This does not wait for them."""
        if self._hosts is None:
            self._hosts = JobHosts(self._count, self._make_launcher(), self._gateway_port)

    def state(self, timeout: Timeout = None, *, cached_path: None = None) -> JobState:
        """Ask for the hosts, and wait until all are ready. After a timeout, the job waits on."""
        seconds = to_seconds(timeout)
        if cached_path is not None:
            raise ValueError("a job ends with its script, so 'cached_path' must be None")
        self.apply()
        hosts = self._hosts
        assert hosts is not None
        try:
            hosts.ready.get(seconds)
        except MeshTimeoutError:
            text = f"timed out after {seconds:g} s, waiting for {hosts.waits_for}"
            raise MeshTimeoutError(text) from None
        if hosts.failure is not None:
            self._hosts = None
            raise hosts.failure
        meshes, first = {}, 0
        for name, count in self._meshes.items():
            ids = hosts.ids[first : (first := first + count)]
            meshes[name] = HostMesh(Shape(("hosts",), (count,)), ids, hosts.id)
        return JobState(meshes)

    @property
    def active(self) -> bool:
        """Whether the hosts have been asked for, and not given back."""
        return self._hosts is not None and self._hosts.failure is None

    def kill(self) -> None:
        """End the processes on the hosts at once, and give the hosts back."""
        self._end(0)

    def __enter__(self: AnyJob) -> AnyJob:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """Unless the block has raised, calls first get the time that ProcMesh.stop() gives them."""
        self._end(0 if error_type else None)

    def __reduce__(self) -> Any:
        raise TypeError("a job stays in the script that made it; pass its hosts instead")

    def _end(self, patience: float | None) -> None:
        if (hosts := self._hosts) is None:
            return
        managers = [manager for manager in state.managers.copy() if manager.id in hosts.meshes]
        try:
            stops = [manager.stop(manager.ranks, patience) for manager in managers]
            with suppress(MeshTimeoutError):
                for stop in stops:
                    stop.get(_KILL_SECONDS if patience == 0 else None)
        finally:
            self._hosts = None
            hosts.close()
        for stop in stops:
            stop.get()
