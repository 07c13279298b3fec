"""The waits for calls that have grown long: for warnings, for deadlocks and for `mesh status`."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from mesh._errors import user_place
from mesh.actor._rpc.call import Call
from mesh.actor._state import state

MOST_NAMED = 8


class Wait:
    """Is listed in `state.waits` while its `with` block runs."""

    def __init__(self, call: Call, blocks_actor: Callable[[], bool]) -> None:
        self.call = call
        self.blocks_actor = blocks_actor  # It says whether nothing else can run on this thread.
        self.thread = threading.get_ident()
        self.since = time.monotonic()
        self.place = user_place()
        self.error: BaseException | None = None  # Setting this ends the wait.
        self.looked_into = -math.inf
        self.findings = ""  # This has a line for each actor that is awaited.
        self.idle_ranks: list[int] = []
        self.warned = False

    def __enter__(self) -> Wait:
        state.waits.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        state.waits.discard(self)

    def take_error(self) -> BaseException:
        """The raised error will refer to this wait, and a cycle would keep the caller's locals."""
        error, self.error = self.error, None
        assert error is not None
        return error

    def describe(self) -> str:
        awaited = ", ".join(map(str, self.call.awaited()[:MOST_NAMED]))
        return f"{self.call.method} at {self.place}, for {awaited}"
