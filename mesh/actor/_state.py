"""All that the actor layer remembers in this process, in the one object `state`."""

from __future__ import annotations

import os
import threading
import weakref
from typing import TYPE_CHECKING, Any

from mesh._settings import Settings, read_settings
from mesh.actor._rpc.buffers import BufferPool
from mesh.actor._shape import Point, Shape

if TYPE_CHECKING:
    import socket

    from mesh.actor._rpc.client import Client
    from mesh.actor._rpc.server import Server
    from mesh.actor._rpc.waits import Wait
    from mesh.actor._supervision.cancellation import Cancellation
    from mesh.actor._supervision.exit_status import ExitStatuses
    from mesh.actor._supervision.manager import ProcessMeshManager


class ActorState:
    def __init__(self) -> None:
        self._settings: Settings | None = None
        self._inherited: dict[str, Any] = {}
        self.pool = BufferPool()
        # A forked child closes these, or it would keep them open after this process has died.
        self.private_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()

        # These belong to a process that calls actors.
        self.client: Client | None = None
        self.client_lock = threading.RLock()  # This is held while the client is made.
        self.waits: set[Wait] = set()
        self.inquiry: threading.Thread | None = None  # It finds out why waits take long.

        # These belong to a process that starts meshes.
        self.managers: set[ProcessMeshManager] = set()
        self.exit_statuses: dict[str, ExitStatuses] = {}  # The key is the mesh's id.
        self.deaths_are_expected = False  # This is set once the script has crashed.

        # These belong to a process of a mesh.
        self.point = Point(0, Shape((), ()))
        self.servers: dict[int, Server] = {}  # The key is the actor's number.
        self.cancellation: Cancellation | None = None

    @property
    def settings(self) -> Settings:
        if self._settings is None:
            self._settings = read_settings()
        return self._settings

    def reset_in_child(self) -> None:
        """The child keeps its point, so that a DataLoader worker still knows its rank."""
        for private in list(self.private_sockets):
            private.close()
        # The parent's objects stay alive. Freeing an event loop would change the epoll set that
        # both processes share, and freeing a failed call would print it a second time.
        vars(self).update(vars(ActorState()), point=self.point, _inherited=vars(self).copy())


state = ActorState()
os.register_at_fork(after_in_child=state.reset_in_child)
