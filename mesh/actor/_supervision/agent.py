"""The actor that every process has. It answers for the others, however busy they are."""

from __future__ import annotations

import asyncio
import inspect
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from mesh._errors import DeadlockError, MeshError, user_place
from mesh._runtime.status import read_rank
from mesh.actor._definition import Actor, concurrent_endpoint, endpoint
from mesh.actor._rpc.address import AGENT, Address
from mesh.actor._rpc.client import client
from mesh.actor._rpc.instance import running_instance
from mesh.actor._rpc.messages import CancelNotice
from mesh.actor._rpc.requests import ask
from mesh.actor._rpc.server import Server
from mesh.actor._rpc.waits import MOST_NAMED, Wait
from mesh.actor._state import state

_SUSPECT_AFTER = 1.0

# This describes the wait that keeps an actor from its next call: its start, its description, and
# the actors that it is for.
Blockage = tuple[float, str, list[Address]]


class Agent(Actor):
    def __init__(self, bootstrap: Callable[[], object] | None = None) -> None:
        instance = running_instance.get()
        assert instance is not None
        self._address = instance.address
        self._loop = asyncio.get_running_loop()
        self._examining: asyncio.Task[None] | None = None
        client().on_tick.append(self._on_tick)
        if bootstrap is not None:
            with ThreadPoolExecutor(1) as thread:  # This thread's loop is running already.
                thread.submit(_call_to_the_end, bootstrap).result()

    @endpoint
    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    @concurrent_endpoint
    async def run_in_thread(self, function: Callable[..., Any], *args: Any) -> Any:
        return await _run_detached(function, *args)

    @concurrent_endpoint
    async def cancel(self, notice: CancelNotice) -> int | None:
        assert state.cancellation is not None
        return await state.cancellation.hear(notice)

    @concurrent_endpoint
    async def cancel_if_ended(self, notice: CancelNotice) -> None:
        if why := state.ended_actors.get(notice.actor):
            await self.cancel(notice._replace(reason=notice.reason + why))

    @endpoint
    def withdraw(self, number: int, token: int, call: int) -> None:
        if server := self._servers().get(number):
            server.withdraw((token, call))

    @endpoint
    def blockage(self, number: int) -> Blockage | None:
        wait = _blocking_wait(server) if (server := self._servers().get(number)) else None
        return None if wait is None else (wait.since, wait.describe(), wait.call.awaited())

    @endpoint
    def status(self) -> dict[str, Any]:
        """Describes this process: its actors, and its rank if it is in a world."""
        is_of_mesh = state.plan is not None and self._address == state.agent
        world = read_rank(os.getpid()) if is_of_mesh else None
        awaited = world["waits"][0]["for"][:MOST_NAMED] if world and world["waits"] else []
        place = {
            "mesh": self._address.mesh[:8],
            "rank": self._address.rank,
            "host": socket.gethostname(),
            "command": state.command,
            "local": True,
        }
        return place | {
            "actors": [_describe(server) for _, server in sorted(self._servers().items())],
            "world": world,
            # These are the agents of the ranks that it waits for, if the world is the mesh's.
            "awaited": [
                state.plan.address(rank, 0, AGENT)
                for rank in awaited
                if state.plan and rank < state.plan.shape.size()
            ],
        }

    def _servers(self) -> dict[int, Server]:
        return {
            number: server
            for (mesh, number), server in state.servers.copy().items()
            if mesh == self._address.mesh and number != 0
        }

    def _on_tick(self) -> None:
        self._loop.call_soon_threadsafe(self._start_examining)

    def _start_examining(self) -> None:
        if self._examining is None or self._examining.done():
            self._examining = self._loop.create_task(self._examine())

    async def _examine(self) -> None:
        for server in self._servers().values():
            if (wait := _blocking_wait(server)) is None:
                continue
            cycle = await _find_cycle(server.address)
            await asyncio.sleep(_SUSPECT_AFTER)
            # If the same waits are found twice, all of them have lasted through one common moment.
            if cycle and cycle == await _find_cycle(server.address):
                lines = [f"\n  {address} waits in {text}" for address, _, text in cycle]
                wait.error = DeadlockError(
                    "deadlock: each of these actors waits for a call that the next cannot take "
                    "before its own has returned. Do not wait for one of the calls, or make its "
                    "caller a @concurrent_endpoint, in which an async def must use await and not "
                    f"get().{''.join(lines)}"
                )
                wait.call.wake()


def _call_to_the_end(function: Callable[[], object]) -> None:
    if inspect.iscoroutine(result := function()):
        asyncio.run(result)


async def _run_detached(function: Callable[..., Any], *args: Any) -> Any:
    """Unlike a pool's thread, this one does not hold up the exit if it waits for a terminal."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(function(*args))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="mesh-request", daemon=True).start()
    return await asyncio.wrap_future(outcome)


def _describe(server: Server) -> dict[str, Any]:
    now = time.monotonic()
    return {
        "name": server.address.name,
        "number": server.address.number,
        "pid": os.getpid(),
        "last_call": server.last_method,
        "place": _place_of(server.thread) if server.running else "",
        "calls": [
            {"endpoint": method, "seconds": now - since}
            for method, since in list(server.running.values())
        ],
        "ports": server.list_unanswered_ports(),
        "waits": [
            {"description": wait.describe(), "seconds": now - wait.since}
            for wait in list(state.waits)
            if wait.thread == server.thread
        ],
    }


def _place_of(thread: int) -> str:
    """Returns nothing if the thread is only running its event loop."""
    # The dictionary holds this very frame. In a variable it would form a cycle, which would keep
    # the locals of every running endpoint alive until the next full garbage collection.
    frame = sys._current_frames().get(thread)
    if frame is None or frame.f_globals.get("__name__") == "selectors":
        return ""
    return user_place(frame)


def _blocking_wait(server: Server) -> Wait | None:
    for wait in list(state.waits):
        is_old = time.monotonic() - wait.since > _SUSPECT_AFTER
        if wait.thread == server.thread and is_old and not wait.call.done and wait.blocks_actor():
            return wait
    return None


async def _find_cycle(start: Address) -> list[tuple[Address, float, str]]:
    paths: list[tuple[Address, list[tuple[Address, float, str]]]] = [(start, [])]
    visited = {start}
    while paths:
        address, path = paths.pop()
        blockage: Blockage | None = None
        with suppress(MeshError, asyncio.TimeoutError):  # A dead process is in no cycle.
            blockage = await asyncio.wait_for(ask("blockage", address, address.number), 2)
        if blockage is None:
            continue
        since, text, awaited = blockage
        path = [*path, (address, since, text)]
        if start in awaited:
            return path
        paths += [(other, path) for other in awaited if other not in visited]
        visited.update(awaited)
    return []
