from __future__ import annotations

import abc
import asyncio
import concurrent.futures
import math
import queue
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, Generic, TypeVar

from mesh._errors import MeshTimeoutError
from mesh._settings import Timeout, to_seconds

Result = TypeVar("Result")


class CancelledError(asyncio.CancelledError, concurrent.futures.CancelledError):
    """Waiting for a call raises this after its cancel()."""

    __module__ = "mesh.actor"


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

    def cancel(self) -> bool:
        """Give up the call, and return whether it was still unanswered.

        A queued call never starts, and a running `async def` is cancelled.
        """
        return False

    def as_asyncio(self) -> asyncio.Future[Result]:
        """A task of the running loop that awaits this."""
        return asyncio.ensure_future(self)

    def __reduce__(self) -> Any:
        raise TypeError("a Future stays in its process; pass its result, from get() or await")


class Signalled(Future[Result]):
    """A future that a thread of this process completes.

    It has no lock, which Ctrl-C could leave held. A waiter adds its callback and then asks done(),
    and the other thread makes that true and then calls the callbacks.
    """

    def __init__(self, what: str, callbacks: list[Callable[[], None]]) -> None:
        self._what = what
        self._callbacks = callbacks

    @abc.abstractmethod
    def _result(self) -> Result: ...

    def _claim(self) -> bool:
        """As done(), for a waiter, who then gets the result."""
        return self.done()

    def get(self, timeout: Timeout = None) -> Result:
        seconds = to_seconds(timeout, math.inf)
        deadline = time.monotonic() + seconds
        woken: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._callbacks.append(wake := lambda: woken.put(None))
        try:
            while not self._claim():
                if (left := deadline - time.monotonic()) <= 0:
                    raise MeshTimeoutError(
                        f"timed out after {seconds:g} s, waiting for {self._what}"
                    )
                with suppress(queue.Empty):
                    # Another thread may get the signal of a Ctrl-C, which does not wake this one.
                    woken.get(timeout=min(left, 0.25))
        finally:
            self._callbacks.remove(wake)
        return self._result()

    def __await__(self) -> Generator[Any, None, Result]:
        changed = asyncio.Event()
        self._callbacks.append(wake := setter_for_any_thread(changed))
        try:
            while not self._claim():
                yield from changed.wait().__await__()
                changed.clear()
        finally:
            self._callbacks.remove(wake)
        return self._result()


class Promise(Signalled[None]):
    def __init__(self, what: str) -> None:
        super().__init__(what, [])
        self._is_done = False

    def complete(self) -> None:
        self._is_done = True
        for callback in list(self._callbacks):
            callback()

    def done(self) -> bool:
        return self._is_done

    def _result(self) -> None:
        return None


def setter_for_any_thread(event: asyncio.Event) -> Callable[[], None]:
    """Returns a function that sets this event of the running loop."""
    loop = asyncio.get_running_loop()

    def set_event() -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(event.set)

    return set_event
