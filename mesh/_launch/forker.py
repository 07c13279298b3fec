"""The program of a nursery's first process.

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

import numpy.random  # By name, or each child would import it.
import torch

from mesh._errors import MeshError
from mesh._launch import script as _script
from mesh._launch.process import peek_status, wear


def main() -> None:
    program = sys.argv.pop()
    with suppress(MeshError):  # A rank that needs the extension will meet the same error.
        importlib.import_module("mesh._runtime.session")
    run = importlib.import_module(program).main
    # Collections would have slowed the imports, and would make each child copy their pages.
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=int(sys.argv.pop())) as nursery:
        files = _serve(nursery)
    torch.default_generator.seed()
    numpy.random.seed()
    _script.serve()
    run(*files)


def _serve(nursery: socket.socket) -> list[int]:
    """Returns only in a child, with its files."""
    children: list[int] = []
    running: dict[int, int] = {}  # The nursery's index, by pid.
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker)
    events = select.poll()
    events.register(nursery, select.POLLIN)
    events.register(woken, select.POLLIN)
    with suppress(ConnectionError):
        while True:
            if woken in dict(events.poll()):
                os.read(woken, 4096)
                for pid in list(running):
                    if (status := peek_status(pid)) is not None:
                        nursery.send(json.dumps([running.pop(pid), pid, status]).encode())
                continue
            request, files, _, _ = socket.recv_fds(nursery, 1 << 17, 16)
            if not request:
                break
            index, env = json.loads(request)
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.close(woken)
                os.close(waker)
                _settle_in(*files[:3])
                os.environ.update(env)
                nursery.send(json.dumps([index, os.getpid(), None]).encode())
                return files[3:]
            children.append(pid)
            running[pid] = index
            for file in files:
                os.close(file)
    for pid in children:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    os._exit(0)


def _settle_in(collar: int, stdout: int, stderr: int) -> None:
    os.setsid()
    wear(collar)
    leash = select.poll()
    leash.register(collar, select.POLLHUP)
    if leash.poll(0):  # It was dropped before the collar was on.
        os.kill(os.getpid(), signal.SIGKILL)
    for pipe, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(pipe, standard)
        os.close(pipe)
