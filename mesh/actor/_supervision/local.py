"""The processes that one mesh has on this host, and the listeners of their actors.

The Supervisor of mesh/_launch starts and ends the processes. orders.py tells them what to serve.
"""

from __future__ import annotations

import functools
import socket
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mesh._bootstrap import sockets
from mesh._errors import MeshError
from mesh._launch.environment import NodePlace
from mesh._launch.fork_server import ForkServer
from mesh._launch.process import describe_exit
from mesh._launch.supervisor import Supervisor
from mesh.actor._state import state
from mesh.actor._supervision.orders import (
    Welcome,
    naming_descriptor_limit,
    receive_answers,
    send_order,
)
from mesh.actor._supervision.processes import ActorEnded, MeshPlan, OnEvent, ProcessEnded, Spawn

# A process whose orders have ended is killed if it has not exited after this long.
_EXIT_SECONDS = 3.0


@dataclass
class _Member:
    """One rank, and its current process."""

    rank: int
    orders: socket.socket | None = None  # This is None once the rank is gone for good.
    # The tables go by the actor's number. A listener is kept until its order has been answered, so
    # that a failure is known before callers notice it. That of a restartable actor is kept for
    # longer, so that callers queue up on it while the process restarts.
    listeners: dict[int, socket.socket] = field(default_factory=dict)
    restartable: dict[int, Spawn] = field(default_factory=dict)
    restarts: int = 0
    is_held: bool = False

    def drop_actor(self, number: int) -> None:
        self.restartable.pop(number, None)
        if listener := self.listeners.pop(number, None):
            listener.close()

    def drop_process(self) -> None:
        if self.orders is not None:
            self.orders.close()
        self.orders = None

    def close(self) -> None:
        self.drop_process()
        for number in list(self.listeners):
            self.drop_actor(number)


class LocalProcesses:
    """It implements Processes. Events are reported while its lock is held."""

    def __init__(
        self,
        plan: MeshPlan,
        env: Mapping[str, str] | None,
        on_event: OnEvent,
        place: NodePlace | None = None,
        lock: threading.RLock | None = None,
    ) -> None:
        """A `place` makes this a host of a job. An owner that has a lock shares it."""
        self._plan = plan
        self._on_event = on_event
        self._is_in_job = place is not None
        self._lock = lock or threading.RLock()
        ranks = plan.ranks_on(place.node if place else 0)
        self._members = {rank: _Member(rank) for rank in ranks}
        fork_server = functools.partial(ForkServer, "mesh.actor._supervision.process")
        with naming_descriptor_limit("start the processes"):
            self._supervisor = Supervisor(len(ranks), fork_server, env, place=place)
            self.relay_output = self._supervisor.output.relay
            self.wake = self._supervisor.wake
            try:
                for member in self._members.values():
                    self._start(member)
            except BaseException:
                self.close()
                raise

    @property
    def is_running(self) -> bool:
        return bool(self._select(self._members))

    def serve(self, spawn: Spawn) -> None:
        with self._lock, naming_descriptor_limit(f"spawn {spawn.name!r}"):
            members = self._select(spawn.ranks)
            for member in members:
                self._read_answers(member)
                address = self._plan.address(member.rank, spawn.number, spawn.name)
                # Callers can connect and send from now on, even before the process exists.
                member.listeners[spawn.number] = listener = sockets.listen(address.socket_name)
                state.private_sockets.add(listener)
                if spawn.max_restarts:
                    member.restartable[spawn.number] = spawn
            for member in members:
                self._order(member, spawn)

    def withdraw(self, number: int) -> None:
        with self._lock:
            for member in self._members.values():
                member.drop_actor(number)

    def hold(self, ranks: Sequence[int]) -> None:
        with self._lock:
            for member in self._select(ranks):
                member.is_held = True

    def end(self, ranks: Sequence[int], at_once: bool) -> None:
        with self._lock:
            for member in self._select(ranks):
                assert member.orders is not None
                member.orders.shutdown(socket.SHUT_WR)
                can_exit = self._supervisor.has_started(member.rank) and not at_once
                self._supervisor.kill_after(_EXIT_SECONDS if can_exit else 0, [member.rank])

    def mark_ended(self, ranks: Sequence[int]) -> None:
        """These ranks of other hosts will never come to a start-up."""
        with self._lock:
            for rank in ranks if self.is_running else ():
                self._supervisor.mark_ended(rank)

    def wait(self, seconds: float) -> None:
        # The socket of a process that exits stays readable, and its exit is what counts then.
        open_orders = [m.orders for m in self._members.values() if m.orders]
        files = [orders.fileno() for orders in open_orders if not sockets.has_hung_up(orders)]
        exits = self._supervisor.wait(seconds, files)
        with self._lock:
            for member in self._members.values():
                self._read_answers(member)
            for ended in exits:
                self._handle_exit(self._members[ended.rank], ended.status)

    def close(self) -> None:
        with self._lock:
            try:
                self._supervisor.close()
            finally:
                for member in self._members.values():
                    member.close()

    def _select(self, ranks: Sequence[int] | Mapping[int, object]) -> list[_Member]:
        """Returns those of the ranks that are on this host, and not gone for good."""
        return [m for rank in ranks if (m := self._members.get(rank)) and m.orders]

    def _start(self, member: _Member) -> None:
        member.orders, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        state.private_sockets.add(member.orders)
        with theirs:
            member.orders.settimeout(None)
            self._supervisor.start(member.rank, [theirs.fileno()])

    def _order(self, member: _Member, spawn: Spawn) -> None:
        assert member.orders is not None
        welcome = None
        if spawn.number == 0:
            welcome = Welcome.here(self._plan, member.rank, self._is_in_job, member.restarts > 0)
        send_order(member.orders, spawn._replace(ranks=()), welcome, member.listeners[spawn.number])

    def _read_answers(self, member: _Member) -> None:
        for number, end, has_failed in receive_answers(member.orders) if member.orders else ():
            if end is not None:
                self._on_event(ActorEnded(member.rank, number, end, has_failed))
            if end is not None or number not in member.restartable:
                member.drop_actor(number)

    def _handle_exit(self, member: _Member, status: int) -> None:
        """Restarts the process if one of its actors has restarts left."""
        self._supervisor.remove(member.rank)
        member.drop_process()
        how = "was stopped" if member.is_held else describe_exit(status)
        kept = [number for number, spawn in member.restartable.items() if spawn.max_restarts > 0]
        # The agent is always among these actors, and is no reason to restart.
        if len(kept) > 1 and not member.is_held and self._supervisor.can_start:
            try:
                self._restart(member, kept)
                return self._on_event(ProcessEnded(member.rank, how, kept))
            except MeshError as error:
                how = f"{how}, and its script {error}"
                self._supervisor.remove(member.rank)
        self._on_event(ProcessEnded(member.rank, how, ()))
        member.close()
        self._supervisor.mark_ended(member.rank)

    def _restart(self, member: _Member, kept: list[int]) -> None:
        for number in member.listeners.keys() - kept:
            member.drop_actor(number)
        member.restarts += 1
        with naming_descriptor_limit("restart the process"):
            self._start(member)
            # The agent's constructor follows all orders, so the agent knows which actors exist.
            for number, spawn in list(member.restartable.items()):
                member.restartable[number] = spawn._replace(max_restarts=spawn.max_restarts - 1)
                self._read_answers(member)  # The process stops reading once its answers back up.
                self._order(member, spawn)
