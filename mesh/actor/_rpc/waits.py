"""The waits for calls that have grown long: for warnings, for deadlocks and for `mesh status`."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from mesh._errors import user_place
from mesh.actor._rpc.call import Call

MOST_NAMED = 8

waits: set[Wait] = set()


class Wait:
    """Shown while its `with` block runs."""

    def __init__(self, call: Call, blocks_actor: Callable[[], bool]) -> None:
        self.call = call
        self.blocks_actor = blocks_actor  # Whether nothing else can run on this thread meanwhile.
        self.thread = threading.get_ident()
        self.since = time.monotonic()
        self.place = user_place()
        self.error: BaseException | None = None  # Set to end the wait.
        self.looked_into = -math.inf
        self.findings = ""  # A line for each actor awaited.
        self.idle_ranks: list[int] = []
        self.warned = False

    def __enter__(self) -> Wait:
        waits.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        waits.discard(self)

    def take_error(self) -> BaseException:
        """The raised error will refer to this wait, and a cycle would keep the caller's locals."""
        error, self.error = self.error, None
        assert error is not None
        return error

    def describe(self) -> str:
        awaited = ", ".join(map(str, self.call.awaited()[:MOST_NAMED]))
        return f"{self.call.method} at {self.place}, for {awaited}"
