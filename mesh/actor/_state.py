"""All that the actor layer remembers in this process, in the one object `state`."""

from __future__ import annotations

import functools
import os
import secrets
import threading
import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

from mesh._bootstrap import secret
from mesh._bootstrap.procfs import boot_id, read_command
from mesh._settings import Settings, read_settings
from mesh.actor._rpc.buffers import BufferPool
from mesh.actor._shape import Point, Shape

if TYPE_CHECKING:
    import socket

    from mesh._job.hosts import JobHosts
    from mesh.actor._diagnostics.debugger import Console
    from mesh.actor._rpc.address import Address
    from mesh.actor._rpc.client import Client
    from mesh.actor._rpc.handle import ActorMesh
    from mesh.actor._rpc.ports import Queue
    from mesh.actor._rpc.server import Server
    from mesh.actor._rpc.staging import Stored
    from mesh.actor._rpc.waits import Wait
    from mesh.actor._supervision.cancellation import Cancellation
    from mesh.actor._supervision.exit_status import ExitStatuses
    from mesh.actor._supervision.failures import Supervisor
    from mesh.actor._supervision.manager import ProcessMeshManager
    from mesh.actor._supervision.own_process import OwnProcess
    from mesh.actor._supervision.processes import MeshPlan


# A forked child keeps these, so that a DataLoader worker knows its rank and can call actors.
_KEPT_IN_CHILD = ("point", "host", "secret", "gateways", "root", "command")


class Gateway(NamedTuple):
    """The one TCP port through which other hosts reach a host's actors."""

    ip: str
    port: int
    name: str  # This is the host's name, for people.
    machine: str  # A process with the same has no need of the gateway.
    agent: str  # This is the mesh's id in the address of the agent that runs beside it.

    @property
    def route(self) -> str:
        return f"{self.ip} {self.port}"


class ActorState:
    def __init__(self) -> None:
        self._settings: Settings | None = None
        self._inherited: dict[str, Any] = {}
        self.pool = BufferPool()
        # A forked child closes these, or it would keep them open after this process has died.
        self.private_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()

        # A script chooses these, and passes them on to the processes that it starts.
        self.host = secrets.token_hex(12)
        self.secret = secret.read() or secrets.token_hex(32).encode()
        self.gateways: dict[str, Gateway] = {}  # The key is the host's id.
        self.root: Address | None = None  # This is the agent of the script's process.
        self.command = read_command(os.getpid())

        # These belong to a process that calls actors.
        self.client: Client | None = None
        self.client_lock = threading.RLock()  # This is held while the client is made.
        # This much has been sent to each port since this process last asked how full it is.
        self.unchecked_bytes: Counter[str] = Counter()
        self.waits: set[Wait] = set()
        self.inquiry: threading.Thread | None = None  # It finds out why waits take long.

        # These belong to a process that starts meshes.
        self.managers: set[ProcessMeshManager] = set()
        self.exit_statuses: dict[str, ExitStatuses] = {}  # The key is the mesh's id.
        self.deaths_are_expected = False  # This is set once the script has crashed.
        self.jobs: list[JobHosts] = []
        self.has_used_ranks = False  # A TorchrunJob has, and they exit when it ends.
        # For each actor, by Address.actor, this has its name and the one that supervises it.
        self.supervisors: dict[tuple[str, int], tuple[str, Supervisor]] = {}

        # These belong to a process that runs actors.
        self.own_process: OwnProcess | None = None
        self.servers: dict[tuple[str, int], Server] = {}  # The key is Address.actor.
        self.queues: weakref.WeakValueDictionary[str, Queue] = weakref.WeakValueDictionary()
        self.awaited_queues: set[Queue] = set()  # These will get the answer to a call.
        self.staged: dict[str, Stored] = {}
        self.is_host_of_job = False

        # These belong to the script's process.
        self.controllers: dict[str, ActorMesh] = {}
        self.controllers_lock = threading.Lock()
        self.terminal_lock = threading.Lock()  # The debugger of one actor at a time holds it.

        # These belong to a process of a mesh.
        self.point = Point(0, Shape((), ()))
        self.plan: MeshPlan | None = None
        self.agent: Address | None = None
        self.cancellation: Cancellation | None = None
        self.ended_actors: dict[int, str] = {}  # This says for each number why it has ended.
        self.consoles: dict[str, Console] = {}
        self.has_printed = False  # A job's script has to fetch that before the next result.
        self.is_out_of_world = False  # It was restarted, or has left its world to form a new one.
        self.timeout_of_lost_world: float | None = None
        self.rejoined_members: list[str] = []

    @functools.cached_property
    def machine(self) -> str:
        """Processes that agree in this can reach each other's Unix sockets."""
        network = os.stat("/proc/self/ns/net").st_ino
        return f"{boot_id()}/{network}/{os.geteuid()}/{self.settings.host_id}"

    @property
    def key(self) -> bytes:
        """Callers prove to a gateway that they know this."""
        return secret.derive("gateway", key=self.secret)

    @property
    def settings(self) -> Settings:
        if self._settings is None:
            self._settings = read_settings()
        return self._settings

    def reset_in_child(self) -> None:
        for private in list(self.private_sockets):
            private.close()
        # The parent's objects stay alive. Freeing an event loop would change the epoll set that
        # both processes share, and freeing a failed call would print it a second time.
        kept = {name: getattr(self, name) for name in _KEPT_IN_CHILD}
        vars(self).update(vars(ActorState()), **kept, _inherited=vars(self).copy())


state = ActorState()
os.register_at_fork(after_in_child=state.reset_in_child)
