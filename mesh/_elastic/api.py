"""elastic(). docs/elastic.md is its manual."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from mesh._elastic.states import States
from mesh._errors import MeshError
from mesh._runtime.state import process
from mesh._runtime.world import require_initialized
from mesh._settings import Timeout, to_seconds

Result = TypeVar("Result")


def elastic(
    train: Callable[[], Result], *states: Any, min_ranks: int = 1, timeout: Timeout = None
) -> Result:
    """Call train(), and call it again whenever a rank dies or a new one arrives.

    `states` are models, optimizers, loaders and anything else with state_dict() and
    load_state_dict(). Before each call, all ranks get those of the rank that is furthest ahead.
    Fewer than `min_ranks` wait for replacements, for `timeout` seconds. A rank that holds the
    others up for that long is left out. Returns what train() returns.
    """
    if not callable(train) or hasattr(train, "state_dict"):
        raise TypeError(f"'train' must be a function without arguments, not {type(train).__name__}")
    if isinstance(min_ranks, bool) or not hasattr(min_ranks, "__index__"):
        raise TypeError(f"'min_ranks' must be an integer, not {type(min_ranks).__name__}")
    if min_ranks < 1:
        raise ValueError(f"'min_ranks' must be at least 1, not {min_ranks}")
    if (seconds := to_seconds(timeout)) == 0:
        raise ValueError("'timeout' must be more than zero, or no rank could wait for another")
    require_initialized("elastic")
    if process.training.batch_observer is not None:
        raise MeshError("elastic() cannot be called inside elastic()")
    checked = States(states)
    if process.is_alone_on_gloo:
        return train()
    from mesh._elastic.run import run  # It loads the extension.

    return run(train, checked, operator.index(min_ranks), seconds)
