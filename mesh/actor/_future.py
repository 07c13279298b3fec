from __future__ import annotations

import abc
import asyncio
import concurrent.futures
from collections.abc import Generator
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
    """A future that a thread of this process completes."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._inner: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._inner.set_running_or_notify_cancel()  # So that cancelling an await leaves it be.

    def settle(self, error: BaseException | None = None) -> None:
        if not self._inner.done():
            self._inner.set_exception(error) if error else self._inner.set_result(None)

    def get(self, timeout: Timeout = None) -> None:
        seconds = None if timeout is None else min(to_seconds(timeout), 1e9)
        if not concurrent.futures.wait([self._inner], seconds).done:
            raise MeshTimeoutError(f"timed out after {seconds:g} s, waiting for {self._what}")
        self._inner.result()

    def done(self) -> bool:
        return self._inner.done()

    def __await__(self) -> Generator[Any, None, None]:
        return asyncio.wrap_future(self._inner).__await__()
