"""Decides which actors the processes of one mesh build, and when they restart or stop.

The Supervisor of mesh/_launch carries that out. Each process reads orders from a socket. An order
tells it to serve a new actor, and the end of the orders tells it to exit.
"""

from __future__ import annotations

import atexit
import functools
import logging
import math
import os
import pickle
import secrets
import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from mesh._errors import MeshError
from mesh._launch.fork_server import ForkServer
from mesh._launch.process import close_private, describe_exit, keep_from_forks
from mesh._launch.supervisor import Supervisor
from mesh._runtime.world import has_crashed
from mesh.actor._future import Promise
from mesh.actor._rpc.call import Call, coroners
from mesh.actor._rpc.client import client
from mesh.actor._rpc.connection import AGENT, Address, listen
from mesh.actor._rpc.handle import make_envelope
from mesh.actor._rpc.messages import CONSTRUCT, Body, shelf
from mesh.actor._rpc.replies import write_arguments
from mesh.actor._shape import Shape
from mesh.actor._supervision.agent import Agent

# A process whose orders have ended is killed if it has not exited after this long.
_EXIT_SECONDS = 3.0
# While a stop waits for calls to finish, they are checked at this interval.
_LINGER_POLL_SECONDS = 0.005


@dataclass
class _Restartable:
    """All that it takes to build an actor again."""

    address: Address
    listener: int  # Callers queue up on this socket while the process restarts.
    envelope: bytes
    body: Body
    restarts_left: float


@dataclass
class _Member:
    """The current process of one rank."""

    orders: int | None  # Closing this socket tells the process to exit.
    restartable: list[_Restartable] = field(default_factory=list)
    stop_by: float = math.inf  # After stop(), calls have until this time to finish.
    gone: bool = False


_managers: set[ProcessMeshManager] = set()
os.register_at_fork(after_in_child=_managers.clear)


