"""Passes the ranks' output on in whole lines."""

from __future__ import annotations

import codecs
import os
import re
import select
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import TextIO

from mesh._launch.process import Child

_LONGEST_LINE = 16 << 20
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)")  # A progress bar ends its lines with \r.


class Console:
    """One of the launcher's own streams."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._mid_line: Relay | None = None
        self.interactive = self._stream.isatty()

    @property
    def _stream(self) -> TextIO:
        """The stream is looked up each time, since a notebook or a test may have replaced it."""
        stream: TextIO = getattr(sys, self._name)
        return stream

    def write(self, writer: Relay, text: str) -> None:
        if self._mid_line is not writer:
            text = ("\n" if self._mid_line else "") + writer.tag + text
        self._mid_line = None if text.endswith(("\n", "\r")) else writer
        # A closed pipe, as with `| head`, is no reason to stop the job.
        with suppress(OSError, ValueError):
            if buffer := getattr(self._stream, "buffer", None):
                data = text.encode(errors="surrogateescape")
                # An unbuffered stream writes only a part if a signal, such as SIGCHLD, arrives.
                while (written := buffer.write(data)) and written < len(data):
                    data = data[written:]
            else:
                self._stream.write(text.encode(errors="surrogateescape").decode(errors="replace"))

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            self._stream.flush()

    def end_line(self, writer: Relay) -> None:
        if self._mid_line is writer:
            self.write(writer, "\n")


class Relay:
    """One stream of one rank."""

    def __init__(self, console: Console, tag: str) -> None:
        self.tag = tag
        self.recent: deque[str] = deque(maxlen=100)
        self._console = console
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape")
        self._pending: list[str] = []
        self._pending_size = 0

    def feed(self, data: bytes) -> None:
        text = self._decoder.decode(data)
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        self._console.flush()
        if end:
            for line in _LINE.findall(self._take_pending() + text[:end]):
                self._console.write(self, line)
                self.recent.append(line)
            self._console.flush()
        if text[end:]:
            self._pending.append(text[end:])
            self._pending_size += len(text) - end
        if self._pending_size > _LONGEST_LINE:
            self._show_pending()

    def show_prompt(self) -> None:
        """Shows an unfinished line at a terminal, where it may be a prompt that awaits input."""
        if self._console.interactive:
            self._show_pending()

    def close(self) -> None:
        self._pending.append(self._decoder.decode(b"", final=True))
        self._show_pending()
        self._console.end_line(self)
        self._console.flush()

    def _show_pending(self) -> None:
        if text := self._take_pending():
            self._console.write(self, text)
            self._console.flush()
            self.recent.append(text)

    def _take_pending(self) -> str:
        text = "".join(self._pending)
        self._pending, self._pending_size = [], 0
        return text


class Output:
    """The pipes of several children. Any thread may relay them."""

    def __init__(self) -> None:
        self._consoles = Console("stdout"), Console("stderr")
        self._relays: dict[int, Relay] = {}
        self._pipes = select.epoll()
        self._lock = threading.RLock()

    def fileno(self) -> int:
        return self._pipes.fileno()

    def add(self, child: Child, tag: str = "") -> Relay:
        """Starts to relay the child's output, and returns the relay of its standard error."""
        with self._lock:
            for pipe, console in zip(child.outputs, self._consoles, strict=True):
                self._relays[pipe] = Relay(console, tag)
                self._pipes.register(pipe, select.EPOLLIN)
            return self._relays[child.outputs[1]]

    def remove(self, child: Child) -> None:
        with self._lock:
            self.drain()
            for pipe in self._relays.keys() & child.outputs:
                self._end(pipe)

    def relay(self) -> bool:
        """Passes on what has been written, without waiting. Returns whether there was any."""
        with self._lock:
            ready = self._pipes.poll(0, 64) if not self._pipes.closed else ()
            for pipe, _ in ready:
                if data := os.read(pipe, 1 << 20):
                    self._relays[pipe].feed(data)
                else:
                    self._end(pipe)
            return bool(ready)

    def drain(self) -> None:
        # The loop is bounded because other ranks may never stop writing. One read empties a pipe.
        for _ in range(4 + len(self._relays) // 64):
            if not self.relay():
                return

    def recent_lines(self, relay: Relay) -> list[str]:
        with self._lock:
            return list(relay.recent)

    def show_prompts(self) -> None:
        with self._lock:
            for relay in self._relays.values():
                relay.show_prompt()

    def close(self) -> None:
        with self._lock:
            for relay in self._relays.values():
                relay.close()
            self._relays.clear()
            self._pipes.close()

    def _end(self, pipe: int) -> None:
        self._pipes.unregister(pipe)
        self._relays.pop(pipe).close()
