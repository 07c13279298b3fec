"""Decides which actors the processes of one mesh build, and when they restart or stop.

The Supervisor of mesh/_launch starts and ends the processes. orders.py tells them what to serve.
"""

from __future__ import annotations

import atexit
import functools
import math
import secrets
import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from mesh._bootstrap import sockets
from mesh._errors import MeshError
from mesh._launch.fork_server import ForkServer
from mesh._launch.process import describe_exit
from mesh._launch.supervisor import Supervisor
from mesh._runtime.world import has_crashed
from mesh.actor._future import Promise
from mesh.actor._rpc.address import AGENT, Address
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.client import client
from mesh.actor._rpc.messages import CONSTRUCT, Body, make_envelope
from mesh.actor._rpc.replies import write_arguments
from mesh.actor._shape import Shape
from mesh.actor._state import state
from mesh.actor._supervision.agent import Agent
from mesh.actor._supervision.exit_status import ExitStatuses
from mesh.actor._supervision.orders import naming_descriptor_limit, receive_answers, send_order

# A process whose orders have ended is killed if it has not exited after this long.
_EXIT_SECONDS = 3.0
# While a stop waits for calls to finish, they are checked at this interval.
_LINGER_POLL_SECONDS = 0.005
# While orders are unanswered, their sockets are read at this interval.
_ANSWER_POLL_SECONDS = 0.02


@dataclass
class _Restartable:
    """All that it takes to build an actor again."""

    address: Address
    envelope: bytes
    body: Body
    restarts_left: float


@dataclass
class _Member:
    """One rank, and its current process."""

    rank: int
    orders: socket.socket | None = None  # This is None once the rank is gone for good.
    # The remaining tables go by the actor's number. A listener is kept until its order has been
    # answered, so that a failure is known before callers notice it. That of a restartable actor
    # is kept for longer, so that callers queue up on it while the process restarts.
    listeners: dict[int, socket.socket] = field(default_factory=dict)
    unanswered: set[int] = field(default_factory=set)
    restartable: dict[int, _Restartable] = field(default_factory=dict)
    stop_by: float = math.inf  # After stop(), calls have until this time to finish.
    is_told_to_exit: bool = False

    def drop_actor(self, number: int) -> None:
        self.unanswered.discard(number)
        self.restartable.pop(number, None)
        if listener := self.listeners.pop(number, None):
            listener.close()

    def drop_process(self) -> None:
        if self.orders is not None:
            self.orders.close()
        self.orders = None
        self.unanswered.clear()

    def close(self) -> None:
        self.drop_process()
        for number in list(self.listeners):
            self.drop_actor(number)


