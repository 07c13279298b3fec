"""The user's object behind an actor, from its constructor to its __cleanup__."""

from __future__ import annotations

import asyncio
import inspect
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from mesh._errors import MeshError, RemoteTraceback
from mesh._native import C
from mesh.actor._definition import endpoints_of, options_of
from mesh.actor._future import Future
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.call import REFUSAL
from mesh.actor._shape import Point, Shape
from mesh.actor._supervision.failures import MeshFailure

_set_running_loop: Callable[[Any], None] = asyncio._set_running_loop

running_instance: ContextVar[Instance | None] = ContextVar("running_instance", default=None)


class Method(NamedTuple):
    function: Any
    is_async: bool
    is_concurrent: bool
    has_port: bool


class Instance:
    """Its methods are for the actor's own thread, except where they say otherwise."""

    def __init__(
        self,
        address: Address,
        loop: asyncio.AbstractEventLoop,
        stop: Callable[[str, BaseException | None], Any],
    ) -> None:
        """`stop` begins to stop the actor, for a reason or with an error, and returns that task."""
        self.address = address
        self.loop = loop
        self._begin_stop = stop
        self._causes: list[tuple[str, BaseException | None]] = []  # The first one counts.
        self.point = Point(0, Shape((), ()))  # This is its place among those it was spawned with.
        self.class_name = ""
        self.actor: Any = None
        self.methods: dict[str, Method] | None = None  # This is None until the constructor's end.
        self.constructed = threading.Event()
        self.generators: dict[str, tuple[Any, C.RpcConnection]] = {}  # Each is with its reader.
        self.owned: list[Callable[[], Future[None]]] = []  # These stop what it has spawned.
        self.can_supervise = False
        # This says why it takes no calls, with a traceback. An exception would keep its locals.
        self._refusal: tuple[str, str] | None = None
        self._supervising = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()

    def construct(self, point: Point, cls: type, args: Any, kwargs: Any) -> None:
        if self.methods is not None:
            return  # A restarted process also gets the request that its predecessor never took.
        self.point, self.class_name = point, cls.__name__
        self.can_supervise = hasattr(cls, "__supervise__")
        functions = endpoints_of(cls)
        # The constructor of an actor with async endpoints may start tasks.
        self.actor = (
            cls(*args, **kwargs)
            if any(map(_is_async, functions.values()))
            else self.call_outside_loop(cls, args, kwargs)
        )
        self.methods = {
            name: Method(function.__get__(self.actor), _is_async(function), *options_of(function))
            for name, function in functions.items()
        }
        self.constructed.set()

    def refuse_calls(self, why: str, trace: str = "") -> None:
        self.methods, self._refusal = {}, (why, trace)
        self.constructed.set()

    def require_working(self) -> None:
        """It is for any thread."""
        if self.methods is None:
            raise MeshError(f"its constructor could not be called: {REFUSAL}")
        if self._refusal is not None:
            why, trace = self._refusal
            raise MeshError(why) from (RemoteTraceback(trace) if trace else None)

    def find(self, name: str) -> Method:
        if not self.methods:
            self.require_working()
        assert self.methods is not None
        return self.methods[name]

    def call_outside_loop(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Hides the running loop, so that a plain `def` may use asyncio.run()."""
        # From Python 3.14 on, the current task belongs to the thread, and so is hidden too.
        if task := asyncio.current_task(self.loop):
            asyncio._leave_task(self.loop, task)
        _set_running_loop(None)
        try:
            return function(*args, **kwargs)
        finally:
            _set_running_loop(self.loop)
            if task:
                asyncio._enter_task(self.loop, task)

    def start_task(self, function: Callable[..., Any], *args: Any) -> None:
        """Runs a coroutine function on the actor's loop. It is for any thread."""

        def start() -> None:
            running_instance.set(self)
            self._tasks.add(task := self.loop.create_task(function(*args)))
            task.add_done_callback(self._tasks.discard)

        with suppress(RuntimeError):  # The actor has ended.
            self.loop.call_soon_threadsafe(start)

    @property
    def refuses_calls(self) -> bool:
        return self._refusal is not None

    def stop(self, why: str, error: BaseException | None) -> Any:
        """The loop may take a caller's request before that of a stop_soon() which came first."""
        self._causes.append((why, error))
        return self._begin_stop(*self._causes[0])

    def stop_soon(self, why: str, error: BaseException | None) -> None:
        """It is for any thread."""
        self._causes.append((why, error))
        with suppress(RuntimeError):  # The actor has ended.
            self.loop.call_soon_threadsafe(self.stop, why, error)

    def close_generator(self, key: str) -> Any:
        """The result must be awaited if it is not None."""
        generator, _ = self.generators.pop(key, (None, None))
        if inspect.isasyncgen(generator):
            return _close_async(generator)
        # One that is running in another thread is closed when that drops it.
        if generator is not None and not generator.gi_running:
            generator.close()
        return None

    async def close_generators(self, only_orphans: bool) -> None:
        for key, (_, reader) in list(self.generators.items()):
            if not (only_orphans and reader.is_alive):
                try:
                    await self._call(self.close_generator, key)
                except Exception:
                    traceback.print_exc()

    def supervise(self, failure: MeshFailure) -> None:
        """Has __supervise__ called, and the actor fail if it does not handle that. Any thread."""
        self.start_task(self._supervise, failure)

    async def clean_up(self, why: str, error: BaseException | None) -> None:
        """Stops what the actor has spawned, and calls its __cleanup__, whose error it raises."""
        actor, self.actor = self.actor, None
        self.refuse_calls(why)
        await self.close_generators(only_orphans=False)
        while self.owned:
            try:
                await self.owned.pop()()
            except MeshError:
                traceback.print_exc()
        if hook := getattr(actor, "__cleanup__", None):
            await self._call(hook, error)

    async def _supervise(self, failure: MeshFailure) -> None:
        async with self._supervising:
            if self.actor is None:
                return
            error: BaseException = MeshError(f"__supervise__ did not handle that {failure}")
            try:
                if await self._call(self.actor.__supervise__, failure):
                    return
            except Exception as raised:
                error = MeshError(f"__supervise__ raised {raised!r} when told that {failure}")
                error.__cause__ = raised
        self.stop(str(error), error)

    async def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        result = self.call_outside_loop(function, args, {})
        return await result if inspect.iscoroutine(result) else result


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


async def _close_async(generator: Any) -> None:
    while generator.ag_running:  # Its reader has cancelled that step.
        await asyncio.sleep(0.01)
    await generator.aclose()
