"""The key-value store in which the ranks of a job first meet."""

from __future__ import annotations

import errno
import hashlib
import os
import socket
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from mesh._bootstrap import network, sockets
from mesh._bootstrap.deadline import StartupDeadline
from mesh._bootstrap.memory_file import create_memory_file
from mesh._bootstrap.placement import Placement, master_address
from mesh._errors import MeshError, PeerDiedError

_TIMEOUT = timedelta(seconds=300)


class NoStore(dist.Store):
    """torch's store in a world that was formed without one. Other backends would wait on it."""

    def _refuse(self, *_: object) -> NoReturn:
        raise MeshError(
            "the ranks have changed inside elastic(), and this world has no store in which another "
            "backend could meet. Make the group with the backend 'mesh'"
        )

    set = get = add = wait = check = compare_set = _refuse  # type: ignore[assignment]


def open_store(placement: Placement, deadline: StartupDeadline) -> dist.Store:
    if placement.local_job:
        return _local_store(placement.local_job, placement, deadline)
    host, port = master_address()
    return _tcp_store(network.with_scope(host), port, placement, deadline)


def _local_store(job: str, placement: Placement, deadline: StartupDeadline) -> dist.Store:
    """A store in a nameless file: it needs no port, outlives rank 0 and leaves nothing behind."""
    name = f"mesh-job-{os.geteuid()}-{hashlib.sha256(job.encode()).hexdigest()[:32]}"
    if placement.rank == 0:
        file = _hand_out_file(name, placement.world_size, deadline)
    else:
        file = _fetch_file(name, placement, deadline)
    # The descriptor is never closed, so that the path cannot come to mean another file.
    store = dist.FileStore(f"/proc/{os.readlink('/proc/self')}/fd/{file}", -1)
    store.set_timeout(_TIMEOUT)
    return store


def _hand_out_file(name: str, world_size: int, deadline: StartupDeadline) -> int:
    missing = set(range(1, world_size))
    with ExitStack() as stack:
        try:
            listener = stack.enter_context(sockets.listen(name))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise MeshError("two processes of this job say that they are rank 0") from None
        file = create_memory_file("mesh-store")
        cleanup = stack.enter_context(ExitStack())
        cleanup.callback(os.close, file)
        while missing:
            deadline.check(missing)
            sockets.wait_readable(listener, deadline.nap())
            while connection := sockets.accept(listener):
                with connection, suppress(OSError, ValueError):
                    connection.settimeout(min(60, deadline.remaining() + 1))
                    missing.discard(int(connection.recv(32)))
                    socket.send_fds(connection, [b"store"], [file])
        cleanup.pop_all()
    return file


def _fetch_file(name: str, placement: Placement, deadline: StartupDeadline) -> int:
    while (connection := sockets.connect(name)) is None:
        deadline.require_living(range(placement.world_size))  # Rank 0 may have given up on one.
        deadline.check([0])
        time.sleep(deadline.nap())
    with connection, suppress(ConnectionError):
        connection.send(str(placement.rank).encode())
        while not sockets.wait_readable(connection, deadline.nap()):
            deadline.check([0])
        for file in socket.recv_fds(connection, 32, 1)[1]:
            os.set_inheritable(file, False)
            deadline.present.add(0)
            return file
    raise PeerDiedError("rank 0 left during start-up; see its output", 0)


def _tcp_store(host: str, port: int, placement: Placement, deadline: StartupDeadline) -> dist.Store:
    serves = placement.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    # torch's own retries log at length and ignore Ctrl-C.
    while not serves:
        try:
            socket.create_connection((host, port), timeout=min(5, deadline.remaining() + 1)).close()
            break
        except OSError as error:
            # Launchers tell each other only of the first end, which need not be that of rank 0.
            deadline.require_living(range(placement.world_size))
            deadline.check([0], f" (MASTER_ADDR={host}, MASTER_PORT={port}: {error})")
            time.sleep(deadline.nap())
    try:
        return dist.TCPStore(
            host,
            port,
            placement.world_size,
            serves,
            _TIMEOUT,
            wait_for_workers=False,
            multi_tenant=True,
        )
    except dist.DistError as error:
        raise MeshError(
            f"rank {placement.rank} could not {'listen at' if serves else 'reach'} "
            f"MASTER_ADDR={host}, MASTER_PORT={port}: {error}"
        ) from None
