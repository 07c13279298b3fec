"""Keeps this process's Directory up to date with the store's log.

A record is one line. Now and then a writer appends a snapshot of the directory and frees the log
before it, so the log stays short, and a process that is far behind starts from the snapshot.
"""

from __future__ import annotations

import base64
import pickle
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from mesh._weights.directory import Directory
from mesh._weights.log import Log
from mesh._weights.waiting import Wait

Result = TypeVar("Result")

_SNAPSHOT = "snapshot"
_LEAST_BYTES_PER_SNAPSHOT = 64 << 10


def encode(event: str, token: int, *arguments: object) -> bytes:
    """A writer that is killed leaves a line without its full stop, which the next record ends."""
    return b"\n" + base64.b64encode(pickle.dumps((event, token, arguments))) + b".\n"


class _View(NamedTuple):
    directory: Directory
    position: int  # All records before this have been applied.
    next_snapshot: int  # One is due when the log has reached this position.


class Journal:
    def __init__(self, log: Log) -> None:
        self.log = log
        self._lock = threading.RLock()
        # This is None while it changes, so that after a Ctrl-C there it is built anew.
        self._view: _View | None = None
        self.seen = 0  # For a `look`, this is how much of the log it has been shown.

    def update(self, records: bytes, wait: Wait, look: Callable[[Directory], Result]) -> Result:
        """Appends the records, catches up, and calls `look`, which must not keep the directory."""
        is_writer = bool(records)
        while True:
            asked = 0 if (view := self._view) is None else view.position
            begin, tail = self.log.exchange(records, asked, wait)
            records = b""
            with self._lock:
                if (view := self._catch_up(asked, begin, tail)) is None:
                    continue
                if is_writer and view.position >= view.next_snapshot:
                    self._write_snapshot(view)
                return look(view.directory)

    def _catch_up(self, asked: int, begin: int, tail: bytes) -> _View | None:
        """Returns None if the tail does not fit the view, which another thread has changed."""
        view, self._view = self._view, None
        if view is None or view.position < begin:
            if 0 < asked == begin:
                self._view = view
                return None
            view = _View(_read_snapshot(begin, tail), begin, begin + _LEAST_BYTES_PER_SNAPSHOT)
        directory, position, next_snapshot = view
        lines = tail[position - begin : tail.rfind(b"\n") + 1]
        for event, token, arguments in _decode(lines):
            if event == _SNAPSHOT:
                next_snapshot = max(next_snapshot, _next_snapshot(*arguments))
            else:
                directory.apply(event, token, arguments)
        self.seen = max(self.seen, begin + len(tail))
        self._view = _View(directory, position + len(lines), next_snapshot)
        return self._view

    def _write_snapshot(self, view: _View) -> None:
        pickled = pickle.dumps(view.directory)
        self._view = view._replace(next_snapshot=_next_snapshot(view.position, pickled))
        self.log.post(encode(_SNAPSHOT, 0, view.position, pickled), trim=view.position)


def _next_snapshot(position: int, pickled: bytes) -> int:
    return position + max(_LEAST_BYTES_PER_SNAPSHOT, 8 * len(pickled))


def _decode(lines: bytes) -> list[tuple[str, int, Any]]:
    whole = (line[:-1] for line in lines.split(b"\n") if line.endswith(b"."))
    return [pickle.loads(base64.b64decode(line)) for line in whole]


def _read_snapshot(begin: int, tail: bytes) -> Directory:
    """The directory as it was at `begin`. Its snapshot comes somewhat later in the log."""
    if begin == 0:
        return Directory()
    found = (args for event, _, args in _decode(tail) if event == _SNAPSHOT and args[0] == begin)
    directory: Directory = pickle.loads(next(found)[1])
    return directory
