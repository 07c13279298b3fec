"""Tells an actor that has a __supervise__ of the failures of what it has spawned."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from mesh.actor._state import state


@dataclass(frozen=True)
class MeshFailure:
    """One rank of a mesh has failed."""

    mesh_name: str  # This is the name that `spawn` or `spawn_procs` was given.
    rank: int
    reason: str

    def report(self) -> str:
        """One line that says what has failed, and why."""
        return f"{self.mesh_name!r} failed on rank {self.rank}: {self.reason}"

    __str__ = report


class Supervisor(Protocol):
    """An actor's Instance, or what stands for one of another process."""

    @property
    def refuses_calls(self) -> bool: ...

    def supervise(self, failure: MeshFailure) -> None: ...


def tell_supervisor(actor: tuple[str, int], rank: int, reason: str) -> bool:
    """Returns False if nobody in this process supervises that actor. Number 0 is the processes."""
    name, supervisor = state.supervisors.get(actor, ("", None))
    if supervisor is None or supervisor.refuses_calls:
        return False
    supervisor.supervise(MeshFailure(name, rank, reason))
    return True
