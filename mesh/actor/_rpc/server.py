"""One actor, in its process: a thread, an event loop, and the calls that it runs."""

from __future__ import annotations

import asyncio
import functools
import inspect
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import CoroutineType
from typing import Any, NamedTuple

from mesh._errors import MeshError, RemoteTraceback
from mesh._native import C
from mesh.actor._definition import endpoints_of, is_concurrent, point_of_call
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.call import REFUSAL
from mesh.actor._rpc.messages import (
    BROADCAST,
    CANCEL,
    CONSTRUCT,
    FAILURE,
    PICKLE,
    RESULT,
    SPIN_SECONDS,
    read_body,
    write_body,
)
from mesh.actor._rpc.outcomes import (
    RaisedInThread,
    call_in_thread,
    describe,
    write_failure,
    write_result,
)
from mesh.actor._rpc.scopes import CallScope, ScopedCoroutine, create_task_in_scope, enter
from mesh.actor._shape import Point, Shape
from mesh.actor._supervision.cancellation import Cancellation, Participants

_MOST_CONCURRENT = 4096
# A stream of calls keeps the loop's other work, and new callers, waiting for at most this long.
_FAIR_SHARE = 0.005
# Nothing announces that a caller has read a large reply, so that is checked at this interval.
_POLL_SECONDS = 0.05
_NO_RESULT = write_body(None, plain=True)

_set_running_loop: Callable[[Any], None] = asyncio._set_running_loop


class Envelope(NamedTuple):
    method: str
    point: Point
    participants: Participants | None  # A call on one rank has none.


Key = tuple[int, int]  # A call is known by its caller's token and its number.
Request = tuple[C.RpcConnection, int, Key, Envelope, CallScope | None]  # The int is its kind.


