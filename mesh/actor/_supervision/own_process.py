"""Actors in a process that exists already, such as the script's, as a mesh of one rank."""

from __future__ import annotations

import itertools
import secrets
import sys
import threading
import time
from collections.abc import Sequence

from mesh._bootstrap import sockets
from mesh._errors import MeshError
from mesh.actor._future import Future
from mesh.actor._rpc.address import AGENT, Address
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.server import Server
from mesh.actor._shape import Shape
from mesh.actor._state import state
from mesh.actor._supervision.agent import Agent
from mesh.actor._supervision.exit_status import ExitStatuses
from mesh.actor._supervision.failures import tell_supervisor
from mesh.actor._supervision.orders import naming_descriptor_limit
from mesh.actor._supervision.spawning import construct, stop_at_exit


class OwnProcess:
    """It implements Manager. Its agent is how other processes reach this one."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(12)
        self._numbers = itertools.count()
        self._threads: dict[Server, threading.Thread] = {}
        self._statuses = state.exit_statuses[self.id] = ExitStatuses()
        (self.agent,), self.started = self.spawn(Shape((), ()), [0], AGENT, (Agent,), {}, 0)
        stop_at_exit()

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
            raise ValueError("this_proc() cannot be restarted, so it takes no 'max_restarts'")
        addresses = self.open(ranks, name)
        try:
            return addresses, construct(shape, addresses, args, kwargs)
        except BaseException:
            state.servers[addresses[0].actor].stop()
            raise

    def open(self, ranks: Sequence[int], name: str) -> list[Address]:
        address = Address(self.id, 0, next(self._numbers), name, state.host)
        with naming_descriptor_limit(f"spawn {name!r}"):
            server = Server(address, sockets.listen(address.socket_name).detach(), self._on_end)
        state.servers[address.actor] = server
        thread = threading.Thread(target=server.run, name=name, daemon=True)
        if address.number != 0:
            self._threads[server] = thread
        thread.start()
        return [address]

    def stop(self, ranks: Sequence[int], patience: float | None = None) -> Future[None]:
        raise MeshError("this_proc() cannot be stopped; stop its actors, or exit")

    def stop_actors(self) -> None:
        deadline = time.monotonic() + state.settings.linger
        for server, thread in reversed(list(self._threads.items())):
            server.stop()
            thread.join(min(max(0, deadline - time.monotonic()), threading.TIMEOUT_MAX))

    def _on_end(self, server: Server, why: str, has_failed: bool) -> None:
        address = server.address
        self._threads.pop(server, None)
        self._statuses.note_actor_end(0, address.number, why)
        if has_failed and not tell_supervisor(address.actor, 0, why):
            print(f"mesh: {address} has ended, because {why}", file=sys.stderr)


def own_process() -> OwnProcess:
    with state.client_lock:
        state.own_process = state.own_process or OwnProcess()
        state.root = state.root or state.own_process.agent
        return state.own_process


def own_agent() -> Address:
    """An agent of this process. One of a mesh has it from the start."""
    return state.agent or own_process().agent
