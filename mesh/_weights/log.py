"""The two ways to a store's log: shared memory on its home host, and its creator elsewhere."""

from __future__ import annotations

import time
from typing import Protocol

from mesh._errors import MeshError, PeerDiedError
from mesh._native import C
from mesh._rdma.service import services
from mesh._weights.directory import Server
from mesh._weights.waiting import TICK, Wait


class Log(Protocol):
    is_lost: bool  # Whether this process can no longer reach the log.

    def post(self, records: bytes, trim: int = 0) -> None:
        """Appends, and then frees what lies before `trim`, without waiting."""

    def exchange(self, records: bytes, position: int, wait: Wait) -> tuple[int, bytes]:
        """Appends, and returns the log from `position` on, after where that really begins."""

    def sleep(self, position: int, wait: Wait) -> None:
        """Returns when the log may have grown beyond `position`."""

    def find_dead(self, tokens: list[int]) -> list[int]:
        """Of these processes of the home host, those that this one can tell have ended."""

    def close(self) -> None: ...


def closed_error() -> MeshError:
    return MeshError("the WeightStore has been closed")


class LocalLog:
    """Each process holds a lock on the byte at its token, which the kernel releases at its end."""

    is_lost = False

    def __init__(self, file: C.SharedFile, token: int) -> None:
        self.shared = C.SharedLog(file)
        self._presence = C.FileLocks(file)
        self._presence.try_lock(token, True)
        self._probe = C.FileLocks(file)

    def post(self, records: bytes, trim: int = 0) -> None:
        self.shared.append(records)
        self.shared.trim(trim)

    def exchange(self, records: bytes, position: int, wait: Wait) -> tuple[int, bytes]:
        self.shared.append(records)
        return self.shared.read(position)

    def sleep(self, position: int, wait: Wait) -> None:
        self.shared.wait(position, min(5 * TICK, wait.left()))

    def find_dead(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if not self._probe.is_held_by_another(token)]

    def close(self) -> None:
        self._presence.close()


class RemoteLog:
    """The creator appends `last_record` when this connection ends."""

    is_lost = False

    def __init__(self, server: Server, last_record: bytes) -> None:
        self._server = server
        # A connection of its own keeps these small calls from queueing behind weights.
        self._link = services.towards(server.address).connect(server.address)
        self._last_record = last_record

    def _call(self, records: bytes, trim: int, position: int) -> C.RdmaTransfer:
        window = self._server.window
        return C.call_log(self._link, window, records, trim, position, self._last_record)

    def post(self, records: bytes, trim: int = 0) -> None:
        self._call(records, trim, 1 << 62)

    def exchange(self, records: bytes, position: int, wait: Wait) -> tuple[int, bytes]:
        call, address = self._call(records, 0, position), self._server.address
        wait.note_progress()
        while not call.wait(TICK):
            wait.check_answer(f"the store's creator, {address.name}")
        try:
            return C.read_log_answer(call)
        except MeshError as error:
            self.is_lost = True
            if isinstance(error, PeerDiedError) or self._link.has_ended():
                raise address.explain("reach the WeightStore's creator,", error) from None
            raise closed_error() from None  # The creator has withdrawn the log's window.

    def sleep(self, position: int, wait: Wait) -> None:
        """Polls, and adds at most a fiftieth to the time that the call has waited."""
        waited = time.monotonic() - wait.started
        time.sleep(min(max(0.0002, waited / 50), TICK, wait.left()))

    def find_dead(self, tokens: list[int]) -> list[int]:
        return []

    def close(self) -> None:
        self._link.close()
