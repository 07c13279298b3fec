"""The part of `spawn` that is the same whoever provides the processes."""

from __future__ import annotations

import atexit
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from mesh._runtime.world import has_crashed
from mesh.actor._future import Future
from mesh.actor._rpc.address import AGENT, Address
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.instance import running_instance
from mesh.actor._rpc.messages import CONSTRUCT, make_envelope
from mesh.actor._rpc.sending import Receivers
from mesh.actor._shape import Shape
from mesh.actor._state import state


class Manager(Protocol):
    """What a ProcMesh needs of whoever has its processes."""

    id: str
    started: Call

    def spawn(
        self,
        shape: Shape,
        ranks: Sequence[int],
        name: str,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        max_restarts: float,
    ) -> tuple[list[Address], Call]:
        """Builds an actor on each of these ranks. The first of `args` is its class."""

    def open(self, ranks: Sequence[int], name: str) -> list[Address]:
        """Makes room for an actor whose constructor another process calls."""

    def stop(self, ranks: Sequence[int], patience: float | None = None) -> Future[None]:
        """Ends these ranks once this process's calls have finished, or after `patience` seconds."""


def construct(shape: Shape, addresses: list[Address], args: Any, kwargs: Any) -> Call:
    call, name = Call("__init__", addresses), addresses[0].name
    # Nobody need await a constructor, so a supervisor is told of its failure as of a broadcast's.
    call.is_broadcast = name != AGENT and note_supervisor(addresses[0].actor, name)
    envelope = make_envelope("__init__", shape, addresses, together=name != AGENT)
    Receivers(addresses).send(call, CONSTRUCT, envelope, args, kwargs)
    return call


def note_supervisor(actor: tuple[str, int], name: str) -> bool:
    """Returns whether the running actor has a __supervise__, which then answers for this one."""
    owner = running_instance.get()
    if owner is not None and owner.can_supervise:
        state.supervisors[actor] = (name, owner)
    return actor in state.supervisors


def stop_at_exit() -> None:
    """Has this process's meshes and jobs stopped before the earlier exit handlers run."""
    atexit.unregister(_stop_all)
    atexit.register(_stop_all)


def _stop_all() -> None:
    state.deaths_are_expected = has_crashed()
    patience = 0 if has_crashed() else None
    with suppress(KeyboardInterrupt):  # The parent-death pipes then kill the processes.
        if state.own_process is not None and patience is None:
            state.own_process.stop_actors()
        for stop in [manager.stop(manager.ranks, patience) for manager in list(state.managers)]:
            stop.get()
        for hosts in list(state.jobs):
            hosts.close()
