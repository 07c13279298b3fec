"""The sending ends of channels. A value for another process travels as a call to its agent."""

from __future__ import annotations

import secrets
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from mesh._errors import MeshError
from mesh._runtime import pickling
from mesh._runtime.pickling import Portable
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.messages import BROADCAST
from mesh.actor._rpc.requests import run_in, send
from mesh.actor._state import state

Value = TypeVar("Value")

_LEAST_BYTES = 256  # Each value counts as at least this much against the limit.
_POLL_SECONDS = 0.005
_MOST_COUNTED = 1 << 14  # A process keeps count for this many receivers.


class Queue:
    """The values that have come for one receiver, each with whether it is to be raised."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(8)
        self.values: deque[tuple[Portable, bool]] = deque()
        self.callbacks: list[Callable[[], None]] = []  # These are called after each arrival.
        state.queues[self.id] = self

    def put(self, value: Portable, is_error: bool) -> None:
        self.values.append((value, is_error))
        for callback in list(self.callbacks):
            callback()


class Port(Generic[Value]):
    """Sends values to one PortReceiver, in order. It can be passed to any actor."""

    def __init__(self, agent: Address, queue: str, once: bool) -> None:
        self._agent = agent
        self._queue = queue
        self._once = once
        self._is_used = False

    def send(self, obj: Value) -> None:
        """Sends a copy. It waits only while the receiver has MESH_BUFFER_LIMIT of unread values."""
        self._send(obj, False)

    def exception(self, obj: BaseException) -> None:
        """Has the receiver raise this."""
        self._send(obj, True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Port, (self._agent, self._queue, self._once)

    def _send(self, obj: object, is_error: bool) -> None:
        if self._once and self._is_used:
            raise MeshError("this port is for one value, which has been sent")
        self._put(obj, is_error)
        self._is_used = True

    def _put(self, obj: object, is_error: bool) -> None:
        value = Portable.of(pickling.split(obj, by_value=True))
        send(BROADCAST, "run", [self._agent], (_deliver, self._queue, value, is_error))
        unchecked = state.unchecked_bytes
        if len(unchecked) > _MOST_COUNTED:
            unchecked.clear()
        unchecked[self._queue] += _weigh(value)
        if unchecked[self._queue] > (limit := state.settings.buffer_limit) // 4:
            del unchecked[self._queue]
            # In the receiver's own process, the thread that waits could be the one that reads.
            while self._queue not in state.queues and self._is_over(limit):
                time.sleep(_POLL_SECONDS)

    def _is_over(self, limit: int) -> bool:
        return bool(run_in(self._agent, _is_over, self._queue, limit).get())


class ResponsePort(Port[Value]):
    """An endpoint with explicit_response_port answers its call through this."""

    def __init__(self, agent: Address, answer: Callable[[Any, BaseException | None], None]) -> None:
        super().__init__(agent, "", once=True)
        self._answer = answer

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._queue:
            queue = Queue()
            queue.callbacks.append(lambda: self._pass_on(queue))
            self._queue = queue.id
            state.awaited_queues.add(queue)
        return super().__reduce__()

    def __del__(self) -> None:
        if not self._is_used:
            self._answer(None, MeshError("the endpoint has dropped its port without an answer"))

    def _put(self, obj: Any, is_error: bool) -> None:
        self._answer(None, obj) if is_error else self._answer(obj, None)
        if queue := state.queues.get(self._queue):
            queue.callbacks.clear()
            state.awaited_queues.discard(queue)

    def _pass_on(self, queue: Queue) -> None:
        value, is_error = queue.values.popleft()
        self._is_used = True
        try:
            obj = value.load()
        except Exception as error:
            obj, is_error = error, True
        self._put(obj, is_error)


def _weigh(value: Portable) -> int:
    return max(_LEAST_BYTES, value.count_bytes())


def _deliver(queue: str, value: Portable, is_error: bool) -> None:
    if (found := state.queues.get(queue)) is None:
        raise MeshError("a value was sent to a port whose receiver has been dropped")
    found.put(value, is_error)


def _is_over(queue: str, limit: int) -> bool:
    values = list(found.values) if (found := state.queues.get(queue)) else []
    return len(values) > 1 and sum(_weigh(value) for value, _ in values) > limit
