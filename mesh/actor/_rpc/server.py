"""One actor, in its process: a thread, an event loop, and the connections of its callers."""

from __future__ import annotations

import asyncio
import functools
import inspect
import os
import pickle
import select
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

from mesh._bootstrap import sockets as _sockets
from mesh._errors import MeshError, RemoteTraceback
from mesh._native import C
from mesh._runtime import by_value as _by_value
from mesh.actor._definition import endpoints_of, is_concurrent, point_of_call
from mesh.actor._rpc.connection import ALERT_SECONDS, Address, Connection, Switchboard, greet
from mesh.actor._rpc.messages import (
    BARE,
    CAST,
    CONSTRUCT,
    FAILURE,
    HEADER,
    RESULT,
    Body,
    is_plain,
    read_body,
    write_body,
)
from mesh.actor._rpc.replies import own
from mesh.actor._shape import Point, Shape
from mesh.actor._supervision.setbacks import Setbacks

_MOST_CONCURRENT = 4096
_FAIR_SHARE = 0.005  # How long calls may keep the loop's other work, and new callers, waiting.
_NO_RESULT = write_body(None, plain=True)

_set_running_loop: Callable[[Any], None] = asyncio._set_running_loop


class Caller(Connection):
    def __init__(self, channel: C.Channel, token: int) -> None:
        super().__init__(channel)
        self.token = token


class Envelope(NamedTuple):
    method: str
    point: Point
    participants: list[int] | None  # The ranks of a call on several.


Request = tuple[Caller, int, tuple[int, int], Envelope]  # With its kind, and its key.


