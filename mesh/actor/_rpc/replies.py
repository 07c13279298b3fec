"""Sending a call, and waiting for its replies."""

from __future__ import annotations

import asyncio
import inspect
import math
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from mesh._errors import DeadlockError, MeshTimeoutError
from mesh._settings import Timeout, to_seconds
from mesh.actor._future import CancelledError, Future, setter_for_any_thread
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.client import Client, client
from mesh.actor._rpc.messages import SPIN_SECONDS, Body, is_plain, write_body
from mesh.actor._rpc.waits import Wait
from mesh.actor._state import state

Result = TypeVar("Result")

# A wait with a shorter timeout is left to it, since the program may be counting on that.
_SHORT_TIMEOUT = 60.0
_LOSS_SECONDS = 0.5
_REMOTE_LOSS_SECONDS = 9.0  # A cut network takes about this long to show.
_STAGE_POLL_SECONDS = 0.005
# cancel() waits this long for the agents, so that what the caller does next cannot overtake it.
_WITHDRAW_SECONDS = 1.0
_UNSET: Any = object()


def check_arguments(name: str, signature: inspect.Signature, args: Any, kwargs: Any) -> None:
    try:
        signature.bind(None, *args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name}{signature} cannot take these arguments: {error}") from None


def write_arguments(
    name: str, envelope: bytes, args: Any, kwargs: dict[str, Any], is_remote: bool
) -> Body:
    try:
        plain = is_plain(args) and is_plain(kwargs.values())
        return write_body((args, kwargs), plain, len(envelope), is_remote)
    except (RuntimeError, MemoryError):
        raise
    except Exception as error:
        raise unpicklable(name, error) from error


def unpicklable(name: str, error: Exception) -> TypeError:
    return TypeError(f"the arguments of {name} cannot be pickled: {error}")


def only_result(call: Call) -> Any:
    return call.result(0)


def await_room(call: Call, is_stage_full: Callable[[], bool] = lambda: False) -> None:
    """Holds the caller back while one of the mailboxes that its call went to is full."""
    calls, thread = client(), threading.get_ident()
    full = [address for address in call.addresses if calls.rpc.is_full(address.route)]
    if is_stage_full():
        full = list(call.addresses)
    if any(s.thread == thread and s.address in full for s in list(state.servers.values())):
        raise DeadlockError(
            f"{call.method} has filled this actor's own mailbox, which it cannot empty while it is "
            "in an endpoint. The call is still sent; make fewer at once"
        )

    def may_go_on() -> bool:
        return wait.error is not None or not any(calls.rpc.is_full(a.route) for a in full)

    with Wait(call, lambda: True) as wait:
        calls.wait(may_go_on, math.inf, nap=0.001)
        while wait.error is None and is_stage_full():
            calls.wait(lambda: False, _STAGE_POLL_SECONDS)
    if wait.error:
        raise wait.take_error()


class Reply(Future[Result]):
    __slots__ = ("_call", "_client", "_finish", "_needed", "_value")

    def __init__(
        self, calls: Client, call: Call, finish: Callable[[Call], Result], needed: int = 0
    ) -> None:
        """With `needed`, this is done after that many answers, and else when the call is."""
        self._client = calls
        self._call = call
        self._finish = finish
        self._needed = needed
        self._value = _UNSET

    def get(self, timeout: Timeout = None) -> Result:
        seconds = math.inf if timeout is None else to_seconds(timeout)
        if not self._spin(seconds):
            with Wait(self._call, lambda: seconds >= _SHORT_TIMEOUT) as wait:
                ended = self._client.wait(lambda: self._is_ready() or bool(wait.error), seconds)
            if not ended:
                raise MeshTimeoutError(
                    f"timed out after {seconds:g} s in {wait.describe()}. The call goes on"
                    + wait.findings
                )
            if wait.error and not self._is_ready():
                raise wait.take_error()
        return self._result()

    def done(self) -> bool:
        return self._is_ready() or self._client.wait(self._is_ready, 0)

    def cancel(self) -> bool:
        call = self._call
        if self.done() or not call.can_be_cancelled:
            return False
        call.is_cancelled = call.done = call.seen = True
        call.wake()
        asking = self._client.withdraw(call)
        self._client.wait(lambda: not asking.awaited(), _WITHDRAW_SECONDS)
        return True

    def __await__(self) -> Generator[Any, None, Result]:
        # With other coroutines waiting, spinning here would only hold them up.
        if not self._spin(0 if self._client.awaiters else math.inf):
            yield from self._sleep().__await__()
        return self._result()

    def _is_ready(self) -> bool:
        call = self._call
        return len(call.answers) >= self._needed or call.is_cancelled if self._needed else call.done

    def _spin(self, seconds: float) -> bool:
        return self._is_ready() or self._client.rpc.spin(self._is_ready, min(seconds, SPIN_SECONDS))

    async def _sleep(self) -> None:
        loop = asyncio.get_running_loop()
        changed = asyncio.Event()
        wake = setter_for_any_thread(changed)

        def is_alone() -> bool:
            """A timer may be a timeout, and another task may cancel this one."""
            return len(asyncio.all_tasks(loop)) == 1 and not getattr(loop, "_scheduled", True)

        with Wait(self._call, is_alone) as wait:
            self._client.awaiters.add(wait)
            self._call.callbacks.append(wake)
            try:
                self._client.rpc.hurry()
                while True:
                    changed.clear()
                    if self._is_ready():
                        return
                    if wait.error:
                        raise wait.take_error()
                    await changed.wait()
            finally:
                self._client.awaiters.discard(wait)
                self._call.callbacks.remove(wake)

    def _result(self) -> Result:
        if self._value is _UNSET:
            if self._call.is_cancelled:
                raise CancelledError(f"the call of {self._call.method} was cancelled")
            if self._call.failures:
                self._client.rpc.catch_up()  # The cause of the failure may have come meanwhile.
                # A dying process closes its sockets one by one, so other ranks can notice first.
                if not self._needed and self._call.expects_loss():
                    is_remote = any(address.gateway for address in self._call.awaited())
                    seconds = _REMOTE_LOSS_SECONDS if is_remote else _LOSS_SECONDS
                    self._client.wait(lambda: not self._call.expects_loss(), seconds)
            for step in self._client.before_results:
                step()
            self._value = self._finish(self._call)
        value: Result = self._value
        return value
