"""A process's calls to actors.

Whichever thread waits reads everybody's replies. A background thread does that for `await`, and for
calls that nobody waits for. The steps that Ctrl-C must not split are in csrc/python/rpc_client.h.
"""

from __future__ import annotations

import math
import pickle
import secrets
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

from mesh._errors import MeshError
from mesh._native import C
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.messages import (
    BROADCAST,
    CALL,
    CANCEL,
    CONSTRUCT,
    FAILURE,
    PICKLE,
    PRINTED,
    Body,
    CancelNotice,
    make_envelope,
    read_body,
    write_body,
)
from mesh.actor._rpc.waits import Wait
from mesh.actor._shape import Shape
from mesh.actor._state import state

_TICK = 0.25  # A sleeping wait wakes at this interval, for the diagnosis of long waits.


class Client:
    # Each client starts with these as its `on_tick`. They come from modules that import this one.
    standard_ticks: ClassVar[list[Callable[[], None]]] = []

    def __init__(self) -> None:
        self.token = secrets.randbits(64)
        self.rpc = C.RpcClient(self.token, self._on_reply, self._on_loss, self._after_failures)
        self.rpc.buffer_limit = state.settings.buffer_limit
        self.rpc.set_key(state.key)
        # _supervision/rejoin.py keeps these. The second has each mesh's latest attempt.
        self.known_connections: dict[Address, int] = {}
        self.rejoins: dict[str, Call] = {}
        self.hosts_with_output: set[str] = set()  # A reply from each may have overtaken a print.
        self.on_tick = [self._forget_ended_waits, *self.standard_ticks]
        self.before_results: list[Callable[[], object]] = []
        self.awaiters: set[Wait] = set()  # These coroutines need the background thread at once.
        self._failed_broadcasts: list[Call] = []
        self._next_tick = 0.0
        threading.Thread(target=self._read_in_background, name="mesh-calls", daemon=True).start()

    def send(self, call: Call, kind: int, envelope: bytes, body: Body) -> bool:
        """Sends to all of the call's actors or to none. Returns whether a mailbox is full now."""
        routes = [address.route for address in call.addresses]
        return self.rpc.send(call, routes, kind == CONSTRUCT, kind, envelope, *body)

    def withdraw(self, call: Call) -> Call:
        """Asks the agents to keep the call from starting, or to cancel it if it runs."""
        awaited = call.awaited()
        asking = Call("withdraw", [address.agent for address in awaited])
        if not awaited:
            return Call.finished()
        envelope = make_envelope("withdraw", Shape((), ()), [], together=False)
        body = write_body(((awaited[0].number, self.token, call.number), {}), plain=True)
        self.send(asking, CALL, envelope, body)
        return asking

    def load_of(self, address: Address) -> float:
        """Returns how many of this process's calls the actor has not answered."""
        statuses = state.exit_statuses.get(address.mesh)
        if statuses and (statuses.is_final(address.rank) or statuses.actor_end(address)):
            return math.inf
        count = self.rpc.count_pending(address.route)
        return math.inf if count < 0 else count

    def pending_calls(self, chosen: Callable[[Address], bool]) -> list[Call]:
        """Returns the calls that one of the chosen actors has yet to answer."""
        return [call for call, index in self.rpc.list_pending() if chosen(call.addresses[index])]

    def wait(self, ready: Callable[[], bool], seconds: float, nap: float = _TICK) -> bool:
        """Reads replies until ready(), which is asked at least every `nap` seconds."""
        deadline = time.monotonic() + seconds
        while True:
            remaining = max(0.0, deadline - time.monotonic())
            if self.rpc.wait(ready, min(nap, remaining)):
                return True
            self._tick()
            if remaining == 0:
                return ready()

    def _tick(self) -> None:
        if (now := time.monotonic()) > self._next_tick:
            self._next_tick = now + _TICK
            for tick in self.on_tick:
                tick()

    def _forget_ended_waits(self) -> None:
        """Ctrl-C can keep a wait from removing itself."""
        for wait in [*state.waits, *self.awaiters]:
            if not wait.call.awaited():
                state.waits.discard(wait)
                self.awaiters.discard(wait)

    def _read_in_background(self) -> None:
        while True:
            self.rpc.await_unattended_calls(bool(self.awaiters))
            try:
                self.rpc.wait(lambda: False, _TICK)
                self._tick()
            except Exception:  # Every later `await` depends on this thread.
                with suppress(OSError, ValueError):
                    traceback.print_exc()
                time.sleep(_TICK)

    def _on_reply(
        self,
        call: Call,
        index: int,
        number: int,
        connection: C.RpcConnection,
        kind: int,
        form: int,
        body: bytes,
    ) -> bool:
        if kind >= PRINTED:
            self.hosts_with_output.add(call.addresses[index].host)
            kind -= PRINTED
        if kind == FAILURE and call.size > 1 and not (call.has_raised or call.is_for_agents):
            self._cancel_in_order(call, number, call.addresses[index])
        try:
            pieces = read_body(form, body, connection, call.gpu)
            call.note_raised(index, pieces) if kind == FAILURE else call.answer(index, pieces)
        except Exception as error:
            call.note_unreadable(index, error)
        if call.failures and call.is_broadcast:
            self._failed_broadcasts.append(call)
        return bool(call.failures)

    def _cancel_in_order(self, call: Call, number: int, failed: Address) -> None:
        """Puts the news into the actors' mailboxes, ahead of whatever this process calls next.

        Otherwise a rank that has already returned could begin that call before its agent hears,
        and exchange messages with the call that has failed.
        """
        ranks = [address.rank for address in call.addresses]
        reason = f"raised in {call.method}"
        notice = CancelNotice(
            self.token, number, failed.number, call.method, ranks, failed.rank, reason
        )
        others = Call("cancel", [address for address in call.addresses if address != failed])
        others.seen = others.has_raised = True  # Nobody waits for these answers.
        with suppress(MeshError):  # The agents still tell each other.
            self.send(others, CANCEL, b"", (PICKLE, pickle.dumps(notice), None, 0))

    def _on_loss(self, call: Call, index: int, number: int, how: str) -> None:
        cause = call.note_loss(index, how)
        if call.is_broadcast:
            self._failed_broadcasts.append(call)
        if call.size == 1 or call.is_for_agents or call.has_raised or how == "unreachable":
            return
        # If the process lives on without the actor, the other ranks would wait for it for ever.
        missed, ranks = call.addresses[index], [address.rank for address in call.addresses]
        reason = f"could not be given the call of {call.method}: {cause or ''}"
        notice = CancelNotice(
            self.token, number, missed.number, call.method, ranks, missed.rank, reason
        )
        body = write_body(((notice,), {}), plain=True)
        method = "cancel" if cause else "cancel_if_ended"
        envelope = make_envelope(method, Shape((), ()), [], together=False)
        for address in call.addresses if cause else [missed]:
            with suppress(MeshError):  # One agent is enough, since it tells the others.
                self.send(Call(method, [address.agent]), BROADCAST, envelope, body)

    def _after_failures(self) -> None:
        with suppress(IndexError):
            while True:
                self._failed_broadcasts.pop().report()


def client() -> Client:
    if state.client is None:
        with state.client_lock:
            state.client = state.client or Client()
    return state.client
