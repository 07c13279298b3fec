"""What start-up and the making of groups need to know about an actor call that has failed.

mesh/actor/_supervision/setbacks.py sets these. In any other process they never change.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from mesh._errors import MeshError

clearance = threading.Event()  # Unset while this rank is being put back in step.
clearance.set()
excuses: dict[int, str] = {}  # The ranks that will not come, and why.
fresh_stores = False  # For ranks that may have called init() different numbers of times.
on_start: Callable[[Any], None] = lambda session: None  # noqa: E731


def await_clearance() -> None:
    clearance.wait()


def check_excuses(rank: int) -> None:
    for other, reason in excuses.items():
        raise MeshError(f"rank {rank} cannot finish its start-up: rank {other} {reason}")
