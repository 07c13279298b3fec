"""A mesh of processes, as a process other than the one that started it uses it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mesh._errors import MeshError
from mesh.actor._future import Future
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.requests import run_in_thread
from mesh.actor._shape import Shape
from mesh.actor._state import state
from mesh.actor._supervision.own_process import own_agent
from mesh.actor._supervision.spawning import Manager, construct


class BorrowedManager:
    """It implements Manager, by asking the owner's agent."""

    def __init__(self, owner: Address, mesh: str) -> None:
        self.id = mesh
        self.started = Call.finished()  # The calls of its actors report a failure to start.
        self._owner = owner

    @staticmethod
    def of(manager: Manager) -> BorrowedManager:
        is_borrowed = isinstance(manager, BorrowedManager)
        return manager if is_borrowed else BorrowedManager(own_agent(), manager.id)  # type: ignore[return-value]

    def spawn(
        self,
        shape: Shape,
        ranks: Sequence[int],
        name: str,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        max_restarts: float,
    ) -> tuple[list[Address], Call]:
        if max_restarts:
            raise ValueError("only the process that started a mesh can spawn with 'max_restarts'")
        addresses = self.open(ranks, name)
        return addresses, construct(shape, addresses, args, kwargs)

    def open(self, ranks: Sequence[int], name: str) -> list[Address]:
        addresses: list[Address] = run_in_thread(self._owner, _open, self.id, ranks, name).get()
        return addresses

    def stop(self, ranks: Sequence[int], patience: float | None = None) -> Future[None]:
        return run_in_thread(self._owner, _stop, self.id, ranks, patience)

    def __reduce__(self) -> tuple[Any, ...]:
        return BorrowedManager, (self._owner, self.id)


def _find(mesh: str) -> Manager | None:
    managers: list[Manager | None] = [state.own_process, *state.managers.copy()]
    return next((manager for manager in managers if manager and manager.id == mesh), None)


def _open(mesh: str, ranks: Sequence[int], name: str) -> list[Address]:
    if (manager := _find(mesh)) is None:
        raise MeshError(f"cannot spawn {name!r}: these processes have been stopped")
    return manager.open(ranks, name)


def _stop(mesh: str, ranks: Sequence[int], patience: float | None) -> None:
    if manager := _find(mesh):
        manager.stop(ranks, patience).get()