class ProcessMeshManager:
    def __init__(self, shape: Shape, env: Mapping[str, str] | None) -> None:
        self.id = secrets.token_hex(12)
        self.ranks = range(shape.size())
        self._shape = shape
        self._lock = threading.RLock()  # It guards the members, the stops and the actors' count.
        self._members = [_Member(rank) for rank in self.ranks]
        self._stops: list[tuple[Sequence[int], Promise]] = []
        self._actors = 0
        self._closed = False
        self._statuses = state.exit_statuses[self.id] = ExitStatuses()
        self._client = client()
        fork_server = functools.partial(ForkServer, "mesh.actor._supervision.process")
        with naming_descriptor_limit("start the processes"):
            self._supervisor = Supervisor(shape.size(), fork_server, env)
            self._output = self._supervisor.output
            try:
                for member in self._members:
                    self._start(member)
                self.started = self.spawn(shape, self.ranks, AGENT, (Agent,), {}, math.inf)[1]
            except BaseException:
                self._close()
                raise
        self._client.before_results.append(self._output.relay)
        if not state.managers:
            atexit.unregister(_stop_all)
            atexit.register(_stop_all)
        state.managers.add(self)
        threading.Thread(target=self._watch, name="mesh-supervisor", daemon=True).start()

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
        if self._is_inherited():
            raise MeshError(f"cannot spawn {name!r}: these processes belong to the parent process")
        with self._lock, naming_descriptor_limit(f"spawn {name!r}"):
            if any(self._members[rank].stop_by < math.inf for rank in ranks):
                raise MeshError(f"cannot spawn {name!r}: these processes have been stopped")
            number = self._actors
            addresses = [Address(self.id, rank, number, name) for rank in ranks]
            envelope = make_envelope("__init__", shape, addresses, together=name != AGENT)
            again = make_envelope("__init__", shape, addresses, together=False)
            body = write_arguments(name, envelope, args, kwargs)
            self._actors += 1
            living = [(self._members[a.rank], a) for a in addresses if self._members[a.rank].orders]
            try:
                for member, address in living:
                    self._read_answers(member)
                    # Callers can connect and send from now on, even before the process exists.
                    member.listeners[number] = listener = sockets.listen(address.socket_name)
                    state.private_sockets.add(listener)
                    if max_restarts:
                        member.restartable[number] = _Restartable(
                            address, again, body, max_restarts
                        )
                for member, address in living:
                    self._order(member, address)
                call = Call("__init__", addresses)
                self._client.send(call, CONSTRUCT, envelope, body)
            except BaseException:
                for member, _ in living:
                    member.drop_actor(number)
                raise
            finally:
                self._supervisor.wake()
            return addresses, call

    def stop(self, ranks: Sequence[int], patience: float | None = None) -> Promise:
        """Ends these ranks once this process's calls have finished, or after `patience` seconds."""
        patience = state.settings.linger if patience is None else patience
        promise = Promise("the processes to stop")
        if self._is_inherited():
            promise.complete()
            return promise
        with self._lock:
            if self._closed:
                promise.complete()
                return promise
            now = time.monotonic()
            for member in (self._members[rank] for rank in ranks):
                member.stop_by = min(member.stop_by, now + patience)
            if not patience:
                self._supervisor.kill_after(0, ranks)
            self._stops.append((ranks, promise))
            self._supervisor.wake()
        return promise

    def _is_inherited(self) -> bool:
        """A forked child has a copy of this object, but the processes are its parent's."""
        return self._client is not state.client

    def _start(self, member: _Member) -> None:
        member.orders, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        state.private_sockets.add(member.orders)
        with theirs:
            member.orders.settimeout(None)
            self._supervisor.start(member.rank, [theirs.fileno()])

    def _order(self, member: _Member, address: Address) -> None:
        assert member.orders is not None
        member.unanswered.add(address.number)
        send_order(member.orders, address, self._shape, member.listeners[address.number])

    def _read_answers(self, member: _Member) -> None:
        if member.orders is None or not member.unanswered:
            return
        for number, failure in receive_answers(member.orders):
            member.unanswered.discard(number)
            if failure is not None:
                self._statuses.note_start_failure(member.rank, number, failure)
            if failure is not None or number not in member.restartable:
                member.drop_actor(number)

    def _watch(self) -> None:
        try:
            while any(member.orders for member in self._members):
                exits = self._supervisor.wait(self._seconds_to_next_look())
                with self._lock:
                    for member in self._members:
                        self._read_answers(member)
                    for ended in exits:
                        self._handle_exit(self._members[ended.rank], ended.status)
                    self._stop_idle_members()
                    if any(member.orders for member in self._members):
                        self._complete_stops()
        finally:
            self._close()

    def _seconds_to_next_look(self) -> float:
        if self._lingering():
            return _LINGER_POLL_SECONDS
        return _ANSWER_POLL_SECONDS if any(m.unanswered for m in self._members) else math.inf

    def _lingering(self) -> list[_Member]:
        """Returns the members that are to stop, but have not yet been told to exit."""
        return [
            m for m in self._members if m.stop_by < math.inf and m.orders and not m.is_told_to_exit
        ]

    def _stop_idle_members(self) -> None:
        if not (lingering := self._lingering()):
            return
        # Calls on the other ranks that are stopping may still need a rank that is idle.
        calls = self._client.pending_calls(
            lambda a: (
                a.mesh == self.id and a.number > 0 and self._members[a.rank].stop_by < math.inf
            )
        )
        # After an exception the other ranks may be stuck, so such a call does not count.
        busy = any(not call.has_raised for call in calls)
        for member in lingering:
            if member.orders and (not busy or time.monotonic() >= member.stop_by):
                member.is_told_to_exit = True
                member.orders.shutdown(socket.SHUT_WR)
                can_exit = self._supervisor.has_started(member.rank) and not busy
                self._supervisor.kill_after(_EXIT_SECONDS if can_exit else 0, [member.rank])

    def _handle_exit(self, member: _Member, status: int) -> None:
        """Restarts the process if one of its actors has restarts left."""
        rank, stopped = member.rank, member.stop_by < math.inf
        self._supervisor.remove(rank)
        member.drop_process()
        how = "was stopped" if stopped else describe_exit(status)
        kept = [n for n, actor in member.restartable.items() if actor.restarts_left > 0]
        # The agent is always among these actors, and is no reason to restart.
        restarts = len(kept) > 1 and not stopped and self._supervisor.can_start
        self._statuses.note_exit(rank, how, is_final=not restarts)
        if not stopped:
            then = "is being restarted" if restarts else "stays down"
            print(f"mesh: the process of rank {rank} {how}, and {then}", file=sys.stderr)
        if restarts:
            for number in member.listeners.keys() - kept:
                member.drop_actor(number)
            try:
                return self._restart(member)
            except MeshError as error:
                self._statuses.note_exit(rank, f"{how}, and its script {error}", is_final=True)
                print(f"mesh: rank {rank} stays down, since the script {error}", file=sys.stderr)
                self._supervisor.remove(rank)
        member.close()
        self._supervisor.mark_ended(rank)

    def _restart(self, member: _Member) -> None:
        with naming_descriptor_limit("restart the process"):
            self._start(member)
            # The agent's constructor follows all orders, so the agent knows which actors exist.
            for actor in list(member.restartable.values()):
                actor.restarts_left -= 1
                self._read_answers(member)  # The process stops reading once its answers back up.
                self._order(member, actor.address)
        for actor in member.restartable.values():
            call = Call("__init__", [actor.address])
            self._client.send(call, CONSTRUCT, actor.envelope, actor.body)

    def _complete_stops(self) -> None:
        for ranks, promise in list(self._stops):
            if not any(self._members[rank].orders for rank in ranks):
                self._read_last_replies(set(ranks))
                self._stops.remove((ranks, promise))
                promise.complete()

    def _read_last_replies(self, ranks: set[int]) -> None:
        def are_all_read() -> bool:
            return not self._client.pending_calls(lambda a: a.mesh == self.id and a.rank in ranks)

        self._client.wait(are_all_read, 0.5)
        self._client.rpc.catch_up()  # This frees the connections that had no calls.

    def _close(self) -> None:
        with self._lock:
            self._closed = True
            with suppress(ValueError):
                self._client.before_results.remove(self._output.relay)
            try:
                self._supervisor.close()
            finally:
                for member in self._members:
                    member.close()
                self._complete_stops()
                state.managers.discard(self)


def _stop_all() -> None:
    state.deaths_are_expected = has_crashed()
    patience = 0 if has_crashed() else None
    stops = [manager.stop(manager.ranks, patience) for manager in list(state.managers)]
    with suppress(KeyboardInterrupt):  # The parent-death pipes then kill the processes.
        for stop in stops:
            stop.get()
