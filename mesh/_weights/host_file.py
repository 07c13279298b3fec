"""The one sparse file in which the processes of a host keep a store's weights."""

from __future__ import annotations

import errno
import hashlib
import os
from contextlib import suppress

from mesh._bootstrap import sockets
from mesh._errors import MeshTimeoutError
from mesh._native import C
from mesh._weights.directory import Extent
from mesh._weights.log import closed_error
from mesh._weights.waiting import PATIENCE, Wait
from mesh.actor._state import state


class Mapped:
    """An extent in this process's address space."""

    def __init__(self, file: C.SharedFile, extent: Extent) -> None:
        self.file = file
        self.extent = extent
        self.memory = C.Extent(file, extent.offset, extent.size)
        self.is_allocated = False  # Whether this process has seen its pages come into being.


class HostFile:
    def __init__(self, server: C.FileServer | None) -> None:
        """Without a server, the file is this process's alone."""
        self._server = server
        self._file: C.SharedFile | None = C.SharedFile() if server is None else server.file(0)
        self.name = f"{_hash_machine()}-{os.fstat(self.file.fileno()).st_ino}"
        # Page faults cost more than a copy, so the mappings are kept for as long as their extents.
        self._mapped: dict[Extent, Mapped] = {}

    @property
    def file(self) -> C.SharedFile:
        if (file := self._file) is None:
            raise closed_error()
        return file

    def log_file(self) -> C.SharedFile:
        """Only the home host has one."""
        assert self._server is not None
        return self._server.file(1)

    def map(self, extent: Extent) -> Mapped:
        return self._mapped.get(extent) or self._mapped.setdefault(
            extent, Mapped(self.file, extent)
        )

    def is_allocated(self, extent: Extent) -> bool:
        mapped = self._mapped.get(extent)
        return mapped is not None and mapped.is_allocated

    def free_all_but(self, live: list[Extent], end: int) -> None:
        """`live` is sorted. It may be out of date, since an extent that has died never returns."""
        for extent in set(self._mapped.copy()).difference(live):
            if extent.offset < end:
                self._mapped.pop(extent, None)
        at = 0
        for extent in (*live, Extent(end, 0, 0)):
            if extent.offset > at:
                self.file.free(at, extent.offset - at)
            at = extent.offset + extent.span

    def close(self) -> None:
        self._server = self._file = None
        self._mapped.clear()


def create_at_home(store: str) -> HostFile:
    files = [C.SharedFile(), C.SharedFile.for_log()]
    return HostFile(C.FileServer(sockets.listen(_socket_name(store)).detach(), files))


def join_at_home(store: str, wait: Wait) -> HostFile | None:
    """Returns None if no process of this host has the store any longer."""
    wait.note_progress()
    while True:
        with suppress(MeshTimeoutError):
            server = C.FileServer.join(_socket_name(store), PATIENCE / 2)
            return None if server is None else HostFile(server)
        wait.check_answer("every process of this host that uses the store")


def join_elsewhere(store: str) -> HostFile:
    """The first process of a host makes the file."""
    name, wait = _socket_name(store), Wait("")
    while wait.silence() < 4 * PATIENCE:
        with suppress(MeshTimeoutError):
            if (server := C.FileServer.join(name, PATIENCE / 2)) is not None:
                return HostFile(server)
            try:
                return HostFile(C.FileServer(sockets.listen(name).detach(), [C.SharedFile()]))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
    # The others have been stopped, and a reader must not wait for them.
    return HostFile(None)


def _hash_machine() -> str:
    return hashlib.sha256(state.machine.encode()).hexdigest()[:16]


def _socket_name(store: str) -> str:
    return f"mesh-weights-{store}-{_hash_machine()}"
