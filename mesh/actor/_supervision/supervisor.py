"""Starts the processes of one mesh, passes their output on, restarts them and stops them."""

from __future__ import annotations

import atexit
import logging
import math
import os
import pickle
import secrets
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from mesh._errors import MeshError
from mesh._launch.environment import JobEnvironment
from mesh._launch.nursery import Forked, Nursery
from mesh._launch.output import Output
from mesh._launch.process import close_private, describe_exit, keep_from_forks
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

_EXIT_SECONDS = 3.0  # For a process that has been told to stop.


@dataclass
class _Restartable:
    """All that it takes to build an actor again."""

    address: Address
    listener: int  # Callers queue up here while the process is away.
    envelope: bytes
    body: Body
    restarts_left: float


@dataclass
class _Member:
    child: Forked
    orders: int | None  # Closing it tells the process to stop.
    restartable: list[_Restartable] = field(default_factory=list)
    stop_by: float = math.inf  # Until then, calls may finish.
    kill_at: float = math.inf
    gone: bool = False


_supervisors: set[Supervisor] = set()
os.register_at_fork(after_in_child=_supervisors.clear)


class Supervisor:
    def __init__(self, shape: Shape, env: Mapping[str, str] | None) -> None:
        self.id = secrets.token_hex(12)
        self._shape = shape
        self._lock = threading.RLock()
        self._ends: dict[int, tuple[float, str]] = {}  # When and how each rank's process last did.
        self._stops: list[tuple[Sequence[int], Promise]] = []
        self._actors = 0
        self._closed = False
        self._environment = JobEnvironment(shape.size(), env)
        self._nursery = Nursery(self._environment.of_rank(0), "mesh.actor._supervision.process")
        self._output = Output()
        self._wake = os.eventfd(0, os.EFD_CLOEXEC)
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
        if not _supervisors:
            atexit.unregister(_stop_all)
            atexit.register(_stop_all)
        _supervisors.add(self)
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
        """The first of `args` is the class."""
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
        """This process's calls get `patience` to finish. With none, the processes are killed."""
        patience = shelf().settings.linger if patience is None else patience
        promise = Promise("the processes to stop")
        with self._lock:
            if self._closed or self not in _supervisors:
                promise.settle()
                return promise
            now = time.monotonic()
            for member in (self._members[rank] for rank in ranks):
                member.stop_by = min(member.stop_by, now + patience)
                member.kill_at = member.kill_at if patience else now
            self._stops.append((ranks, promise))
            os.eventfd_write(self._wake, 1)
        return promise

    def _start(self, rank: int) -> _Member:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours, theirs:
            theirs.settimeout(None)
            child = self._nursery.start(self._environment.of_rank(rank), [theirs.fileno()])
            self._output.add(child)
            return _Member(child, keep_from_forks(ours.detach()))

    def _order(self, member: _Member, address: Address, listener: int) -> None:
        if member.orders is None:
            return
        root = logging.getLogger()
        order = (address, self._shape, sys.path, sys.argv, root.level if root.handlers else None)
        with socket.socket(fileno=os.dup(member.orders)) as orders, suppress(ConnectionError):
            orders.settimeout(None)
            socket.send_fds(orders, [pickle.dumps(order)], [listener], socket.MSG_NOSIGNAL)

    def _watch(self) -> None:
        events = select.poll()
        for file in (self._output.fileno(), self._nursery.fileno(), self._wake):
            events.register(file, select.POLLIN)
        try:
            while not all(member.gone for member in self._members):
                ready = dict(events.poll(5 if self._stops else None))
                if self._wake in ready:
                    os.eventfd_read(self._wake)
                if self._output.relay() and len(ready) == 1 and not self._stops:
                    continue
                with self._lock:
                    self._nursery.take_news()
                    for rank, member in enumerate(self._members):
                        if not member.gone:
                            self._look_after(rank, member)
                    self._settle_stops(last=False)
        finally:
            self._close()

    def _look_after(self, rank: int, member: _Member) -> None:
        if (status := member.child.status) is not None:
            return self._bury(rank, member, status)
        now = time.monotonic()
        if now >= member.kill_at:
            member.child.signal(signal.SIGKILL)
        elif member.stop_by < math.inf and member.orders is not None:
            # Calls on the other ranks may still need this one.
            stopping = {i for i, other in enumerate(self._members) if other.stop_by < math.inf}
            busy = client().has_undone_calls(
                lambda a: a.mesh == self.id and a.rank in stopping and a.number != 0
            )
            if not busy or now >= member.stop_by:
                self._dismiss(member)
                member.kill_at = now + _EXIT_SECONDS if member.child.pid and not busy else now

    def _dismiss(self, member: _Member) -> None:
        if member.orders is not None:
            close_private(member.orders)
        member.orders = None

    def _bury(self, rank: int, member: _Member, status: int) -> None:
        stopped = member.stop_by < math.inf
        self._output.remove(member.child)
        member.child.close()
        self._dismiss(member)
        how = "was stopped" if stopped else describe_exit(status)
        actors = [actor for actor in member.restartable if actor.restarts_left > 0]
        restarts = len(actors) > 1 and not stopped and self._nursery.is_open  # One is the agent.
        self._ends[rank] = (time.monotonic(), how)
        for actor in member.restartable:
            if not restarts or actor.restarts_left == 0:
                close_private(actor.listener)
        member.restartable, member.gone = [], True
        if not stopped:
            then = "is being restarted" if restarts else "stays down"
            print(f"mesh: the process of rank {rank} {how}, and {then}", file=sys.stderr)
        if not restarts:
            return self._environment.note_end(rank)
        member = self._members[rank] = self._start(rank)
        member.restartable = actors
        for actor in actors:
            actor.restarts_left -= 1
            self._order(member, actor.address, actor.listener)
            call = Call("__init__", [actor.address])
            client().send(call, CONSTRUCT, actor.envelope, actor.body, alone=True)

    def _tell_end(self, rank: int, noticed: float) -> str:
        # The connection closes a moment before the forker can report the status.
        while True:
            when, how = self._ends.get(rank, (-math.inf, "has died"))
            is_news = when > noticed - 1 or self._members[rank].gone
            if (
                is_news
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
            self._output.close()
            self._nursery.close()
            for member in self._members:
                self._dismiss(member)
                while member.restartable:
                    close_private(member.restartable.pop().listener)
            self._environment.close()
            os.close(self._wake)
            self._settle_stops(last=True)
            _supervisors.discard(self)


def _stop_all() -> None:
    Call.deaths_are_expected = has_crashed()
    patience = 0 if has_crashed() else None
    stops = [s.stop(range(s._shape.size()), patience) for s in list(_supervisors)]
    with suppress(KeyboardInterrupt):  # Then the leashes do it.
        for stop in stops:
            stop.get()