class ProcessMeshManager:
    def __init__(self, shape: Shape, env: Mapping[str, str] | None) -> None:
        self.id = secrets.token_hex(12)
        self._shape = shape
        self._lock = threading.RLock()
        # This holds, by rank, when and how its process last ended.
        self._ends: dict[int, tuple[float, str]] = {}
        self._stops: list[tuple[Sequence[int], Promise]] = []
        self._actors = 0
        self._closed = False
        fork_server = functools.partial(ForkServer, "mesh.actor._supervision.process")
        self._supervisor = Supervisor(shape.size(), fork_server, env)
        self._output = self._supervisor.output
        self._members: list[_Member] = []
        try:
            for rank in range(shape.size()):
                self._members.append(self._start(rank))
            self.started = self.spawn(shape, range(shape.size()), AGENT, (Agent,), {}, math.inf)[1]
        except BaseException:
            self._close()
            raise
        coroners[self.id] = self._tell_end
        client().before_results.append(self._output.relay)
        if not _managers:
            atexit.unregister(_stop_all)
            atexit.register(_stop_all)
        _managers.add(self)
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
        with self._lock:
            if any(self._members[rank].stop_by < math.inf for rank in ranks):
                raise MeshError(f"cannot spawn {name!r}: these processes have been stopped")
            addresses = [Address(self.id, rank, self._actors, name) for rank in ranks]
            envelope = make_envelope("__init__", shape, addresses, together=name != AGENT)
            body = write_arguments(name, envelope, args, kwargs)
            self._actors += 1
            again = make_envelope("__init__", shape, addresses, together=False)
            for address in addresses:
                member, listener = self._members[address.rank], keep_from_forks(listen(address))
                self._order(member, address, listener)
                if max_restarts and not member.gone:
                    member.restartable.append(
                        _Restartable(address, listener, again, body, max_restarts)
                    )
                else:
                    close_private(listener)
            call = Call("__init__", addresses)
            client().send(call, CONSTRUCT, envelope, body, alone=True)
            return addresses, call

    def stop(self, ranks: Sequence[int], patience: float | None = None) -> Promise:
        """Ends these ranks once this process's calls have finished, or after `patience` seconds."""
        patience = shelf().settings.linger if patience is None else patience
        promise = Promise("the processes to stop")
        with self._lock:
            if self._closed or self not in _managers:
                promise.settle()
                return promise
            now = time.monotonic()
            for member in (self._members[rank] for rank in ranks):
                member.stop_by = min(member.stop_by, now + patience)
            if not patience:
                self._supervisor.kill_after(0, ranks)
            self._stops.append((ranks, promise))
            self._supervisor.wake()
        return promise

    def _start(self, rank: int) -> _Member:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours, theirs:
            theirs.settimeout(None)
            self._supervisor.start(rank, [theirs.fileno()])
            return _Member(keep_from_forks(ours.detach()))

    def _order(self, member: _Member, address: Address, listener: int) -> None:
        if member.orders is None:
            return
        root = logging.getLogger()
        order = (address, self._shape, sys.path, sys.argv, root.level if root.handlers else None)
        with socket.socket(fileno=os.dup(member.orders)) as orders, suppress(ConnectionError):
            orders.settimeout(None)
            socket.send_fds(orders, [pickle.dumps(order)], [listener], socket.MSG_NOSIGNAL)

    def _watch(self) -> None:
        try:
            while not all(member.gone for member in self._members):
                exits = self._supervisor.wait(
                    _LINGER_POLL_SECONDS if self._lingering_ranks() else math.inf
                )
                with self._lock:
                    for ended in exits:
                        self._handle_exit(ended.rank, self._members[ended.rank], ended.status)
                    for rank in self._lingering_ranks():
                        self._stop_if_idle(rank, self._members[rank])
                    self._settle_stops(last=False)
        finally:
            self._close()

    def _lingering_ranks(self) -> list[int]:
        """Returns the ranks that are to stop, but have not yet been told to exit."""
        return [
            rank
            for rank, member in enumerate(self._members)
            if member.stop_by < math.inf and member.orders is not None
        ]

    def _stop_if_idle(self, rank: int, member: _Member) -> None:
        # Calls on the other ranks that are stopping may still need this one.
        stopping = {i for i, other in enumerate(self._members) if other.stop_by < math.inf}
        busy = client().has_undone_calls(
            lambda a: a.mesh == self.id and a.rank in stopping and a.number != 0
        )
        if not busy or time.monotonic() >= member.stop_by:
            self._end_orders(member)
            can_exit = self._supervisor.has_started(rank) and not busy
            self._supervisor.kill_after(_EXIT_SECONDS if can_exit else 0, [rank])

    def _end_orders(self, member: _Member) -> None:
        if member.orders is not None:
            close_private(member.orders)
        member.orders = None

    def _handle_exit(self, rank: int, member: _Member, status: int) -> None:
        """Restarts the process if one of its actors has restarts left."""
        stopped = member.stop_by < math.inf
        self._supervisor.remove(rank)
        self._end_orders(member)
        how = "was stopped" if stopped else describe_exit(status)
        actors = [actor for actor in member.restartable if actor.restarts_left > 0]
        # The agent is always among these actors, and is no reason to restart.
        restarts = len(actors) > 1 and not stopped and self._supervisor.can_start
        self._ends[rank] = (time.monotonic(), how)
        for actor in member.restartable:
            if not restarts or actor.restarts_left == 0:
                close_private(actor.listener)
        member.restartable, member.gone = [], True
        if not stopped:
            then = "is being restarted" if restarts else "stays down"
            print(f"mesh: the process of rank {rank} {how}, and {then}", file=sys.stderr)
        if not restarts:
            return self._supervisor.mark_ended(rank)
        member = self._members[rank] = self._start(rank)
        member.restartable = actors
        for actor in actors:
            actor.restarts_left -= 1
            self._order(member, actor.address, actor.listener)
            call = Call("__init__", [actor.address])
            client().send(call, CONSTRUCT, actor.envelope, actor.body, alone=True)

    def _tell_end(self, rank: int, noticed: float) -> str:
        # The connection closes a moment before the fork server can report the status.
        while True:
            when, how = self._ends.get(rank, (-math.inf, "has died"))
            is_recent = when > noticed - 1 or self._members[rank].gone
            if (
                is_recent
                or time.monotonic() > noticed + 0.3
                or threading.current_thread().name == "mesh-supervisor"
            ):
                return how
            time.sleep(0.002)

    def _settle_stops(self, last: bool) -> None:
        if not self._stops or (not last and all(member.gone for member in self._members)):
            return
        for entry in list(self._stops):
            if last or all(self._members[rank].gone for rank in entry[0]):
                client().sweep()
                self._stops.remove(entry)
                entry[1].settle()

    def _close(self) -> None:
        with self._lock:
            self._closed = True
            with suppress(ValueError):
                client().before_results.remove(self._output.relay)
            self._supervisor.close()
            for member in self._members:
                self._end_orders(member)
                while member.restartable:
                    close_private(member.restartable.pop().listener)
            self._settle_stops(last=True)
            _managers.discard(self)


def _stop_all() -> None:
    Call.deaths_are_expected = has_crashed()
    patience = 0 if has_crashed() else None
    stops = [s.stop(range(s._shape.size()), patience) for s in list(_managers)]
    with suppress(KeyboardInterrupt):  # The parent-death pipes then kill the processes.
        for stop in stops:
            stop.get()
