"""Wakes a thread that sleeps in poll(), when another thread asks or when a signal arrives."""

from __future__ import annotations

import os
import signal
import socket
import threading
from contextlib import suppress


class Wakeup:
    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._replaced: int | None = None  # This is the signal module's earlier descriptor, or -1.

    def fileno(self) -> int:
        return self._reader.fileno()

    def watch_signals(self) -> None:
        """In the main thread, makes each signal that has a Python handler set this wakeup.

        The kernel may deliver a signal to any thread, but Python runs handlers only in the main
        one. If that slept on, the handler would never run.
        """
        if self._replaced is None and threading.current_thread() is threading.main_thread():
            self._replaced = -1  # close() must undo the next line even if Ctrl-C interrupts it.
            self._replaced = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)

    def set(self) -> None:
        """Any thread or signal handler may call this, also after close()."""
        with suppress(OSError):
            self._writer.send(b"\0", socket.MSG_NOSIGNAL)

    def clear(self) -> None:
        with suppress(OSError):
            numbers = self._reader.recv(4096).replace(b"\0", b"")
            # An event loop such as asyncio's learns of its signals only through its descriptor.
            if numbers and self._replaced is not None and self._replaced >= 0:
                os.write(self._replaced, numbers)

    def close(self) -> None:
        if self._replaced is not None:
            try:
                signal.set_wakeup_fd(self._replaced)
            except (OSError, ValueError):  # Its owner has closed the descriptor meanwhile.
                signal.set_wakeup_fd(-1)
            self.clear()
            self._replaced = None
        self._writer.close()
        self._reader.close()
