"""A mesh of processes, as a process other than the one that started it uses it."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from mesh._errors import MeshError, PeerDiedError
from mesh.actor._future import Future
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.client import client
from mesh.actor._rpc.instance import running_instance
from mesh.actor._rpc.messages import BROADCAST
from mesh.actor._rpc.requests import run_in, run_in_thread, send
from mesh.actor._shape import Shape
from mesh.actor._state import state
from mesh.actor._supervision.failures import MeshFailure
from mesh.actor._supervision.own_process import own_agent
from mesh.actor._supervision.spawning import Manager, construct

if TYPE_CHECKING:
    from mesh.actor._supervision.manager import ProcessMeshManager

_CHECK_SECONDS = 1.0


class Borrower(NamedTuple):
    """Whoever spawns through the process that has the processes or the hosts."""

    agent: Address
    token: int  # A restarted process has another.
    supervisor: tuple[str, int] | None  # This is the actor, if it has a __supervise__.
    refuses_calls: bool = False

    @staticmethod
    def here() -> Borrower:
        instance = running_instance.get()
        supervisor = instance.address.actor if instance and instance.can_supervise else None
        return Borrower(own_agent(), _own_token(), supervisor)

    def adopt(self, actor: tuple[str, int], name: str) -> None:
        if self.supervisor is not None:
            state.supervisors[actor] = (name, self)

    def supervise(self, failure: MeshFailure) -> None:
        with suppress(MeshError):
            send(BROADCAST, "run", [self.agent], (_supervise, self.supervisor, failure))

    def end_with_me(self, manager: ProcessMeshManager) -> None:
        """Has the processes killed when the borrower dies, as they would be on its own host."""

        def watch() -> None:
            with suppress(PeerDiedError):
                while manager.living and run_in(self.agent, _own_token).get() == self.token:
                    time.sleep(_CHECK_SECONDS)
            manager.stop(manager.ranks, 0)

        threading.Thread(target=watch, name="mesh-borrower", daemon=True).start()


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
            raise ValueError(
                "'max_restarts' is only for the process that has made the job, or the local mesh"
            )
        addresses = self.open(ranks, name)
        return addresses, construct(shape, addresses, args, kwargs)

    def open(self, ranks: Sequence[int], name: str) -> list[Address]:
        addresses: list[Address] = run_in_thread(
            self._owner, _open, self.id, ranks, name, Borrower.here()
        ).get()
        return addresses

    def stop(self, ranks: Sequence[int], patience: float | None = None) -> Future[None]:
        return run_in_thread(self._owner, _stop, self.id, ranks, patience)

    def __reduce__(self) -> tuple[Any, ...]:
        return BorrowedManager, (self._owner, self.id)


def _find(mesh: str) -> Manager | None:
    managers: list[Manager | None] = [state.own_process, *state.managers.copy()]
    return next((manager for manager in managers if manager and manager.id == mesh), None)


def _open(mesh: str, ranks: Sequence[int], name: str, borrower: Borrower) -> list[Address]:
    if (manager := _find(mesh)) is None:
        raise MeshError(f"cannot spawn {name!r}: these processes have been stopped")
    addresses = manager.open(ranks, name)
    borrower.adopt(addresses[0].actor, name)
    return addresses


def _own_token() -> int:
    return client().token


def _supervise(actor: tuple[str, int], failure: MeshFailure) -> None:
    if (server := state.servers.get(actor)) is None or server.instance.refuses_calls:
        raise MeshError(f"{failure}, and its supervisor has ended")
    server.instance.supervise(failure)


def _stop(mesh: str, ranks: Sequence[int], patience: float | None) -> None:
    if manager := _find(mesh):
        manager.stop(ranks, patience).get()
