"""One call as the actor that runs it sees it, and its one answer."""

from __future__ import annotations

import sys
from typing import NamedTuple

from mesh._native import C
from mesh.actor._rpc.messages import BROADCAST, FAILURE, PRINTED, RESULT, Body, write_body
from mesh.actor._rpc.outcomes import write_failure, write_result
from mesh.actor._rpc.scopes import CallScope
from mesh.actor._shape import Point
from mesh.actor._state import state
from mesh.actor._supervision.cancellation import Participants

NO_RESULT = write_body(None, plain=True)

Key = tuple[int, int]  # A call is known by its caller's token and its number.


class Envelope(NamedTuple):
    method: str
    point: Point
    participants: Participants | None  # A call on one rank has none.


class Request:
    __slots__ = ("_is_for_agent", "_unanswered", "envelope", "has_port", "key", "kind", "scope")

    def __init__(
        self,
        connection: C.RpcConnection,
        kind: int,
        key: Key,
        envelope: Envelope,
        scope: CallScope | None,
        is_for_agent: bool,
    ) -> None:
        self._is_for_agent = is_for_agent
        self.kind = kind
        self.key = key
        self.envelope = envelope
        self.scope = scope
        self.has_port = False  # Then the endpoint's return is not its answer.
        # A port may answer from any thread. Only the one that takes the connection from here does.
        self._unanswered = [connection]

    def answer(self, rpc: C.RpcServer, result: object) -> bool:
        """Raises if the result cannot be sent. Returns whether the server must be polled later."""
        if result is None or self.kind == BROADCAST:
            return self._send(rpc, RESULT, NO_RESULT)
        return self._send(rpc, RESULT, write_result(result, self._is_remote()))

    def fail(self, rpc: C.RpcServer, error: BaseException) -> tuple[bool, str, str]:
        """Returns the same, with the error's summary and its traceback."""
        summary, trace, body = write_failure(error, self._is_remote())
        if not self._unanswered:
            print(
                f"mesh: {self.envelope.method} raised after its answer:\n{trace}", file=sys.stderr
            )
        return self._send(rpc, FAILURE, body), summary, trace

    @property
    def is_answered(self) -> bool:
        return not self._unanswered

    def _is_remote(self) -> bool:
        connections = self._unanswered[:]
        return bool(connections) and connections[0].is_remote

    def _send(self, rpc: C.RpcServer, kind: int, body: Body) -> bool:
        try:
            connection = self._unanswered.pop()
        except IndexError:
            return False
        if state.has_printed and not self._is_for_agent:
            state.has_printed = False
            kind += PRINTED
        return rpc.reply(connection, self.key[1], kind, *body)
