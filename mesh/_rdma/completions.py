"""Completes the futures of one-sided accesses, and lets go of the memory of dropped buffers.

Both need the GIL, which the service's own thread never takes.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from mesh._bootstrap import sockets
from mesh._native import C
from mesh.actor._future import Promise

_DEADLINE_TICK = 0.02


class Outcome(Promise):
    """The future of an access."""

    _error: Exception | None = None

    def fail(self, error: Exception) -> None:
        self._error = error
        self.complete()

    def _result(self) -> None:
        if self._error is not None:
            raise self._error


class Access(NamedTuple):
    transfer: C.RdmaTransfer
    deadline: float
    finish: Callable[[C.RdmaTransfer], None]  # It runs once the transfer is done.


class Completions:
    def __init__(self, service: C.RdmaService) -> None:
        self._service = service
        self._lock = threading.RLock()
        self._accesses: dict[int, Access] = {}
        self._exposed: dict[int, tuple[C.Exposure, Any]] = {}
        self._thread: threading.Thread | None = None
        self._is_parked = False
        self._is_stopped = False

    def expose(self, window: int, data: Any, is_writable: bool) -> None:
        """Keeps the data until withdraw(), or until another process drops the window."""
        with self._lock:
            self._start()
            self._exposed[window] = self._service.expose(window, data, is_writable), data

    def find(self, window: int) -> Any:
        """The exposed data, or None."""
        return self._exposed.get(window, (None, None))[1]

    def withdraw(self, window: int) -> None:
        if entry := self._exposed.pop(window, None):
            entry[0].withdraw()

    def start(self, token: int, post: Callable[[], Access]) -> None:
        # The lock keeps the thread from seeing the token before the access is known.
        with self._lock:
            self._start()
            self._accesses[token] = post()
            if self._is_parked:
                self._is_parked = False
                os.eventfd_write(self._service.fileno(), 1)

    def stop(self) -> None:
        self._is_stopped = True
        os.eventfd_write(self._service.fileno(), 1)
        if self._thread is not None:
            self._thread.join()

    def _start(self) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="mesh-rdma-futures", daemon=True)
            thread.start()
            self._thread = thread

    def _run(self) -> None:
        next_tick = 0.0
        while not self._is_stopped:
            sockets.wait_readable(self._service.fileno(), -1 if self._is_parked else _DEADLINE_TICK)
            for token in self._service.take_finished():
                self._finish(token)
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + _DEADLINE_TICK
                self._cancel_overdue(now)

    def _finish(self, token: int) -> None:
        with self._lock:
            access = self._accesses.pop(token, None)
            self.withdraw(token)
        if access is not None:
            access.finish(access.transfer)

    def _cancel_overdue(self, now: float) -> None:
        with self._lock:
            self._is_parked = not self._accesses
            overdue = [access for access in self._accesses.values() if access.deadline <= now]
        for access in overdue:
            access.transfer.cancel()