class Server:
    def __init__(self, address: Address, listener: int, cancellation: Cancellation) -> None:
        """Takes over the listener, also if it raises."""
        self._rpc = C.RpcServer(listener)
        self.address = address
        self.loop = _new_event_loop()
        self.thread = 0
        self.running: dict[Key, tuple[str, float]] = {}  # This has each call's method and start.
        self.last_method = ""
        self._cancellation = cancellation
        self._envelopes: dict[bytes, Envelope] = {}
        # Each method is listed with whether it is async, and whether it is concurrent.
        self._methods: dict[str, tuple[Any, bool, bool]] | None = None
        # This says what the constructor raised, and where. The exception would keep its locals.
        self._broken: tuple[str, str] | None = None
        # These threads enter their calls' scopes for good, so asyncio.to_thread() has others.
        self._threads = ThreadPoolExecutor(_MOST_CONCURRENT)
        self._tasks: set[asyncio.Task[None]] = set()
        self._woken = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._stopping = False

    def run(self) -> None:
        self.thread = threading.get_ident()
        enter(None)
        asyncio.set_event_loop(self.loop)
        self.loop.set_default_executor(ThreadPoolExecutor(_MOST_CONCURRENT))
        self.loop.set_task_factory(create_task_in_scope)
        try:
            self.loop.run_until_complete(self._serve_until_stopped())
        except BaseException as error:  # An endpoint's sys.exit() ends the whole process.
            status = error.code if isinstance(error, SystemExit) else 1
            if not isinstance(error, SystemExit) or not isinstance(status, int | None):
                traceback.print_exc()
            sys.stdout.flush()
            os._exit(status if isinstance(status, int) else status is not None)

    def stop(self) -> None:
        """Makes run() return once the calls that have come are answered. It is for any thread."""
        self._stopping = True
        self.loop.call_soon_threadsafe(self._woken.set)

    def may_bring(self, token: int, number: int) -> bool:
        """Returns whether this call has yet to be taken, and can be. It is for any thread."""
        try:
            return self._rpc.may_bring(token, number)
        finally:
            self.loop.call_soon_threadsafe(self._poll)

    async def _serve_until_stopped(self) -> None:
        self.loop.add_reader(self._rpc.fileno(), self._poll)
        while True:
            # An endpoint runs in this task, so it can cancel it, as by cancelling all tasks.
            with suppress(asyncio.CancelledError):
                return await self._serve()

    async def _serve(self) -> None:
        yield_at = 0.0
        while True:
            if (message := self._next_call()) is None:
                if not await self._sleep():
                    return
                continue
            if unfinished := self._start(*message):
                await unfinished
            message = unfinished = None  # They would keep the connection of a caller that has gone.
            if self._tasks or time.monotonic() > yield_at:
                await asyncio.sleep(0)
                yield_at = time.monotonic() + _FAIR_SHARE
            if not self._tasks:
                self._rpc.spin(SPIN_SECONDS)

    def _next_call(self) -> tuple[C.RpcConnection, int, int, int, int, bytes, bytes] | None:
        if self._methods is not None:
            return self._rpc.peek(False) if len(self._tasks) < _MOST_CONCURRENT else None
        # Other calls wait for the constructor's, unless that may have been refused.
        return self._rpc.peek(True) or (self._rpc.peek(False) if self._rpc.has_refused() else None)

    async def _sleep(self) -> bool:
        """Returns False if it is time to stop."""
        self._poll()
        self._woken.clear()
        self._rpc.set_sleeping(True)
        if self._next_call() is not None:
            await asyncio.sleep(0)
        elif self._stopping and not (self._tasks or self._rpc.needs_polling()):
            return False
        else:
            await self._woken.wait()
        self._rpc.set_sleeping(False)
        return True

    def _poll(self) -> None:
        self._rpc.poll()
        self._woken.set()
        if self._rpc.needs_polling():
            self._poll_later()

    def _poll_later(self) -> None:
        if self._timer is None:
            self._timer = self.loop.call_later(_POLL_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._poll()

    def _open(self, packed: bytes) -> Envelope:
        method, shape, ranks, together = pickle.loads(packed)
        point = Point(ranks.index(self.address.rank), Shape(*shape))
        others = self._cancellation.participants(self.address, method, ranks) if together else None
        return self._envelopes.setdefault(packed, Envelope(method, point, others))

    def _start(
        self,
        connection: C.RpcConnection,
        token: int,
        number: int,
        kind: int,
        form: int,
        packed: bytes,
        body: bytes,
    ) -> Awaitable[None] | None:
        """Runs the call as far as it goes without waiting. The next call must await the rest."""
        if kind == CANCEL:
            self._rpc.take(connection)
            self._cancellation.cancel_if_over(pickle.loads(body))
            self._rpc.reply(connection, number, RESULT, *_NO_RESULT)
            return None
        envelope = self._envelopes.get(packed) or self._open(packed)
        key = (token, number)
        self.last_method = envelope.method
        self.running[key] = (envelope.method, time.monotonic())
        # The scope opens before the call is taken, so the agent finds the call in one of the two.
        is_agent = self.address.number == 0
        scope = None if is_agent else self._cancellation.open(token, number, envelope.participants)
        request = (connection, kind, key, envelope, scope)
        point_of_call.set(envelope.point)
        if scope is not None:
            enter(scope)
        try:
            try:
                pieces = None if form == PICKLE else read_body(form, body, connection)
            finally:
                self._rpc.take(connection)
            args, kwargs = pickle.loads(body) if pieces is None else pieces.load()
            if kind == CONSTRUCT:
                self._construct(args[0], args[1:], kwargs)
                result, concurrent = None, False
            else:
                if not self._methods:
                    self._refuse_call()
                method, is_async, concurrent = self._methods[envelope.method]  # type: ignore[index]
                if is_async:
                    result = method(*args, **kwargs)
                elif concurrent:
                    result = call_in_thread(self._threads, scope, method, args, kwargs)
                else:
                    result = self._call_outside_loop(method, args, kwargs)
        except BaseException as error:
            self._reply(request, None, error)
            return None
        finally:
            if scope is not None:
                enter(None)
        # An async def behind a decorator also returns a coroutine.
        if not isinstance(result, CoroutineType):
            self._reply(request, result)
            return None
        running = result if scope is None else ScopedCoroutine(result, scope)
        if not concurrent:
            return self._finish(request, running)
        task = self.loop.create_task(self._finish(request, running))
        self._tasks.add(task)
        task.add_done_callback(functools.partial(self._forget_task, request, running))
        return None

    def _refuse_call(self) -> None:
        if self._methods is None:
            raise MeshError(f"its constructor could not be called: {REFUSAL}")
        if self._broken is not None:
            what, trace = self._broken
            raise MeshError(f"its constructor had raised {what}") from RemoteTraceback(trace)

    async def _finish(self, request: Request, running: Awaitable[Any]) -> None:
        try:
            result = await running
        except RaisedInThread as raised:
            self._reply(request, None, raised.errors.pop())
        except BaseException as error:
            self._reply(request, None, error)
        else:
            self._reply(request, result)

    def _forget_task(
        self, request: Request, running: Coroutine[Any, Any, Any], task: asyncio.Task[None]
    ) -> None:
        self._tasks.discard(task)
        if task.cancelled() and request[2] in self.running:  # It was cancelled before it began.
            running.close()
            self._reply(request, None, asyncio.CancelledError())
        self._woken.set()

    def _reply(self, request: Request, result: object, error: BaseException | None = None) -> None:
        connection, kind, key, envelope, scope = request
        failure, body = None, _NO_RESULT
        try:
            if result is not None and kind != BROADCAST:
                body = write_result(result)
        except BaseException as unwritable:
            return self._reply(request, None, unwritable)
        if error is not None:
            if isinstance(error, SystemExit):
                raise error
            failure, trace, body = write_failure(error)
            if kind == CONSTRUCT:
                self._methods, self._broken = {}, (describe(error), trace)
        if self._rpc.reply(connection, key[1], RESULT if error is None else FAILURE, *body):
            self._poll_later()
        # The reply goes first, so that the caller hears of the cause before its consequences.
        if scope is not None:
            self._cancellation.close(scope, key, envelope.participants, failure)
        del self.running[key]

    def _call_outside_loop(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Hides the running loop, so that a plain `def` may use asyncio.run()."""
        _set_running_loop(None)
        try:
            return function(*args, **kwargs)
        finally:
            _set_running_loop(self.loop)

    def _construct(self, cls: type, args: Any, kwargs: Any) -> None:
        if self._methods is not None:
            return  # A restarted process also gets the request that its predecessor never took.
        methods = endpoints_of(cls)
        kinds = {name: inspect.iscoroutinefunction(method) for name, method in methods.items()}
        # The constructor of an actor with async endpoints may start tasks.
        actor = (
            cls(*args, **kwargs)
            if any(kinds.values())
            else self._call_outside_loop(cls, args, kwargs)
        )
        self._methods = {
            name: (method.__get__(actor), kinds[name], is_concurrent(method))
            for name, method in methods.items()
        }
        self._actor = actor


def _new_event_loop() -> asyncio.AbstractEventLoop:
    # A loop that is left half-built for lack of its three descriptors prints errors when freed.
    with (
        socket.socket(socket.AF_UNIX),
        socket.socket(socket.AF_UNIX),
        socket.socket(socket.AF_UNIX),
    ):
        pass
    return asyncio.new_event_loop()
