"""Decides which actors the processes of one mesh build, and when they stop."""

from __future__ import annotations

import math
import secrets
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from mesh._errors import MeshError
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
from mesh.actor._supervision.failures import tell_supervisor
from mesh.actor._supervision.own_process import own_process
from mesh.actor._supervision.processes import (
    ActorEnded,
    Event,
    MeshPlan,
    OnEvent,
    ProcessEnded,
    Processes,
    Spawn,
)
from mesh.actor._supervision.rejoin import list_connections
from mesh.actor._supervision.spawning import construct, note_supervisor, stop_at_exit

# While a stop waits for calls to finish, they are checked at this interval.
_LINGER_POLL_SECONDS = 0.005

StartProcesses = Callable[[MeshPlan, OnEvent, "threading.RLock"], Processes]


class ProcessMeshManager:
    """It implements Manager, in the process that has started the mesh."""

    def __init__(
        self,
        name: str,
        shape: Shape,
        hosts: Sequence[str],
        start: StartProcesses,
        bootstrap: Callable[[], object] | None,
    ) -> None:
        self.id = secrets.token_hex(12)
        self.ranks = range(shape.size())
        self.plan = MeshPlan(self.id, shape, hosts)
        self._lock = threading.RLock()  # It guards the tables below.
        self.living = set(self.ranks)  # The others are gone for good.
        self._actors: list[tuple[str, set[int]]] = []  # Each has a name, and the ranks that run it.
        self._constructors: dict[int, tuple[bytes, Body]] = {}  # These are kept for restarts.
        self._stop_by: dict[int, float] = {}  # After stop(), calls have until this time to finish.
        self._told_to_exit: set[int] = set()
        self._stops: list[tuple[Sequence[int], Promise]] = []
        self._closed = False
        self._statuses = state.exit_statuses[self.id] = ExitStatuses()
        self._client = client()
        if state.root is None:
            own_process()  # The new processes come to it for controllers and for the terminal.
        note_supervisor((self.id, 0), name)
        self._processes = start(self.plan, self._on_event, self._lock)
        try:
            self.started = self.spawn(shape, self.ranks, AGENT, (Agent, bootstrap), {}, math.inf)[1]
        except BaseException:
            self._close()
            raise
        self._client.before_results.append(self._processes.relay_output)
        if not state.managers:
            stop_at_exit()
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
        self._require_own(name)
        with self._lock:
            addresses = self._number(ranks, name)
            number = addresses[0].number
            if max_restarts:
                again = make_envelope("__init__", shape, addresses, together=False)
                is_remote = any(address.gateway for address in addresses)
                body = write_arguments(name, again, args, kwargs, is_remote)
                self._constructors[number] = (again, body)
            try:
                self._processes.serve(Spawn.here(number, name, ranks, max_restarts))
                if max_restarts and number != 0 and len(ranks) > 1:
                    self._client.known_connections.update(list_connections(addresses))
                return addresses, construct(shape, addresses, args, kwargs)
            except BaseException:
                self._withdraw(number)
                raise

    def open(self, ranks: Sequence[int], name: str) -> list[Address]:
        with self._lock:
            addresses = self._number(ranks, name)
            try:
                self._processes.serve(Spawn.here(addresses[0].number, name, ranks, 0))
            except BaseException:
                self._withdraw(addresses[0].number)
                raise
            return addresses

    def stop(self, ranks: Sequence[int], patience: float | None = None) -> Promise:
        patience = state.settings.linger if patience is None else patience
        promise = Promise("the processes to stop")
        if self._is_inherited():
            promise.complete()
            return promise
        with self._lock:
            if self._closed:
                promise.complete()
                return promise
            self._processes.hold(ranks)
            deadline = time.monotonic() + patience
            for rank in ranks:
                self._stop_by[rank] = min(self._stop_by.get(rank, math.inf), deadline)
            if not patience:
                self._told_to_exit.update(ranks)
                self._processes.end(ranks, at_once=True)
            self._stops.append((ranks, promise))
            self._processes.wake()
        return promise

    def _is_inherited(self) -> bool:
        """A forked child has a copy of this object, but the processes are its parent's."""
        return self._client is not state.client

    def _require_own(self, name: str) -> None:
        if self._is_inherited():
            raise MeshError(f"cannot spawn {name!r}: these processes belong to the parent process")

    def _number(self, ranks: Sequence[int], name: str) -> list[Address]:
        if not self._stop_by.keys().isdisjoint(ranks):
            raise MeshError(f"cannot spawn {name!r}: these processes have been stopped")
        self._actors.append((name, set(ranks)))
        return [self.plan.address(rank, len(self._actors) - 1, name) for rank in ranks]

    def _withdraw(self, number: int) -> None:
        self._constructors.pop(number, None)
        self._actors[number][1].clear()
        self._processes.withdraw(number)

    def _watch(self) -> None:
        try:
            while self.living:
                self._processes.wait(_LINGER_POLL_SECONDS if self._lingering() else math.inf)
                with self._lock:
                    self._stop_idle_ranks()
                    if self.living:
                        self._complete_stops()
        finally:
            self._close()

    def _lingering(self) -> list[int]:
        """Returns the ranks that are to stop, but have not yet been told to exit."""
        return sorted(self.living.intersection(self._stop_by.copy()) - self._told_to_exit)

    def _stop_idle_ranks(self) -> None:
        if not (lingering := self._lingering()):
            return
        # Calls on the other ranks that are stopping may still need a rank that is idle.
        calls = self._client.pending_calls(
            lambda a: a.mesh == self.id and a.number > 0 and a.rank in self._stop_by
        )
        # After an exception the other ranks may be stuck, so such a call does not count.
        busy = any(not (call.has_raised or call.is_cancelled) for call in calls)
        now = time.monotonic()
        if due := [rank for rank in lingering if not busy or now >= self._stop_by[rank]]:
            self._told_to_exit.update(due)
            self._processes.end(due, at_once=busy)

    def _on_event(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, ActorEnded):
                self._on_actor_end(event)
            elif event.rank in self.living:
                self._on_process_end(event)

    def _on_actor_end(self, event: ActorEnded) -> None:
        rank, number, why, has_failed = event
        name, ranks = self._actors[number]
        ranks.discard(rank)
        if not ranks:
            self._constructors.pop(number, None)
        self._statuses.note_actor_end(rank, number, why)
        if has_failed and not tell_supervisor((self.id, number), rank, why):
            print(f"mesh: {name!r} on rank {rank} has ended, because {why}", file=sys.stderr)

    def _on_process_end(self, event: ProcessEnded) -> None:
        rank, how, restarted = event
        self._statuses.note_exit(rank, how, is_final=not restarted)
        numbers = [n for n, (_, ranks) in enumerate(self._actors) if rank in ranks]
        if rank not in self._stop_by:
            text = f"{how}, and {'is being restarted' if restarted else 'stays down'}"
            reason = f"its process {text}"
            told = [tell_supervisor((self.id, number), rank, reason) for number in numbers[1:]]
            if not (any(told) or tell_supervisor((self.id, 0), rank, reason)):
                names = ", ".join(repr(self._actors[number][0]) for number in numbers[1:9])
                running = f" (it ran {names})" if names else ""
                print(f"mesh: the process of rank {rank} {text}{running}", file=sys.stderr)
        if not restarted:
            self.living.discard(rank)
        for number in numbers:
            if number not in restarted:
                self._actors[number][1].discard(rank)
                continue
            call = Call("__init__", [self.plan.address(rank, number, self._actors[number][0])])
            try:
                self._client.send(call, CONSTRUCT, *self._constructors[number])
            except MeshError as error:
                print(f"mesh: rank {rank} stays down, since the script {error}", file=sys.stderr)
                self._statuses.note_actor_end(rank, 0, f"its process {how}, and its script {error}")
                self.stop([rank], 0)
                return

    def _complete_stops(self) -> None:
        for ranks, promise in list(self._stops):
            if self.living.isdisjoint(ranks):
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
                self._client.before_results.remove(self._processes.relay_output)
            try:
                self._processes.close()
            finally:
                self.living.clear()
                self._constructors.clear()
                self._complete_stops()
                state.managers.discard(self)
