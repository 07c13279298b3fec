"""Starts Python processes quickly: one fresh process imports torch, and forks the others.

spawn() and proc_mesh() both start their ranks here.
"""

from __future__ import annotations

import importlib
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from mesh._errors import MeshError
from mesh._launch.process import Process, close_private, keep_from_forks, make_leash
from mesh._launch.signals import signal_rank

_REAP_SECONDS = 10.0


class Nursery:
    def __init__(self, env: Mapping[str, str], program: str) -> None:
        """`env` is in place before torch loads. Each child runs `main` of the module `program`."""
        with suppress(MeshError):
            importlib.import_module("mesh._native")  # Compiles where its progress shows.
        self._env = dict(env)
        self._children: list[Forked] = []
        self._lock = threading.RLock()
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(None)
        # This process may have found mesh through a path that it added itself.
        home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        start = (
            f"import gc, sys; gc.disable(); sys.path = [*filter(None, sys.path), {home!r}]; "
            "from mesh._launch.forker import main; main()"
        )
        self._log = os.memfd_create("mesh-forker")  # Shown if it fails.
        with theirs:
            command = [sys.executable, "-c", start, str(theirs.fileno()), program]
            self._forker = Process(command, env, pass_fds=[theirs.fileno()], output=self._log)
        self.is_open = True
        self._last_status = 1

    def fileno(self) -> int:
        """Readable when there is news for take_news()."""
        return self._socket.fileno()

    def start(self, env: Mapping[str, str], files: Sequence[int]) -> Forked:
        """A process that runs `main(*files)`. This does not wait for it."""
        changes = {name: value for name, value in env.items() if self._env.get(name) != value}
        collar, leash = make_leash()
        (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe()
        theirs = [collar, their_stdout, their_stderr]
        with self._lock:
            child = Forked(self, keep_from_forks(leash), [stdout, stderr])
            request = json.dumps([len(self._children), changes]).encode()
            self._children.append(child)
        try:
            socket.send_fds(self._socket, [request], [*theirs, *files], socket.MSG_NOSIGNAL)
        except ConnectionError:
            self.take_news()
        finally:
            for file in theirs:
                os.close(file)
        return child

    def take_news(self) -> None:
        with self._lock:
            while self.is_open:
                try:
                    news = self._socket.recv(256, socket.MSG_DONTWAIT)
                except BlockingIOError:
                    return
                except ConnectionError:
                    continue
                if news:
                    index, pid, status = json.loads(news)
                    self._children[index].note(pid, status)
                else:
                    self._lose_forker()
            # Without the forker nobody would hear of their end, so they end now.
            for child in self._children:
                child.abandon(self._last_status)

    def _lose_forker(self) -> None:
        self.is_open = False
        deadline = time.monotonic() + 2  # Its socket closes before it has ended.
        while (status := self._forker.poll()) is None and time.monotonic() < deadline:
            time.sleep(0.005)
        self._last_status = status or 1
        print(os.pread(self._log, 1 << 16, 0).decode(errors="replace"), end="", file=sys.stderr)

    def close(self) -> None:
        for child in self._children:
            child.close()
        if any(child.pid for child in self._children):
            # It reaps them on its way out.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
            hangup = select.poll()
            hangup.register(self._socket, select.POLLHUP)
            hangup.poll(_REAP_SECONDS * 1000)
        self._forker.close()
        self.is_open = False
        self._socket.close()
        os.close(self._log)


class Forked:
    """A child of the nursery's."""

    def __init__(self, nursery: Nursery, leash: int, outputs: list[int]) -> None:
        self.outputs = outputs
        self.pid: int | None = None  # Known once it runs.
        self._nursery = nursery
        self._leash: int | None = leash
        self.status: int | None = None
        self._early_signals: list[int] = []

    def note(self, pid: int, status: int | None) -> None:
        self.pid, self.status = pid, status
        while self._early_signals:
            self.signal(self._early_signals.pop(0))

    def abandon(self, status: int) -> None:
        self.pid = None
        self.status = status if self.status is None else self.status
        self._drop_leash()

    def poll(self) -> int | None:
        self._nursery.take_news()
        return self.status

    def signal(self, number: int) -> list[int]:
        if self.pid is None and number == signal.SIGKILL:
            self.abandon(-number)
        elif self.pid is None:
            self._early_signals.append(number)
        elif self._nursery.is_open:  # So it is unreaped, and the pid still ours.
            return signal_rank(self.pid, number)
        return []

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        self._drop_leash()
        while self.outputs:
            os.close(self.outputs.pop())

    def _drop_leash(self) -> None:
        leash, self._leash = self._leash, None
        if leash is not None:
            close_private(leash)
