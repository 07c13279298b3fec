"""Passes the ranks' output on in whole lines."""

from __future__ import annotations

import codecs
import re
from collections import deque
from contextlib import suppress
from typing import TextIO

_LONGEST_LINE = 16 << 20
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)")  # A progress bar ends its lines with \r.


class Console:
    """One of the launcher's own streams."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._mid_line: Relay | None = None
        self.interactive = stream.isatty()

    def write(self, writer: Relay, text: str) -> None:
        if self._mid_line is not writer:
            text = ("\n" if self._mid_line else "") + writer.tag + text
        self._mid_line = None if text.endswith(("\n", "\r")) else writer
        # A closed pipe, as with `| head`, is no reason to stop the job.
        with suppress(OSError, ValueError):
            if buffer := getattr(self._stream, "buffer", None):
                buffer.write(text.encode(errors="surrogateescape"))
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
        """For when all is quiet: a person at a terminal must see a prompt that has no newline."""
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
