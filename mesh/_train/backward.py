"""Finding the end of the outermost backward(). The private names of torch's autograd are here."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

_queue_callback: Any = torch.autograd.Variable._execution_engine.queue_callback
current_task: Callable[[], int] = torch._C._current_graph_task_id
_current_node: Any = torch._C._current_autograd_node


def is_in_backward() -> bool:
    return _current_node() is not None


def is_in_compiled_backward() -> bool:
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")  # It is slow to import.
    return compiled is not None and bool(compiled.in_compiled_autograd_region)


def add_first_hook(
    parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]
) -> RemovableHandle:
    """Registers a hook that sees each accumulated gradient before the user's own hooks do."""
    handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(hook)
    hooks: Any = parameter._post_accumulate_grad_hooks
    # Autograd calls them in the order of insertion, and ignores OrderedDict.move_to_end.
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


def has_hook(parameter: torch.Tensor, handle: RemovableHandle) -> bool:
    return handle.id in (parameter._post_accumulate_grad_hooks or ())


class BackwardPass:
    """Follows the running backward() to the end of the outermost one around it.

    Autograd runs each backward() as a task, and a node may start an inner one, as in reentrant
    checkpointing. A task calls its callbacks if it succeeds, and frees them in any case.
    """

    def __init__(self, ended: Callable[[BackwardPass, bool], None]) -> None:
        """`ended` is called once, and is told whether the pass succeeded."""
        self.task = -1  # The outermost task that is known to be running.
        self._ended: Callable[[BackwardPass, bool], None] | None = ended
        self._node_hook: RemovableHandle | None = None
        self.join_current_task()

    @property
    def is_between_tasks(self) -> bool:
        """Whether an inner task has ended, and the one around it is not known yet."""
        return self._node_hook is not None

    def join_current_task(self) -> None:
        if self._node_hook is not None:
            self._node_hook.remove()
            self._node_hook = None
        self.task = current_task()
        _queue_callback(_TaskCallback(self, self.task))

    def on_task_succeeded(self) -> None:
        node = _current_node()
        if node is None:
            self._end(True)
        else:
            # This finds the outer task if another thread frees the inner one, as on a GPU.
            self._node_hook = node.register_hook(lambda *_: self.join_current_task())

    def on_task_freed(self, task: int) -> None:
        if self._ended is None or task != self.task:
            return
        # Tasks are numbered as they start, so a running one with a lower number is an outer one.
        if 0 <= current_task() < task:
            self.join_current_task()
        elif not self.is_between_tasks:
            self._end(False)

    def _end(self, succeeded: bool) -> None:
        ended, self._ended = self._ended, None
        if ended is not None:
            ended(self, succeeded)


class _TaskCallback:
    def __init__(self, owner: BackwardPass, task: int) -> None:
        self._owner = owner
        self._task = task

    def __call__(self) -> None:
        self._owner.on_task_succeeded()

    def __del__(self) -> None:
        self._owner.on_task_freed(self._task)
