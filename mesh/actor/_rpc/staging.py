"""Sends the large arguments of a call on many actors across the network once for each host.

They go to the agent beside each host's gateway, which puts them into shared memory. The call itself
then carries only a ticket, for which each actor asks that agent.
"""

from __future__ import annotations

import pickle
import secrets
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mesh._runtime.pickling import Part, Portable
from mesh.actor._rpc.address import Address, agent_of_host
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.client import client
from mesh.actor._rpc.messages import PICKLE, Body, Written, write_body
from mesh.actor._rpc.requests import run_in, run_in_all, tell_all
from mesh.actor._state import state


@dataclass
class Stored:
    """One call's arguments, on a host of its actors."""

    mesh: str
    sender: int
    body: Body
    readers: int  # This many have yet to fetch it.


def shares_a_remote_host(addresses: Sequence[Address]) -> bool:
    remote = [address.host for address in addresses if address.gateway]
    return len(set(remote)) < len(remote)


class Staged:
    """The caller's side."""

    def __init__(self, addresses: Sequence[Address], arguments: tuple[bytes, list[Part]]) -> None:
        """Returns once all living hosts have the arguments."""
        readers = Counter(address.host for address in addresses)
        self._stores = [agent_of_host(host) for host in readers]
        self._ticket = secrets.token_hex(8)
        sender, mesh = client().token, addresses[0].mesh
        try:
            held = run_in_all(
                self._stores, _store, self._ticket, mesh, sender, readers, Portable.of(arguments)
            ).get()
        except BaseException:
            self.discard()
            raise
        self._was_full = any(held)
        # The hosts of a job each know their own store, so a call on several need not list them.
        store = self._stores[0] if len(self._stores) == 1 else None
        self.body: Body = (PICKLE, pickle.dumps(_Ticket(self._ticket, store)), None, 0)

    def follow(self, call: Call) -> None:
        """An actor that has died never fetches, so the arguments are dropped after a failure."""

        def on_answer() -> None:
            if len(call.answers) == call.size:
                with suppress(ValueError):  # This function refers to the call.
                    call.callbacks.remove(on_answer)
                if call.failures:
                    self.discard()

        call.callbacks.append(on_answer)
        on_answer()

    def discard(self) -> None:
        tell_all(self._stores, _discard, self._ticket)

    def is_full(self) -> bool:
        """Whether a host holds more of this process's arguments than a mailbox may."""
        if self._was_full:
            self._was_full = any(run_in_all(self._stores, _is_full, client().token).get())
        return self._was_full


def discard_for(mesh: str) -> None:
    """Drops what callers that have died may have left for a mesh that has ended."""
    for ticket, stored in list(state.staged.items()):
        if stored.mesh == mesh:
            _discard(ticket)


class _Ticket:
    """It unpickles as the arguments."""

    def __init__(self, ticket: str, store: Address | None) -> None:
        self._arguments = (ticket, store)

    def __reduce__(self) -> tuple[Any, ...]:
        return _redeem, self._arguments


def _redeem(ticket: str, store: Address | None) -> Any:
    return run_in(store or agent_of_host(state.host), _fetch, ticket).get().load()


def _store(ticket: str, mesh: str, sender: int, readers: dict[str, int], value: Portable) -> bool:
    state.staged[ticket] = Stored(mesh, sender, write_body(value, plain=False), readers[state.host])
    return _is_full(sender)


def _is_full(sender: int) -> bool:
    sizes = [stored.body[3] for stored in list(state.staged.values()) if stored.sender == sender]
    return len(sizes) > 1 and sum(sizes) > state.settings.buffer_limit


def _fetch(ticket: str) -> Written:
    stored = state.staged[ticket]
    stored.readers -= 1
    if stored.readers == 0:
        _discard(ticket)
    return Written(stored.body)


def _discard(ticket: str) -> None:
    state.staged.pop(ticket, None)
