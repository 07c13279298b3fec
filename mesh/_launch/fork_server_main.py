"""The program of the fork server, which fork_server.py starts and talks to.

It runs no code of the user's and no torch operation, so at each fork there is no CUDA context and
no thread pool.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
from contextlib import suppress

import numpy.random  # numpy loads this lazily, so each child would otherwise import it.
import torch

from mesh._errors import MeshError
from mesh._launch import main_stub, script
from mesh._launch.process import arm_parent_death_pipe, peek_status


def main() -> None:
    program = sys.argv.pop()
    with suppress(MeshError):  # A rank that needs the extension will meet the same error.
        importlib.import_module("mesh._runtime.session")
    run = importlib.import_module(program).main
    # The collector was off to speed up the imports. It must go on ignoring their objects, or each
    # child would copy the pages that hold them.
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=int(sys.argv.pop())) as parent:
        files = _serve(parent)
    torch.default_generator.seed()
    numpy.random.seed()
    script.serve(main_stub)
    run(*files)


def _serve(parent: socket.socket) -> list[int]:
    """Forks a child for each request. It returns only in a child, with that child's files."""
    children: list[int] = []
    running: dict[int, int] = {}  # This maps a pid to the index that its request gave.
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker)
    events = select.poll()
    events.register(parent, select.POLLIN)
    events.register(woken, select.POLLIN)
    with suppress(ConnectionError):
        while True:
            if woken in dict(events.poll()):
                os.read(woken, 4096)
                for pid in list(running):
                    if (status := peek_status(pid)) is not None:
                        parent.send(json.dumps([running.pop(pid), pid, status]).encode())
                continue
            request, files, _, _ = socket.recv_fds(parent, 1 << 17, 16)
            if not request:
                break
            index, env = json.loads(request)
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.close(woken)
                os.close(waker)
                _set_up_child(*files[:3])
                os.environ.update(env)
                parent.send(json.dumps([index, os.getpid(), None]).encode())
                return files[3:]
            children.append(pid)
            running[pid] = index
            for file in files:
                os.close(file)
    for pid in children:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    os._exit(0)


def _set_up_child(death_pipe: int, stdout: int, stderr: int) -> None:
    os.setsid()
    arm_parent_death_pipe(death_pipe)
    hangup = select.poll()
    hangup.register(death_pipe, select.POLLHUP)
    if hangup.poll(0):  # The other end closed before the pipe was armed, so no signal will come.
        os.kill(os.getpid(), signal.SIGKILL)
    for pipe, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(pipe, standard)
        os.close(pipe)
