"""Starts Python processes quickly: one fresh process imports torch, and forks the others.

spawn() and proc_mesh() both start their ranks here. This is the side of the process that uses the
fork server, whose own program is fork_server_main.py.
"""

from __future__ import annotations

import importlib
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from mesh._bootstrap.memory_file import create_memory_file
from mesh._errors import MeshError
from mesh._launch.process import Process, close_private, keep_from_forks, make_parent_death_pipe
from mesh._launch.signals import signal_rank

_REAP_SECONDS = 10.0


class ForkServer:
    def __init__(self, program: str, env: Mapping[str, str]) -> None:
        """Each child runs `main` of the module `program`. `env` is in place before torch loads."""
        # If the extension must be compiled, the user sees the progress only in this process.
        with suppress(MeshError):
            importlib.import_module("mesh._native")
        self._env = dict(env)
        self._children: list[Forked] = []
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(None)
        # This process may have found mesh through a path that it added itself.
        home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        start = (
            f"import gc, sys; gc.disable(); sys.path = [*filter(None, sys.path), {home!r}]; "
            "from mesh._launch.fork_server_main import main; main()"
        )
        self._log = create_memory_file("mesh-fork-server")  # Its output is shown only if it fails.
        with theirs:
            command = [sys.executable, "-c", start, str(theirs.fileno()), program]
            self._server = Process(command, env, pass_fds=[theirs.fileno()], output=self._log)
        self.is_open = True
        self._last_status = 1

    def start(self, rank: int, env: Mapping[str, str], files: Sequence[int]) -> Forked:
        """Asks for a process that runs `main(*files)`, and does not wait for it."""
        changes = {name: value for name, value in env.items() if self._env.get(name) != value}
        child_end, parent_end = make_parent_death_pipe()
        (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe()
        theirs = [child_end, their_stdout, their_stderr]
        child = Forked(self, keep_from_forks(parent_end), [stdout, stderr])
        request = json.dumps([len(self._children), changes]).encode()
        self._children.append(child)
        try:
            socket.send_fds(self._socket, [request], [*theirs, *files], socket.MSG_NOSIGNAL)
        except ConnectionError:
            self.read_events()
        finally:
            for file in theirs:
                os.close(file)
        return child

    def event_files(self) -> Sequence[int]:
        return [self._socket.fileno()] if self.is_open else []

    def read_events(self) -> None:
        """Each event says that a child has started, or has exited."""
        while self.is_open:
            try:
                event = self._socket.recv(256, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            if event:
                index, pid, status = json.loads(event)
                self._children[index].update(pid, status)
            else:
                self._handle_server_exit()
        # Without the server nobody would report the children's exits, so they are killed now.
        for child in self._children:
            child.abandon(self._last_status)

    def _handle_server_exit(self) -> None:
        self.is_open = False
        self._server.wait(2)  # The server's socket closes before it has exited.
        self._last_status = self._server.poll() or 1
        print(os.pread(self._log, 1 << 16, 0).decode(errors="replace"), end="", file=sys.stderr)

    def close(self) -> None:
        for child in self._children:
            child.close()
        if any(child.pid for child in self._children):
            # The server reaps its children when its requests end, so that none stays a zombie.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
            hangup = select.poll()
            hangup.register(self._socket, select.POLLHUP)
            hangup.poll(_REAP_SECONDS * 1000)
        self._server.close()
        self.is_open = False
        self._socket.close()
        os.close(self._log)


class Forked:
    """A child of the fork server."""

    def __init__(self, server: ForkServer, death_pipe: int, outputs: list[int]) -> None:
        self.outputs = outputs
        self.pid: int | None = None
        self._server = server
        self._death_pipe: int | None = death_pipe
        self._status: int | None = None
        self._early_signals: list[int] = []  # These are sent once the process exists.

    def update(self, pid: int, status: int | None) -> None:
        self.pid, self._status = pid, status
        while self._early_signals:
            self.signal(self._early_signals.pop(0))

    def abandon(self, status: int) -> None:
        """Kills the process without its pid, and counts it as having exited with this status."""
        self.pid = None
        self._status = status if self._status is None else self._status
        self._close_death_pipe()

    def poll(self) -> int | None:
        return self._status

    def signal(self, number: int) -> list[int]:
        if self.pid is None and number == signal.SIGKILL:
            self.abandon(-number)
        elif self.pid is None:
            self._early_signals.append(number)
        elif self._server.is_open:  # The server reaps only at its end, so the pid is not reused.
            return signal_rank(self.pid, number)
        return []

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        self._close_death_pipe()
        while self.outputs:
            os.close(self.outputs.pop())

    def _close_death_pipe(self) -> None:
        pipe, self._death_pipe = self._death_pipe, None
        if pipe is not None:
            close_private(pipe)
