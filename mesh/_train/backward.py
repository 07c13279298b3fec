"""Finding the end of the outermost backward(). The private names of torch's autograd are here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_queue_callback: Any = torch.autograd.Variable._execution_engine.queue_callback
_current_task: Any = torch._C._current_graph_task_id
_current_node: Any = torch._C._current_autograd_node


def is_in_backward() -> bool:
    return _current_node() is not None


class EndOfBackward:
    """Made inside a backward pass. Calls `finished` at its end, or `failed` after an error."""

    def __init__(
        self,
        joined: Callable[[int], None],
        finished: Callable[[], None],
        failed: Callable[[], None],
    ) -> None:
        """`joined` gets the number of the pass, and then that of each pass around it."""
        self._joined = joined
        self._finished = finished
        self._failed: Callable[[], None] | None = failed
        self._queue()

    def _queue(self) -> None:
        self._joined(_current_task())
        _queue_callback(self)

    def __call__(self) -> None:
        node = _current_node()
        if node is None:
            self._failed = None
            self._finished()
            return

        # This was a backward inside a node of another, as in reentrant checkpointing.
        def ask_outer_backward(*_: object) -> None:
            handle.remove()
            self._queue()

        handle = node.register_hook(ask_outer_backward)

    def __del__(self) -> None:
        # After an error, autograd drops its callbacks unheard.
        if self._failed is not None:
            self._failed()
