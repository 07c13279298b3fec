"""One actor, in its process: a thread, an event loop, and the connections of its callers."""

from __future__ import annotations

import asyncio
import inspect
import os
import pickle
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle

from mesh import _sockets
from mesh._errors import MeshError
from mesh._native import C
from mesh._pickling import Pieces
from mesh.actor import _letters as letters
from mesh.actor._connection import Address, Connection, Switchboard, greet, spin_seconds
from mesh.actor._definition import endpoints_of, is_concurrent, point_of_call
from mesh.actor._replies import own
from mesh.actor._setbacks import Setbacks
from mesh.actor._shape import Point, Shape

_MOST_CONCURRENT = 4096
_FAIR_SHARE = 0.001  # How long calls may keep the loop's other work, and new callers, waiting.
_NO_RESULT = letters.write_body(None, plain=True)

_set_running_loop: Callable[[Any], None] = asyncio._set_running_loop


class Caller(Connection):
    def __init__(self, channel: C.Channel, token: int) -> None:
        super().__init__(channel)
        self.token = token


class Envelope(NamedTuple):
    method: str
    point: Point
    participants: list[int] | None  # The ranks of a call on several.


class Request(NamedTuple):
    caller: Caller
    kind: int
    number: int
    envelope: Envelope
    arguments: Pieces | Exception


class Server:
    def __init__(self, address: Address, listener: int, setbacks: Setbacks) -> None:
        self.address = address
        self.loop = asyncio.new_event_loop()
        self.thread = 0
        self.running: dict[tuple[int, int], tuple[str, float]] = {}  # By token and number.
        self.latest: dict[int, int] = {}  # The highest number begun, by token.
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
        self._broken: BaseException | None = None  # What the constructor raised.
        self._tasks: set[asyncio.Task[None]] = set()
        self._woken = asyncio.Event()
        self._stopping = False
        self._turn = 0

    def run(self) -> None:
        self.thread, own.address = threading.get_ident(), self.address
        asyncio.set_event_loop(self.loop)
        try:
            self.loop.run_until_complete(self._serve())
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

    async def _serve(self) -> None:
        spin = spin_seconds()
        look_around_at = 0.0
        self.loop.add_reader(self._board.events.fileno(), self._look_at_sockets)
        while True:
            if (request := self._take()) is not None:
                entry = (self._methods or {}).get(request.envelope.method)
                self._begin(request)
                if entry is not None and entry[2]:
                    task = self.loop.create_task(self._answer(request))
                    self._tasks.add(task)
                    task.add_done_callback(self._forget_task)
                    look_around_at = 0
                else:
                    await self._answer(request)
                del request
                if time.monotonic() < look_around_at:
                    continue
                await asyncio.sleep(0)
            elif self._has_letter_soon(spin):
                continue
            elif not await self._sleep():
                return
            look_around_at = time.monotonic() + _FAIR_SHARE

    def _forget_task(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._woken.set()

    def _has_letter_soon(self, spin: float) -> bool:
        if self._tasks or self._methods is None or any(c.backlog for c in self._board.connections):
            return False
        return C.await_letter(self._board.channels, spin)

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
        for file in self._board.poll(0):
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
            return (caller.channel.peek() or b"?")[0] == letters.CONSTRUCT
        return (not caller.backlog or caller.hung_up) and len(self._tasks) < _MOST_CONCURRENT

    def _take(self) -> Request | None:
        callers = self._board.connections
        for _ in callers:
            self._turn += 1
            caller = callers[self._turn % len(callers)]
            if (letter := caller.channel.peek()) is None or not self._may_take(caller):
                continue
            kind, form, length, number = letters.HEADER.unpack_from(letter)
            end = letters.HEADER.size + length
            packed = letter[letters.HEADER.size : end]
            arguments: Pieces | Exception
            try:
                arguments = letters.read_body(form, letter[end:], caller.in_peer_heap)
            except Exception as error:
                arguments = error
            caller.channel.pop()
            return Request(
                caller, kind, number, self._envelopes.get(packed) or self._open(packed), arguments
            )
        return None

    def _open(self, packed: bytes) -> Envelope:
        method, shape, ranks, together = pickle.loads(packed)
        point = Point(ranks.index(self.address.rank), Shape(*shape))
        return self._envelopes.setdefault(
            packed, Envelope(method, point, ranks if together else None)
        )

    def _begin(self, request: Request) -> None:
        token, number = request.caller.token, request.number
        self.last_method = request.envelope.method
        self.running[token, number] = (self.last_method, time.monotonic())
        if number > self.latest.get(token, 0):
            self.latest[token] = number
        if request.envelope.participants:
            self._setbacks.begin((token, number))

    async def _answer(self, request: Request) -> None:
        caller, kind, number, envelope, arguments = request
        point_of_call.set(envelope.point)
        failure = result = None
        try:
            if isinstance(arguments, Exception):
                raise arguments
            args, kwargs = arguments.load()
            if kind == letters.CONSTRUCT:
                self._construct(args[0], args[1:], kwargs)
            elif self._broken is not None or self._methods is None:
                raise MeshError(f"its constructor had raised {self._broken!r}") from self._broken
            else:
                method, is_async, concurrent = self._methods[envelope.method]
                if is_async:
                    result = await method(*args, **kwargs)
                elif concurrent:
                    result = await asyncio.to_thread(method, *args, **kwargs)
                else:
                    result = self._call_outside_loop(method, args, kwargs)
                    if inspect.iscoroutine(result):  # An async def behind a decorator.
                        result = await result
            body = _NO_RESULT if result is None or kind == letters.CAST else _write_result(result)
        except SystemExit:
            raise
        except BaseException as error:
            if kind == letters.CONSTRUCT:
                self._methods, self._broken = {}, error
            failure, body = _write_failure(error)
        form, contents, parcels = body
        header = letters.HEADER.pack(
            letters.FAILURE if failure else letters.RESULT, form, 0, number
        )
        if not caller.hung_up:
            caller.post(header + contents, parcels)
        if envelope.participants:
            self._setbacks.end((caller.token, number), self.address, envelope, failure)
        del self.running[caller.token, number]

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


def _write_result(result: object) -> letters.Body:
    try:
        return letters.write_body(result, letters.is_plain((result,)))
    except (RuntimeError, MemoryError):
        raise
    except Exception as error:
        raise TypeError(f"the result cannot be pickled: {error}") from error


def _write_failure(error: BaseException) -> tuple[str, letters.Body]:
    summary = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))
    pickled = b""
    with suppress(Exception):
        pickled = cloudpickle.dumps(error)
    return summary, letters.write_body((time.monotonic(), summary, trace, pickled), plain=True)
