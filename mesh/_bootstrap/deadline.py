"""Ends the waits of a start-up: on time, when a rank has ended, or when it is cancelled."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable

from mesh._bootstrap import sockets
from mesh._bootstrap.placement import Placement, end_marker, job_with_end_markers
from mesh._errors import MeshTimeoutError, PeerDiedError


class StartupDeadline:
    """The time that all steps of a rank's start-up share."""

    def __init__(
        self, seconds: float, placement: Placement, check_cancelled: Callable[[], None]
    ) -> None:
        self._seconds = seconds
        self._rank = placement.rank
        self._check_cancelled = check_cancelled
        self._job = job_with_end_markers(placement)
        self._ended: set[int] = set()
        self._start = self._last_search = time.monotonic()
        self._search_interval = min(seconds / 4, max(1.0, placement.world_size / 50))
        self.present: set[int] = set()  # These came, and may be held up by the missing ranks.

    def remaining(self) -> float:
        return max(0.0, self._start + self._seconds - time.monotonic())

    def nap(self) -> float:
        """How long to wait before the next look: briefly at first, longer for a late rank."""
        return min(0.02, 0.001 + (time.monotonic() - self._start) / 50)

    def check(self, missing: Collection[int], hint: str = "") -> None:
        """Raises if it is no use waiting any longer for these ranks."""
        self._check_cancelled()
        self.require_living(missing)
        if self.remaining() == 0:
            raise self.error(missing, hint)

    def check_lazily(self, find_missing: Callable[[], Collection[int]]) -> None:
        """As check(), where finding the missing ranks costs a store operation for each.

        A long wait searches now and then, because the store may be gone when the error is due.
        """
        is_due = time.monotonic() - self._last_search >= self._search_interval
        if is_due or self.remaining() == 0 or self._has_any_rank_ended():
            self.check(find_missing())
            self._last_search = time.monotonic()
        else:
            self._check_cancelled()

    def require_living(self, ranks: Collection[int]) -> None:
        if self._job is None or not self._has_any_rank_ended():
            return
        # An end counts only at the next look, since the rank may have done its part just before.
        if gone := self._ended.intersection(ranks):
            raise ended_early(gone)
        self._ended.update(rank for rank in ranks if sockets.exists(end_marker(self._job, rank)))

    def error(self, missing: Iterable[int], hint: str = "") -> MeshTimeoutError:
        missing = set(missing) - self.present or set(missing)
        return MeshTimeoutError(
            f"rank {self._rank} gave up its start-up after {self._seconds:g} s: "
            f"{name_ranks(missing)} never came{hint}. Check that every rank is started, with the "
            "same WORLD_SIZE, and calls init(); or raise MESH_STARTUP_TIMEOUT"
        )

    def _has_any_rank_ended(self) -> bool:
        return self._job is not None and sockets.exists(end_marker(self._job))


def ended_early(ranks: Collection[int]) -> PeerDiedError:
    return PeerDiedError(f"{name_ranks(ranks)} ended before start-up had finished", min(ranks))


def name_ranks(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    return f"rank{'s' * (len(listed) != 1)} {', '.join(map(str, listed))}"
