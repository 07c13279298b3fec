"""breakpoint() in an actor: pdb runs in the actor's process, and is typed to at the script.

The script's process takes one actor at a time. It passes each line to that actor's agent, and gets
back what pdb printed up to its next prompt. `mesh debug` lends it a terminal if it has none.
"""

from __future__ import annotations

import io
import os
import pdb
import queue
import secrets
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from mesh._bootstrap import sockets
from mesh._errors import MeshError, user_place
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.instance import running_instance
from mesh.actor._rpc.requests import run_in, run_in_thread
from mesh.actor._state import state

SOCKET_PREFIX = "mesh-debug-"
_CHECK_SECONDS = 1.0

Printed = tuple[str, bool]  # This says also whether pdb now waits for a line.


def set_trace(*_: Any, header: str | None = None, **__: Any) -> None:
    """This is sys.breakpointhook in the processes of a mesh."""
    instance = running_instance.get()
    who = str(instance.address) if instance else f"rank {state.point.rank}"
    console = Console(f"{who}, at {user_place()} on {socket.gethostname()}")
    if header is not None:
        console.write(f"{header}\n")
    _Debugger(console).set_trace(sys._getframe(1))


class Console(io.TextIOBase):
    """pdb's input and output, in the actor's process."""

    def __init__(self, title: str) -> None:
        self.lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.printed: queue.SimpleQueue[Printed] = queue.SimpleQueue()
        self._title = title
        self._text: list[str] = []
        self._id: str | None = None

    def write(self, text: str) -> int:
        self._text.append(text)
        return len(text)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        if self._id is None:
            assert state.root is not None and state.agent is not None
            self._id = secrets.token_hex(8)
            state.consoles[self._id] = self
            run_in_thread(state.root, _converse, state.agent, self._id, self._title)
        self._hand_over(True)
        return self.lines.get()

    def detach_terminal(self) -> None:
        """The next actor gets its turn. If pdb stops again, this one queues anew."""
        if self._id is not None:
            self._hand_over(False)
            self._id = None

    def _hand_over(self, wants_line: bool) -> None:
        self.printed.put(("".join(self._text), wants_line))
        self._text.clear()


class _Debugger(pdb.Pdb):
    def __init__(self, console: Console) -> None:
        super().__init__(stdin=console, stdout=console, nosigint=True, readrc=False)  # type: ignore[arg-type]
        self.use_rawinput = False
        self._console = console

    def set_continue(self) -> None:
        self._console.detach_terminal()
        super().set_continue()

    def set_quit(self) -> None:
        self._console.detach_terminal()
        super().set_quit()

    def stop_here(self, frame: Any) -> bool:
        """Stepping past the end of the endpoint continues, since what follows is mesh's code."""
        stops = super().stop_here(frame)
        if (
            stops
            and frame.f_globals.get("__package__") == "mesh.actor._rpc"
            and _is_outermost(frame)
        ):
            self.set_continue()
            return False
        return stops


def _is_outermost(frame: Any) -> bool:
    """Whether the frame is mesh's caller of an endpoint, and not a call that the endpoint makes."""
    return str(frame.f_globals["__name__"]).endswith((".server", ".instance", ".outcomes"))


def _step(console_id: str, line: str | None) -> Printed:
    console = state.consoles[console_id]
    if line is not None:
        console.lines.put(line)
    text, wants_line = console.printed.get()
    if not wants_line:
        del state.consoles[console_id]
    return text, wants_line


def _converse(agent: Address, console_id: str, title: str) -> None:
    """It runs in the script's process, until the actor continues or dies."""

    def await_input(file: int) -> None:
        while not sockets.wait_readable(file, _CHECK_SECONDS):
            run_in(agent, os.getpid).get()  # This raises if the actor has died.

    with state.terminal_lock, suppress(MeshError), _terminal(title, await_input) as files:
        keyboard, screen = files
        _show(screen, f"mesh: breakpoint in {title}\n")
        line = None
        try:
            while True:
                text, wants_line = run_in_thread(agent, _step, console_id, line).get()
                _show(screen, text)
                if not wants_line:
                    return
                await_input(keyboard)
                line = _read_line(keyboard) or "continue\n"
        except MeshError:
            _show(screen, "\nmesh: the debugger's actor has died\n")


@contextmanager
def _terminal(title: str, await_input: Callable[[int], None]) -> Iterator[tuple[int, int]]:
    """Yields the descriptors to read from and to write to."""
    if os.isatty(0):
        yield 0, 1 if os.isatty(1) else 0
        return
    name = f"{SOCKET_PREFIX}{secrets.token_hex(8)}"
    with ExitStack() as stack:
        with sockets.listen(name) as listener:
            print(
                f"mesh: breakpoint in {title}. To debug it, run `mesh debug` on "
                f"{socket.gethostname()}",
                file=sys.stderr,
                flush=True,
            )
            files: list[int] = []
            while not files:
                await_input(listener.fileno())
                if lender := sockets.accept(listener):
                    stack.enter_context(lender).settimeout(None)
                    with suppress(ConnectionError):
                        files = socket.recv_fds(lender, 1, 2)[1]
        for file in files:
            stack.callback(os.close, file)
        yield files[0], files[1]


def _show(screen: int, text: str) -> None:
    with suppress(OSError), open(screen, "w", errors="replace", closefd=False) as stream:
        stream.write(text)


def _read_line(keyboard: int) -> str:
    """Reads nothing beyond the line, since the next may be meant for the script."""
    with suppress(OSError), open(keyboard, "rb", buffering=0, closefd=False) as stream:
        return stream.readline().decode(errors="replace")
    return ""
