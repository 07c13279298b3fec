"""Channels: any number of senders, in any processes, and one receiver."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from mesh.actor._future import Future, Signalled
from mesh.actor._rpc.ports import Port, Queue
from mesh.actor._supervision.own_process import own_agent

Value = TypeVar("Value")


class Channel(Generic[Value]):
    """Carries values from any process that has its port to the one that opened it."""

    @staticmethod
    def open(once: bool = False) -> tuple[Port[Any], PortReceiver[Any]]:
        """Returns the two ends. With `once`, the port is for one value."""
        queue = Queue()
        return Port(own_agent(), queue.id, once), PortReceiver(queue)


class PortReceiver(Generic[Value]):
    """The receiving end of a channel. It stays in the process that opened it."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def recv(self) -> Future[Value]:
        """The future takes the next value when it is waited for, so a timeout loses none."""
        return _Received(self._queue)

    def __reduce__(self) -> Any:
        raise TypeError("a PortReceiver stays in its process; pass the Port instead")


class _Received(Signalled[Value]):
    def __init__(self, queue: Queue) -> None:
        super().__init__("a value on a channel", queue.callbacks)
        self._queue = queue
        self._taken: list[Any] = []
        self._loaded: list[Any] = []

    def done(self) -> bool:
        return bool(self._taken or self._queue.values)

    def _claim(self) -> bool:
        try:
            if not self._taken:
                self._taken.append(self._queue.values.popleft())
        except IndexError:
            return False
        return True

    def _result(self) -> Value:
        portable, is_error = self._taken[0]
        self._loaded = self._loaded or [portable.load()]
        if is_error:
            raise self._loaded[0]
        value: Value = self._loaded[0]
        return value
