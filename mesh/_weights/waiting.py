"""The timeout, the warning and the cancellation of one call of a store."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable

from mesh._errors import MeshTimeoutError
from mesh._runtime.state import process
from mesh.actor._state import state

# A wait sleeps for at most this long, and then looks for Ctrl-C.
TICK = 0.02
# After this much silence, a process stops counting on another that may have been stopped.
PATIENCE = 0.5


class Wait:
    """A timeout limits waiting. It does not end a transfer that is making progress."""

    def __init__(self, call: str, seconds: float = math.inf, *, warns: bool = True) -> None:
        self.seconds = seconds
        self._call = call
        self.started = self._last_progress = time.monotonic()
        self._has_warned = not warns

    def note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def silence(self) -> float:
        return time.monotonic() - self._last_progress

    def left(self) -> float:
        return max(0.0, self.started + self.seconds - time.monotonic())

    def check(self, describe: Callable[[], str]) -> None:
        """Call between two sleeps. `describe` says what is awaited."""
        process.check_cancelled()
        if self.left() == 0:
            raise MeshTimeoutError(
                f"{self._call} timed out after {self.seconds:g} s, waiting for {describe()}"
            )
        waited = time.monotonic() - self.started
        if waited >= state.settings.warn_after and not self._has_warned:
            self._has_warned = True
            warning = f"mesh: {self._call} has waited {waited:.0f} s for {describe()}"
            print(warning, file=sys.stderr, flush=True)

    def check_answer(self, name: str) -> None:
        """As check(), while another process only has to answer. Even no timeout allows for that."""
        process.check_cancelled()
        if self.silence() >= 2 * PATIENCE:
            self.check(lambda: f"an answer from {name}, which may have been stopped")
