"""One actor, in its process: a thread, an event loop, and the calls that it runs."""

from __future__ import annotations

import asyncio
import functools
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
from typing import Any

from mesh._errors import MeshError
from mesh._native import C
from mesh._runtime import world
from mesh._runtime.state import process
from mesh.actor._definition import running_call
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.instance import Instance, Method, running_instance
from mesh.actor._rpc.messages import (
    CALL,
    CANCEL,
    CONSTRUCT,
    PICKLE,
    RESULT,
    RUN,
    SPIN_SECONDS,
    read_body,
)
from mesh.actor._rpc.outcomes import (
    RaisedInThread,
    call_in_thread,
    describe,
)
from mesh.actor._rpc.ports import ResponsePort
from mesh.actor._rpc.request import NO_RESULT, Envelope, Key, Request
from mesh.actor._rpc.scopes import ScopedCoroutine, create_task_in_scope, enter
from mesh.actor._shape import Point, Shape
from mesh.actor._state import state

_MOST_CONCURRENT = 4096
# A stream of calls keeps the loop's other work, and new callers, waiting for at most this long.
_FAIR_SHARE = 0.005
# Nothing announces that a caller has read a large reply, so that is checked at this interval.
_POLL_SECONDS = 0.05
# A withdrawal may come after its call has ended, so the oldest of too many is forgotten.
_MOST_WITHDRAWN = 1 << 16
_OWN_METHOD = Method(None, False, False, False)


OnEnd = Callable[["Server", str, bool], None]  # It is told why, and whether that is a failure.


