from __future__ import annotations

import time
from collections.abc import Iterable

from mesh import _recovery
from mesh._errors import MeshTimeoutError


class StartupDeadline:
    """The time that all steps of a rank's start-up share."""

    def __init__(self, seconds: float, rank: int) -> None:
        self._seconds = seconds
        self._rank = rank
        self._start = time.monotonic()
        self.present: set[int] = set()  # Ranks that came, and may be held up by the missing ones.

    def remaining(self) -> float:
        return max(0.0, self._start + self._seconds - time.monotonic())

    def nap(self) -> float:
        """How long to wait before the next look: briefly at first, longer for a late rank."""
        return min(0.05, 0.001 + (time.monotonic() - self._start) / 50)

    def check(self, missing: Iterable[int], hint: str = "") -> None:
        _recovery.check_excuses(self._rank)
        if self.remaining() == 0:
            raise self.error(missing, hint)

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
