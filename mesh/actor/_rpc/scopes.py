"""Keeps each thread in the cancel scope of the call that it is working for.

The coroutines of several calls take turns on an actor's thread, so the thread's scope is set each
time one of them is resumed. mesh/actor/_supervision/cancellation.py opens and cancels the scopes.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any

from mesh._native import C


class CallScope:
    """The cancel scope of one call on this rank."""

    __slots__ = ("generation", "id", "is_open", "native")

    def __init__(self, scope_id: int, processes: list[int], generation: int | None = None) -> None:
        self.id = scope_id  # This is zero for a call on one rank.
        self.native = C.CancelScope(scope_id, processes)
        self.generation = generation  # This is that of the world in which the call began.
        self.is_open = True


class _ThreadState(threading.local):
    scope: CallScope | None = None

    @property
    def has_chosen(self) -> bool:
        """Until it has, the thread is in the process's default scope."""
        return "scope" in vars(self)


thread_state = _ThreadState()


def enter(scope: CallScope | None) -> CallScope | None:
    """Puts this thread in the scope, or in none, and returns the one that it was in."""
    previous, thread_state.scope = thread_state.scope, scope
    # A task can outlive the call that created it.
    C.set_scope_of_thread(scope.native if scope is not None and scope.is_open else None)
    return previous


class ScopedCoroutine(Coroutine[Any, Any, Any]):
    """Runs each step of a coroutine in a scope."""

    def __init__(self, inner: Coroutine[Any, Any, Any], scope: CallScope) -> None:
        self._inner = inner
        self._scope = scope

    def send(self, value: Any = None) -> Any:
        previous = enter(self._scope)
        try:
            return self._inner.send(value)
        finally:
            enter(previous)

    def throw(self, *error: Any) -> Any:
        previous = enter(self._scope)
        try:
            return self._inner.throw(*error)
        finally:
            enter(previous)
            del error  # Its traceback leads to this frame, and a cycle would keep the locals.

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Any:
        return self

    __iter__ = __await__
    __next__ = send

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)  # asyncio describes a task by its coroutine's attributes.


def create_task_in_scope(
    loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
) -> asyncio.Task[Any]:
    """A task factory, so that the tasks which an endpoint creates belong to its call."""
    if thread_state.scope is not None and asyncio.iscoroutine(coroutine):
        coroutine = ScopedCoroutine(coroutine, thread_state.scope)
    return asyncio.Task(coroutine, loop=loop, **options)
