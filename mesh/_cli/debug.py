"""`mesh debug`: lends this terminal to a script whose actors have reached a breakpoint()."""

from __future__ import annotations

import re
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from mesh._bootstrap import sockets
from mesh._errors import MeshError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("debug", help="attach to an actor that waits at a breakpoint()")
    parser.set_defaults(execute=lambda arguments: _execute())


def _execute() -> int:
    from mesh.actor._diagnostics.debugger import SOCKET_PREFIX

    listed = Path("/proc/net/unix").read_text(errors="replace")
    for name in re.findall(rf"@({SOCKET_PREFIX}[0-9a-f]+)$", listed, re.MULTILINE):
        if script := sockets.connect(name):
            with script, suppress(ConnectionError):
                socket.send_fds(script, [b"!"], [sys.stdin.fileno(), sys.stdout.fileno()])
                script.recv(1)  # The script closes its end when the actor continues.
            return 0
    raise MeshError("no script of yours on this host has an actor that waits at a breakpoint")
