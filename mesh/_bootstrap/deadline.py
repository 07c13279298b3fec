from __future__ import annotations

import time
from collections.abc import Collection, Iterable

from mesh._bootstrap import sockets as _sockets
from mesh._bootstrap.placement import Placement, end_marker, own_job
from mesh._errors import MeshTimeoutError, PeerDiedError
from mesh._runtime import recovery as _recovery


class StartupDeadline:
    """The time that all steps of a rank's start-up share."""

    def __init__(self, seconds: float, placement: Placement) -> None:
        self._seconds = seconds
        self._rank = placement.rank
        self._placement = placement
        self._ended: set[int] = set()
        self._start = time.monotonic()
        self.present: set[int] = set()  # Ranks that came, and may be held up by the missing ones.

    def remaining(self) -> float:
        return max(0.0, self._start + self._seconds - time.monotonic())

    def nap(self) -> float:
        """How long to wait before the next look: briefly at first, longer for a late rank."""
        return min(0.02, 0.001 + (time.monotonic() - self._start) / 50)

    def check(self, missing: Collection[int], hint: str = "") -> None:
        _recovery.check_excuses(self._rank)
        self.require_living(missing)
        if self.remaining() == 0:
            raise self.error(missing, hint)

    def require_living(self, ranks: Collection[int]) -> None:
        job = self._placement.local_job
        if job is None or job != own_job():
            return
        # One look later: a rank may have done its part, and ended, since the caller last looked.
        if gone := self._ended.intersection(ranks):
            raise PeerDiedError(f"{name_ranks(gone)} ended before start-up had finished", min(gone))
        self._ended.update(rank for rank in ranks if _sockets.exists(end_marker(job, rank)))

    def error(self, missing: Iterable[int], hint: str = "") -> MeshTimeoutError:
        missing = set(missing) - self.present or set(missing)
        return MeshTimeoutError(
            f"rank {self._rank} gave up its start-up after {self._seconds:g} s: "
            f"{name_ranks(missing)} never came{hint}. Check that every rank is started, with the "
            "same WORLD_SIZE, and calls init(); or raise MESH_STARTUP_TIMEOUT"
        )


def name_ranks(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    return f"rank{'s' * (len(listed) != 1)} {', '.join(map(str, listed))}"