class Server:
    def __init__(self, address: Address, listener: int, setbacks: Setbacks) -> None:
        self.address = address
        self.loop = asyncio.new_event_loop()
        self.thread = 0
        self.running: dict[tuple[int, int], tuple[str, float]] = {}  # By token and number.
        self.latest: dict[int, int] = {}  # By token, the latest call on several ranks.
        self.last_method = ""
        self.finished = threading.Event()
        self._setbacks = setbacks
        self._listener = socket.socket(fileno=listener)
        self._listener.setblocking(False)
        self._ungreeted: dict[int, socket.socket] = {}
        self._board: Switchboard[Caller] = Switchboard()
        self._board.events.register(listener, select.EPOLLIN)
        self._envelopes: dict[bytes, Envelope] = {}
        self._methods: dict[str, tuple[Any, bool, bool]] | None = None  # Is async, is concurrent.
        # What the constructor raised, and where. The exception itself would keep its locals alive.
        self._broken: tuple[str, str] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._woken = asyncio.Event()
        self._stopping = False

    def run(self) -> None:
        self.thread, own.address = threading.get_ident(), self.address
        C.set_call_of_thread(0)
        asyncio.set_event_loop(self.loop)
        self.loop.set_default_executor(ThreadPoolExecutor(_MOST_CONCURRENT))
        try:
            self.loop.run_until_complete(self._serve_until_stopped())
        except BaseException as error:  # As sys.exit() in an endpoint. It ends the whole process.
            status = error.code if isinstance(error, SystemExit) else 1
            if not isinstance(error, SystemExit) or not isinstance(status, int | None):
                traceback.print_exc()
            sys.stdout.flush()
            os._exit(status if isinstance(status, int) else status is not None)
        self.finished.set()

    def stop(self) -> None:
        """Once the calls that have come are answered. For any thread."""
        self._stopping = True
        self.loop.call_soon_threadsafe(self._woken.set)

    def close_in_child(self) -> None:
        self._listener.close()

    def has_finished(self, token: int, number: int) -> bool:
        return self.latest.get(token, 0) >= number and (token, number) not in self.running

    async def _serve_until_stopped(self) -> None:
        self.loop.add_reader(self._board.events.fileno(), self._look_at_sockets)
        while True:
            # An endpoint runs in this task, so it can cancel it, as by cancelling all tasks.
            with suppress(asyncio.CancelledError):
                return await self._serve()

    async def _serve(self) -> None:
        board, turn, look_around_at = self._board, 0, 0.0
        while True:
            callers = board.connections
            for _ in callers:
                turn += 1
                caller = callers[turn % len(callers)]
                letter = caller.channel.peek()
                if letter is not None and self._may_take(caller):
                    break
            else:
                if not await self._sleep():
                    return
                continue
            if unfinished := self._start(caller, letter):
                await unfinished
            if self._tasks or time.monotonic() > look_around_at:
                await asyncio.sleep(0)
                look_around_at = time.monotonic() + _FAIR_SHARE
            if not self._tasks:
                board.channels.await_letters(1, ALERT_SECONDS)

    def _forget_task(
        self, request: Request, running: Coroutine[Any, Any, Any], task: asyncio.Task[None]
    ) -> None:
        self._tasks.discard(task)
        if task.cancelled() and request[2] in self.running:  # It was cancelled before it began.
            running.close()
            self._reply(request, None, asyncio.CancelledError())
        self._woken.set()

    async def _sleep(self) -> bool:
        """False if it is time to stop."""
        self._woken.clear()
        self._look_at_sockets()
        for caller in self._board.connections:
            caller.flush()
            if caller.hung_up and caller.channel.peek() is None:
                self._board.remove(caller)
        waiting = self._board.set_asleep(True)
        unread = any(c.unread or c.backlog for c in self._board.connections)
        if any(map(self._may_take, waiting)):
            await asyncio.sleep(0)
        elif self._stopping and not (self._tasks or unread):
            return False
        else:
            timer = self.loop.call_later(0.05, self._woken.set) if unread else None
            await self._woken.wait()
            if timer:
                timer.cancel()
        self._board.set_asleep(False)
        return True

    def _look_at_sockets(self) -> None:
        if not self._board.events.poll(0):
            return
        self._woken.set()
        others = self._board.poll(0)
        for caller in self._board.connections:
            caller.flush()
        for file in others:
            if file in self._ungreeted:
                self._board.events.unregister(file)
                if greeted := greet(self._ungreeted.pop(file)):
                    self._board.add(Caller(*greeted))
            while connection := _sockets.accept(self._listener):
                self._ungreeted[connection.fileno()] = connection
                self._board.events.register(connection, select.EPOLLIN)

    def _may_take(self, caller: Caller) -> bool:
        """A caller that does not read its replies gets no more of them."""
        if self._methods is None:
            return (caller.channel.peek() or b"?")[0] == CONSTRUCT
        if caller.backlog:
            caller.flush()
        return (not caller.backlog or caller.hung_up) and len(self._tasks) < _MOST_CONCURRENT

    def _open(self, packed: bytes) -> Envelope:
        method, shape, ranks, together = pickle.loads(packed)
        point = Point(ranks.index(self.address.rank), Shape(*shape))
        return self._envelopes.setdefault(
            packed, Envelope(method, point, ranks if together else None)
        )

    def _start(self, caller: Caller, letter: bytes) -> Awaitable[None] | None:
        """Runs the call as far as it goes without waiting. The next call must await the rest."""
        kind, form, length, number = HEADER.unpack_from(letter)
        end = HEADER.size + length
        packed = letter[HEADER.size : end]
        envelope = self._envelopes.get(packed) or self._open(packed)
        key = (caller.token, number)
        request = (caller, kind, key, envelope)
        self.last_method = envelope.method
        self.running[key] = (envelope.method, time.monotonic())
        if envelope.participants:
            self.latest[caller.token] = number
            self._setbacks.begin(key)
        point_of_call.set(envelope.point)
        try:
            try:
                pieces = (
                    None if form == BARE else read_body(form, letter[end:], caller.in_peer_heap)
                )
            finally:
                caller.channel.pop()
            args, kwargs = pickle.loads(letter[end:]) if pieces is None else pieces.load()
            if kind == CONSTRUCT:
                self._construct(args[0], args[1:], kwargs)
                self._reply(request, None)
                return None
            if self._broken is not None:
                what, trace = self._broken
                raise MeshError(f"its constructor had raised {what}") from RemoteTraceback(trace)
            assert self._methods is not None
            method, is_async, concurrent = self._methods[envelope.method]
            if is_async:
                result = method(*args, **kwargs)
            elif concurrent:
                result = _call_in_thread(method, args, kwargs)
            else:
                result = self._call_outside_loop(method, args, kwargs)
        except BaseException as error:
            self._reply(request, None, error)
            return None
        # Also from an async def behind a decorator.
        if not isinstance(result, CoroutineType):
            self._reply(request, result)
            return None
        if not concurrent:
            return self._finish(request, result)
        task = self.loop.create_task(self._finish(request, result))
        self._tasks.add(task)
        task.add_done_callback(functools.partial(self._forget_task, request, result))
        return None

    async def _finish(self, request: Request, running: Awaitable[Any]) -> None:
        try:
            result = await running
        except _RaisedInThread as raised:
            self._reply(request, None, raised.errors.pop())
        except BaseException as error:
            self._reply(request, None, error)
        else:
            self._reply(request, result)

    def _reply(self, request: Request, result: object, error: BaseException | None = None) -> None:
        caller, kind, key, envelope = request
        failure, body = None, _NO_RESULT
        try:
            if result is not None and kind != CAST:
                body = _write_result(result)
        except BaseException as unwritable:
            return self._reply(request, None, unwritable)
        if error is not None:
            if isinstance(error, SystemExit):
                raise error
            failure, trace, body = _write_failure(error)
            if kind == CONSTRUCT:
                self._methods, self._broken = {}, (_describe(error), trace)
        if not caller.hung_up:
            caller.post(
                HEADER.pack(FAILURE if failure else RESULT, body[0], 0, key[1]) + body[1], body[2]
            )
        if envelope.participants:
            self._setbacks.end(key, self.address, envelope, failure)
        del self.running[key]

    def _call_outside_loop(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A plain `def` may then use asyncio.run()."""
        _set_running_loop(None)
        try:
            return function(*args, **kwargs)
        finally:
            _set_running_loop(self.loop)

    def _construct(self, cls: type, args: Any, kwargs: Any) -> None:
        if self._methods is not None:
            return  # The request to a process that died before it could take it.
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


class _RaisedInThread(Exception):
    """Carries an endpoint's exception past asyncio.

    A future refuses StopIteration, and replaces CancelledError and TimeoutError with its own.
    """

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        # The error's frames lead back to this object, so the receiver takes it out of the list.
        self.errors = [error]


async def _call_in_thread(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def call() -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            return _RaisedInThread(error)

    outcome = await asyncio.to_thread(call)
    if isinstance(outcome, _RaisedInThread):
        raise _RaisedInThread(outcome.errors.pop())
    # An async def behind a decorator has only made its coroutine so far.
    return await outcome if isinstance(outcome, CoroutineType) else outcome


def _describe(error: BaseException) -> str:
    try:
        return repr(error)
    except Exception:
        return type(error).__name__


def _write_result(result: object) -> Body:
    try:
        return write_body(result, is_plain((result,)))
    except (RuntimeError, MemoryError):
        raise
    except Exception as error:
        raise TypeError(f"the result cannot be pickled: {error}") from error


def _write_failure(error: BaseException) -> tuple[str, str, Body]:
    summary = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))
    pickled = b""
    with suppress(Exception):
        pickled = _by_value.dumps(error)
    return summary, trace, write_body((time.monotonic(), summary, trace, pickled), plain=True)
