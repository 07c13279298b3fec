"""Why the actors of one mesh are gone, for the errors of the calls that needed them."""

from __future__ import annotations

import math
import threading
import time

from mesh.actor._rpc.address import Address


class ExitStatuses:
    """Only the process that started the mesh has these. Its manager's thread fills them in."""

    def __init__(self) -> None:
        # This has each rank's latest exit, with its time.
        self._exits: dict[int, tuple[float, str]] = {}
        self._actor_ends: dict[tuple[int, int], str] = {}
        self._reporter = 0

    def note_exit(self, rank: int, how: str, is_final: bool) -> None:
        self._reporter = threading.get_ident()
        self._exits[rank] = (math.inf if is_final else time.monotonic(), how)

    def is_final(self, rank: int) -> bool:
        return self._exits.get(rank, (0, ""))[0] == math.inf

    def note_actor_end(self, rank: int, number: int, why: str) -> None:
        self._actor_ends[rank, number] = why

    def actor_end(self, address: Address) -> str | None:
        """Returns why the process does not serve this actor or its agent, if that is known."""
        ends = self._actor_ends
        return ends.get((address.rank, address.number)) or ends.get((address.rank, 0))

    def describe_exit(self, address: Address, noticed: float) -> str:
        """Returns how the process ended whose connection was found closed at the time `noticed`."""
        # The connection closes a moment before the fork server can report the status.
        while True:
            when, how = self._exits.get(address.rank, (-math.inf, "has died"))
            may_wait = time.monotonic() < noticed + 0.3 and threading.get_ident() != self._reporter
            if when > noticed - 1 or not may_wait or self.actor_end(address):
                return how
            time.sleep(0.002)
