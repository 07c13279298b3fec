"""How an endpoint's result or exception gets from where it arose into a reply."""

from __future__ import annotations

import asyncio
import contextvars
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from mesh._errors import MeshError, PeerDiedError
from mesh._runtime import by_value
from mesh.actor._rpc.messages import Body, Written, is_plain, write_body
from mesh.actor._rpc.scopes import CallScope, enter


class RaisedInThread(Exception):
    """Carries an endpoint's exception past asyncio.

    A future refuses StopIteration, and replaces CancelledError and TimeoutError with its own.
    """

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        # The error's frames lead back to this object, so the receiver takes it out of the list.
        self.errors = [error]


async def call_in_thread(
    threads: Executor, scope: CallScope | None, method: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    def call() -> Any:
        enter(scope)
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            return RaisedInThread(error)

    loop = asyncio.get_running_loop()
    outcome = await loop.run_in_executor(threads, contextvars.copy_context().run, call)
    if isinstance(outcome, RaisedInThread):
        raise RaisedInThread(outcome.errors.pop())
    # An async def behind a decorator has only made its coroutine so far.
    return await outcome if isinstance(outcome, CoroutineType) else outcome


def describe(error: BaseException) -> str:
    try:
        return repr(error)
    except Exception:
        return type(error).__name__


def write_result(result: object, is_remote: bool) -> Body:
    if type(result) is Written:
        return result.body
    if isinstance(result, GeneratorType | AsyncGeneratorType):
        raise TypeError("the endpoint yields, so use iterate(...) and not a call")
    try:
        return write_body(result, is_plain((result,)), 0, is_remote)
    except (RuntimeError, MemoryError):
        raise
    except Exception as error:
        raise TypeError(f"the result cannot be pickled: {error}") from error


def write_failure(error: BaseException, is_remote: bool) -> tuple[str, str, Body]:
    """Returns a summary of one line, the traceback from the user's first frame on, and the body."""
    summary = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))
    pickled = b""
    with suppress(Exception):
        pickled = by_value.dumps(error)
    is_death = type(error) is PeerDiedError and not (is_remote and error._left_in_order)
    dead_rank = getattr(error, "rank", None) if is_death else None
    # The clocks of two hosts cannot be compared, so there the caller goes by the error's class.
    when = None if is_remote else time.monotonic()
    report = (when, isinstance(error, MeshError), summary, trace, pickled, dead_rank)
    return summary, trace, write_body(report, True, 0, is_remote)
