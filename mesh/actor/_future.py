from __future__ import annotations

import abc
import asyncio
import queue
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, Generic, TypeVar

from mesh._errors import MeshTimeoutError
from mesh._settings import Timeout, to_seconds

Result = TypeVar("Result")


class Future(abc.ABC, Generic[Result]):
    """The result of something that is under way. It goes on whether or not anybody waits."""

    __slots__ = ()

    @abc.abstractmethod
    def get(self, timeout: Timeout = None) -> Result:
        """Wait for the result. After a timeout, or Ctrl-C, it can be waited for again."""

    @abc.abstractmethod
    def done(self) -> bool:
        """Whether get() would return, or raise, at once."""

    @abc.abstractmethod
    def __await__(self) -> Generator[Any, None, Result]: ...

    def __reduce__(self) -> Any:
        raise TypeError("a Future stays in its process; pass its result, from get() or await")


class Promise(Future[None]):
    """A future that a thread of this process completes.

    It has no lock, which Ctrl-C could leave held. A waiter adds its callback and then looks at the
    flag, and complete() sets the flag and then looks at the callbacks.
    """

    def __init__(self, what: str) -> None:
        self._what = what
        self._is_done = False
        self._callbacks: list[Callable[[], None]] = []

    def complete(self) -> None:
        self._is_done = True
        for callback in list(self._callbacks):
            callback()

    def get(self, timeout: Timeout = None) -> None:
        seconds = None if timeout is None else min(to_seconds(timeout), 1e9)
        woken: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._callbacks.append(lambda: woken.put(None))
        with suppress(queue.Empty):
            if not self._is_done:
                woken.get(timeout=seconds)
        if not self._is_done:
            raise MeshTimeoutError(f"timed out after {seconds:g} s, waiting for {self._what}")

    def done(self) -> bool:
        return self._is_done

    def __await__(self) -> Generator[Any, None, None]:
        completed = asyncio.Event()
        self._callbacks.append(setter_for_any_thread(completed))
        if not self._is_done:
            yield from completed.wait().__await__()


def setter_for_any_thread(event: asyncio.Event) -> Callable[[], None]:
    """Returns a function that sets this event of the running loop."""
    loop = asyncio.get_running_loop()

    def set_event() -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(event.set)

    return set_event