class Server:
    def __init__(self, address: Address, listener: int, on_end: OnEnd) -> None:
        """Takes over the listener, also if it raises. `on_end` is for an actor that ends alone."""
        self._rpc = C.RpcServer(listener)
        self.address = address
        self.loop = _new_event_loop()
        self.instance = Instance(address, self.loop, self._begin_end)
        self.thread = 0
        self.running: dict[Key, tuple[str, float]] = {}  # This has each call's method and start.
        self.last_method = ""
        self._on_end = on_end
        self._cancellation = None if address.number == 0 else state.cancellation
        self._envelopes: dict[bytes, Envelope] = {}
        # These threads enter their calls' scopes for good, so asyncio.to_thread() has others.
        self._threads = ThreadPoolExecutor(_MOST_CONCURRENT)
        self._tasks: set[asyncio.Task[None]] = set()
        self._cancellable: dict[Key, asyncio.Task[Any]] = {}  # These run an `async def`.
        self._withdrawn: dict[Key, None] = {}
        self._woken = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._stopping = False
        self._ending: asyncio.Task[Exception | None] | None = None  # It stops this actor alone.
        self._stop_requests = 0  # This many of the running calls wait for that.
        self._awaiting_ports: set[Request] = set()

    def run(self) -> None:
        self.thread = threading.get_ident()
        enter(None)
        running_instance.set(self.instance)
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
        if self._ending is not None:
            self._close()

    def stop(self) -> None:
        """Makes run() return once the calls that have come are answered. It is for any thread."""
        self._stopping = True
        self._call_soon(self._woken.set)
        # A task that never ends would keep __cleanup__ from running before the process is killed.
        if hasattr(self.instance.actor, "__cleanup__"):
            self._call_soon(self._cancel_concurrent)

    def withdraw(self, key: Key) -> None:
        """Keeps a call from starting, or cancels a running `async def`. It is for any thread."""
        self._withdrawn[key] = None
        if len(self._withdrawn) > _MOST_WITHDRAWN:
            self._withdrawn.pop(next(iter(self._withdrawn)), None)
        self._call_soon(self._cancel_running, key)

    def may_bring(self, token: int, number: int) -> bool:
        """Returns whether this call has yet to be taken, and can be. It is for any thread."""
        try:
            return self._ending is None and self._rpc.may_bring(token, number)
        finally:
            self._call_soon(self._poll)

    def list_unanswered_ports(self) -> list[str]:
        """Names their endpoints. It is for any thread."""
        return [request.envelope.method for request in self._awaiting_ports.copy()]

    def _call_soon(self, function: Callable[..., object], *args: Any) -> None:
        with suppress(RuntimeError):  # The actor has ended.
            self.loop.call_soon_threadsafe(function, *args)

    async def _serve_until_stopped(self) -> None:
        self._serving: Any = asyncio.current_task()
        self.loop.add_reader(self._rpc.fileno(), self._poll)
        while True:
            # An endpoint runs in this task, so it can cancel it, as by cancelling all tasks.
            with suppress(asyncio.CancelledError):
                await self._serve()
                break
        if self._ending is None:
            try:
                await self.instance.clean_up("its process was stopped", None)
            except Exception:
                traceback.print_exc()

    def _begin_end(self, why: str, error: BaseException | None) -> asyncio.Task[Exception | None]:
        """The actor goes on answering meanwhile, with refusals."""
        if self._ending is None:
            self.instance.refuse_calls(why)
            self._cancel_concurrent()
            self._ending = self.loop.create_task(self._end(why, error))
        return self._ending

    async def _end(self, why: str, error: BaseException | None) -> Exception | None:
        """Returns the error of __cleanup__, unless it has printed that."""
        while len(self.running) > self._stop_requests:
            await asyncio.sleep(0.001)
        try:
            await self.instance.clean_up(why, error)
        except Exception as raised:
            if self._stop_requests:
                return raised
            traceback.print_exc()
        finally:
            for request in list(self._awaiting_ports):
                self._answer_port(request, None, MeshError(f"{why} before it had answered"))
            self._on_end(self, why, error is not None)
            self.stop()
        return None

    def _close(self) -> None:
        """Frees the descriptors and threads of an actor whose process lives on."""
        self.loop.remove_reader(self._rpc.fileno())
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        state.servers.pop(self.address.actor, None)
        self._threads.shutdown(wait=False)
        self.loop.close()
        del self._rpc

    async def _serve(self) -> None:
        yield_at = 0.0
        while True:
            if (message := self._next_call()) is None:
                if self._rpc.spin_for_rest(SPIN_SECONDS):
                    await asyncio.sleep(0)
                elif not await self._sleep():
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
        if self.instance.methods is not None:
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
        elif self._stopping and not self._tasks:
            is_ending = self._ending is not None and not self._ending.done()
            is_busy = is_ending or self.running or self._rpc.needs_polling()
            if not is_busy and self._rpc.has_delivered():
                return False
            await asyncio.sleep(0.001)
        else:
            await self._woken.wait()
        self._rpc.set_sleeping(False)
        return True

    def _poll(self) -> None:
        self._rpc.poll()
        self._woken.set()
        if not all(reader.is_alive for _, reader in list(self.instance.generators.values())):
            self.instance.start_task(self.instance.close_generators, True)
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
        point = Point(ranks.index(self.address.rank) if ranks else 0, Shape(*shape))
        others = None
        if together and self._cancellation is not None:
            others = self._cancellation.participants(self.address, method, ranks)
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
        cancellation, instance = self._cancellation, self.instance
        if kind == CANCEL:
            self._rpc.take(connection)
            if cancellation is not None:
                cancellation.cancel_if_over(pickle.loads(body))
            self._rpc.reply(connection, number, RESULT, *NO_RESULT)
            return None
        envelope = self._envelopes.get(packed) or self._open(packed)
        key = (token, number)
        self.last_method = envelope.method
        self.running[key] = (envelope.method, time.monotonic())
        # The scope opens before the call is taken, so the agent finds the call in one of the two.
        scope = cancellation.open(token, number, envelope.participants) if cancellation else None
        request = Request(connection, kind, key, envelope, scope, self.address.number == 0)
        running_call.set((envelope, key))
        if scope is not None:
            enter(scope)
        try:
            try:
                pieces = None if form == PICKLE else read_body(form, body, connection)
            finally:
                self._rpc.take(connection)
            if kind == CONSTRUCT:
                self._await_bootstrap()
            args, kwargs = pickle.loads(body) if pieces is None else pieces.load()
            if self._withdrawn and self._withdrawn.pop(key, True) is None:
                raise asyncio.CancelledError("the caller has cancelled the call")
            if kind == CONSTRUCT:
                instance.construct(envelope.point, args[0], args[1:], kwargs)
                result, is_concurrent, is_in_thread = None, False, False
            else:
                is_own = kind == RUN and not envelope.method.isidentifier()
                method = _OWN_METHOD if is_own else instance.find(envelope.method)
                function, is_async, is_concurrent, has_port = method
                if kind == RUN:
                    function, args = args[0], (instance, connection, *args[1:])
                elif has_port:
                    args = (self._make_port(request), *args)
                is_in_thread = is_concurrent and not is_async
                if is_async:
                    result = function(*args, **kwargs)
                elif is_concurrent:
                    result = call_in_thread(self._threads, scope, function, args, kwargs)
                else:
                    result = instance.call_outside_loop(function, args, kwargs)
        except BaseException as error:
            self._reply(request, None, error)
            return None
        finally:
            if scope is not None:
                enter(None)
        # An async def behind a decorator also returns a coroutine.
        if not isinstance(result, CoroutineType):
            if result is self._ending and result is not None:
                self._stop_requests += 1
                result.add_done_callback(lambda task: self._reply(request, None, task.result()))
            else:
                self._reply(request, result)
            return None
        running = result if scope is None else ScopedCoroutine(result, scope)
        # The arguments stay until the reply, so that an error goes ahead of a dropped port's.
        finishing = self._finish(request, running, args if request.has_port else None)
        if not is_concurrent:
            self._cancellable[key] = self._serving
            return finishing
        task = self.loop.create_task(finishing)
        self._tasks.add(task)
        if not is_in_thread:
            self._cancellable[key] = task
        task.add_done_callback(functools.partial(self._forget_task, request, running))
        return None

    def _await_bootstrap(self) -> None:
        """The agent's constructor calls the mesh's bootstrap function."""
        if self.address.number != 0:
            agent = state.servers[self.address.agent.actor].instance
            agent.constructed.wait()
            agent.require_working()

    def _make_port(self, request: Request) -> ResponsePort[Any]:
        if request.kind == CALL:  # A broadcast is answered when its endpoint returns.
            request.has_port = True
            self._awaiting_ports.add(request)
        return ResponsePort(self.address.agent, functools.partial(self._answer_port, request))

    def _answer_port(self, request: Request, result: object, error: BaseException | None) -> None:
        """It is for any thread."""
        if request.has_port and not request.is_answered:
            rpc = self._rpc
            if request.answer(rpc, result) if error is None else request.fail(rpc, error)[0]:
                self._call_soon(self._poll_later)
            self._awaiting_ports.discard(request)

    def _cancel_concurrent(self) -> None:
        for task in self._tasks.intersection(self._cancellable.values()):
            task.cancel()

    def _cancel_running(self, key: Key) -> None:
        if task := self._cancellable.get(key):
            self._withdrawn[key] = None
            task.cancel()

    async def _finish(self, request: Request, running: Awaitable[Any], _: object) -> None:
        try:
            result = await running
        except RaisedInThread as raised:
            self._reply(request, None, raised.errors.pop())
        except BaseException as error:
            self._reply(request, None, error)
        else:
            self._reply(request, result)
        # Since Python 3.11, a task counts its cancellations, and this one may serve the next call.
        if self._withdrawn.pop(request.key, True) is None and sys.version_info >= (3, 11):
            asyncio.current_task().uncancel()  # type: ignore[union-attr]

    def _forget_task(
        self, request: Request, running: Coroutine[Any, Any, Any], task: asyncio.Task[None]
    ) -> None:
        self._tasks.discard(task)
        if task.cancelled() and request.key in self.running:  # It was cancelled before it began.
            running.close()
            self._reply(request, None, asyncio.CancelledError())
        self._woken.set()

    def _reply(self, request: Request, result: object, error: BaseException | None = None) -> None:
        """Is called when the endpoint has returned, or raised."""
        failure, needs_polling = None, False
        if error is None and not request.has_port:
            try:
                needs_polling = request.answer(self._rpc, result)
            except BaseException as unwritable:
                return self._reply(request, None, unwritable)
        elif error is not None:
            if isinstance(error, SystemExit):
                raise error
            needs_polling, failure, trace = request.fail(self._rpc, error)
            self._awaiting_ports.discard(request)
            if request.kind == CONSTRUCT:
                who = "its mesh's bootstrap" if self.address.number == 0 else "its constructor"
                self.instance.refuse_calls(f"{who} had raised {describe(error)}", trace)
        if needs_polling:
            self._poll_later()
        # The reply goes first, so that the caller hears of the cause before its consequences.
        if request.scope is not None:
            assert self._cancellation is not None
            participants = request.envelope.participants
            self._cancellation.close(request.scope, request.key, participants, failure)
            if process.keeps_session and request.kind != RUN:
                world.release_session()
        del self.running[request.key]
        self._cancellable.pop(request.key, None)


def _new_event_loop() -> asyncio.AbstractEventLoop:
    # A loop that is left half-built for lack of its three descriptors prints errors when freed.
    with (
        socket.socket(socket.AF_UNIX),
        socket.socket(socket.AF_UNIX),
        socket.socket(socket.AF_UNIX),
    ):
        pass
    return asyncio.new_event_loop()
