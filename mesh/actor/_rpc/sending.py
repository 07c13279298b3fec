"""Takes a snapshot of a call's arguments, and sends it to the actors of one handle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mesh.actor._rpc.address import Address
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.client import client
from mesh.actor._rpc.messages import CONSTRUCT, is_plain, is_small, split, write_pieces
from mesh.actor._rpc.replies import await_room, unpicklable
from mesh.actor._rpc.staging import Staged, shares_a_remote_host


class Receivers:
    """What all calls on the same actors have in common."""

    def __init__(self, addresses: Sequence[Address]) -> None:
        self.addresses = addresses
        self.routes = [address.route for address in addresses]
        self._is_remote = any(address.gateway for address in addresses)
        self._shares_host = shares_a_remote_host(addresses)

    def send(self, call: Call, kind: int, envelope: bytes, args: Any, kwargs: Any) -> None:
        """Waits while a mailbox is full, except for a constructor."""
        try:
            plain = is_plain(args) and (not kwargs or is_plain(kwargs.values()))
            pickled, parts = pieces = split((args, kwargs), plain)
        except (RuntimeError, MemoryError):
            raise
        except Exception as error:
            raise unpicklable(
                call.addresses[0].name if kind == CONSTRUCT else call.method, error
            ) from error
        if self._shares_host and not is_small(pickled, parts):
            return self._send_staged(call, kind, envelope, Staged(self.addresses, pieces))
        body = write_pieces(pickled, parts, len(envelope), self._is_remote)
        is_constructor = kind == CONSTRUCT
        is_full = client().rpc.send(call, self.routes, is_constructor, kind, envelope, *body)
        if is_full and not is_constructor:
            await_room(call)

    def _send_staged(self, call: Call, kind: int, envelope: bytes, staged: Staged) -> None:
        try:
            is_full = client().send(call, kind, envelope, staged.body)
        except BaseException:
            if not call.number:
                staged.discard()
            raise
        staged.follow(call)
        if kind != CONSTRUCT and (is_full or staged.is_full()):
            await_room(call, staged.is_full)
