"""Brings the bytes that a pull needs to this host.

The readers of a host share one replica of each extent. A reader locks a chunk while it fetches it,
so each byte crosses the network once. These locks only divide the work: two readers that fetch the
same chunk write the same bytes, so one that has waited for too long goes ahead.
"""

from __future__ import annotations

import random
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mesh._errors import MeshError, PeerDiedError
from mesh._native import C
from mesh._rdma.service import services
from mesh._weights import capacity
from mesh._weights.directory import Extent, Server
from mesh._weights.host_file import HostFile, Mapped
from mesh._weights.waiting import PATIENCE, TICK, Wait

CHUNK_BYTES = 4 << 20
_CHUNKS_IN_FLIGHT = 6
# The receiver's copy limits a TCP stream, so the chunks alternate between this many connections.
_STREAMS = 2
_POLL_SECONDS = 0.0005


@dataclass
class Replica:
    mapped: Mapped
    base: int  # The extent starts here in the servers' windows.
    servers: list[Server]
    publisher: str
    is_shared: bool  # Whether other readers use it too.
    failure: str = "no process of its host is left to serve it"


@dataclass(eq=False)
class _Chunk:
    replica: Replica
    wanted: C.ByteRanges
    missing: C.ByteRanges | None = None
    server: Server | None = None
    transfer: C.RdmaTransfer | None = None

    @property
    def lock(self) -> int:
        """The byte at the extent's own offset is the lock of the whole replica."""
        return self.replica.mapped.extent.offset + 1 + self.wanted.begin // CHUNK_BYTES


class Replicas:
    """The replicas that one pull holds, until close()."""

    def __init__(
        self, host: HostFile, version: int, silent: dict[Server, float], wait: Wait
    ) -> None:
        """`silent` has the servers that were given up, and when. They are asked last."""
        self._host = host
        self._silent = silent
        self._version = version
        self._wait = wait
        self._locks = C.FileLocks(host.file)
        self._flying: deque[_Chunk] = deque()

    def close(self) -> None:
        # Nothing may be written once the locks are gone.
        for chunk in self._flying:
            if chunk.transfer is not None:
                chunk.transfer.cancel()
        self._locks.close()

    def hold(self, extent: Extent, stamp: int) -> tuple[Mapped, bool]:
        """Returns memory for this version of the extent, and whether other readers share it."""
        mapped, locks = self._host.map(extent), self._locks
        give_up = time.monotonic() + PATIENCE
        while time.monotonic() < give_up:
            if locks.try_lock(extent.offset, False):
                if mapped.memory.stamp == stamp:
                    return mapped, True
                if locks.try_lock(extent.offset, True):
                    mapped.memory.reset(stamp)
                    locks.try_lock(extent.offset, False)
                    return mapped, True
                locks.unlock(extent.offset)
            time.sleep(random.SystemRandom().random() * _POLL_SECONDS)
        # A reader was stopped while it held the replica for another version.
        return Mapped(C.SharedFile(), extent), False

    def fetch(self, needs: Iterable[tuple[Replica, list[C.ByteRanges]]]) -> None:
        queued = deque(_Chunk(replica, ranges) for replica, chunks in needs for ranges in chunks)
        fresh = [chunk for chunk in queued if not chunk.replica.mapped.is_allocated]
        self._require_room(sum(c.replica.mapped.memory.missing(c.wanted).bytes for c in fresh))
        large = {chunk.replica.mapped for chunk in fresh if chunk.wanted.begin >= CHUNK_BYTES}
        wait, patience = self._wait, PATIENCE
        wait.note_progress()
        takes_over, changed_at = False, 0.0
        while queued or self._flying:
            for _ in range(len(queued)):
                if len(self._flying) == _CHUNKS_IN_FLIGHT:
                    break
                if not self._start(chunk := queued.popleft(), takes_over):
                    queued.append(chunk)
            if not self._flying:
                if queued:
                    takes_over = wait.silence() >= PATIENCE
                    time.sleep(_POLL_SECONDS)
                continue
            chunk = self._flying[0]
            assert chunk.transfer is not None
            assert chunk.server is not None
            if chunk.transfer.wait(TICK):
                self._finish(chunk, queued.appendleft)
            elif len(chunk.replica.servers) > 1 and (
                min(wait.silence(), time.monotonic() - changed_at) >= patience
            ):
                # That server may have been stopped, or else the network is slow.
                if all(server in self._silent for server in chunk.replica.servers):
                    patience *= 2
                self._give_up(chunk.server, queued)
                changed_at = time.monotonic()
            else:
                wait.check_answer(chunk.server.address.name)
        for mapped in large:
            mapped.is_allocated = True

    def _require_room(self, needed: int) -> None:
        try:
            if needed >= CHUNK_BYTES:
                capacity.require_room(needed)
        except MeshError as error:
            raise MeshError(f"version {self._version} does not fit: {error}") from None

    def _start(self, chunk: _Chunk, takes_over: bool) -> bool:
        """Returns False if another reader is fetching the chunk."""
        replica = chunk.replica
        memory, extent = replica.mapped.memory, replica.mapped.extent
        is_locked = not replica.is_shared or self._locks.try_lock(chunk.lock, True)
        chunk.missing = memory.missing(chunk.wanted)
        if chunk.missing.bytes == 0:
            self._locks.unlock(chunk.lock)
            self._wait.note_progress()
            return True
        if not is_locked and not takes_over:
            return False
        if not replica.servers:
            raise lost(self._version, replica.publisher, replica.failure)
        if not replica.mapped.is_allocated:  # The other readers of the host allocate too.
            self._require_room(_CHUNKS_IN_FLIGHT * chunk.missing.bytes)
        begin = chunk.missing.begin
        length = min(CHUNK_BYTES - begin % CHUNK_BYTES, extent.size - begin)
        replica.mapped.file.commit(extent.offset + begin, length)
        address, window = chunk.server = min(replica.servers, key=lambda s: self._silent.get(s, 0))
        link = services.towards(address, begin // CHUNK_BYTES % _STREAMS).link(address)
        self._flying.append(chunk)
        chunk.transfer = memory.fetch(chunk.missing, link, window, replica.base)
        return True

    def _finish(self, chunk: _Chunk, retry: Callable[[_Chunk], None]) -> None:
        assert chunk.transfer is not None
        assert chunk.missing is not None
        assert chunk.server is not None
        replica = chunk.replica
        self._flying.popleft()
        try:
            chunk.transfer.result()
        except MeshError as error:
            if chunk.server in replica.servers:
                replica.servers.remove(chunk.server)
                replica.failure = str(chunk.server.address.explain("read it from", error))
            retry(chunk)
        else:
            replica.mapped.memory.mark_present(chunk.missing)
            self._wait.note_progress()
        self._locks.unlock(chunk.lock)

    def _give_up(self, server: Server, queued: deque[_Chunk]) -> None:
        self._silent[server] = time.monotonic()
        for chunk in [chunk for chunk in self._flying if chunk.server == server]:
            assert chunk.transfer is not None
            chunk.transfer.cancel()
            self._flying.remove(chunk)
            queued.appendleft(chunk)


def lost(version: int, publisher: str, why: str) -> PeerDiedError:
    return PeerDiedError(
        f"the part of version {version} that {publisher} has published is lost: {why}", -1
    )
