"""The actor that every process has. It answers for the others, however busy they are."""

from __future__ import annotations

import asyncio
import os
import sys
import time
from contextlib import suppress
from typing import Any

from mesh._errors import DeadlockError, MeshError, user_place
from mesh.actor._definition import Actor, bare_signature, concurrent_endpoint, endpoint
from mesh.actor._future import Future
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.client import client
from mesh.actor._rpc.handle import Endpoint
from mesh.actor._rpc.messages import CancelNotice
from mesh.actor._rpc.server import Server
from mesh.actor._rpc.waits import Wait
from mesh.actor._shape import Shape
from mesh.actor._state import state

_SUSPECT_AFTER = 1.0

# This describes the wait that keeps an actor from its next call: its start, its description, and
# the actors that it is for.
Blockage = tuple[float, str, list[Address]]


def ask(method: str, address: Address, *args: Any) -> Future[Any]:
    """Calls the agent of that actor's process."""
    signature = bare_signature(getattr(Agent, method))
    return Endpoint(method, signature, Shape((), ()), [address.agent]).call_one(*args)


class Agent(Actor):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._examining: asyncio.Task[None] | None = None
        client().on_tick.append(self._on_tick)

    @concurrent_endpoint
    async def cancel(self, notice: CancelNotice) -> int | None:
        assert state.cancellation is not None
        return await state.cancellation.hear(notice)

    @endpoint
    def blockage(self, number: int) -> Blockage | None:
        wait = _blocking_wait(state.servers[number]) if number in state.servers else None
        return None if wait is None else (wait.since, wait.describe(), wait.call.awaited())

    @endpoint
    def status(self) -> list[dict[str, Any]]:
        now = time.monotonic()
        return [
            {
                "mesh": server.address.mesh[:8],
                "name": server.address.name,
                "number": number,
                "rank": server.address.rank,
                "pid": os.getpid(),
                "last_call": server.last_method,
                "place": _place_of(server.thread) if server.running else "",
                "calls": [
                    {"endpoint": method, "seconds": now - since}
                    for method, since in list(server.running.values())
                ],
                "waits": [
                    {"description": wait.describe(), "seconds": now - wait.since}
                    for wait in list(state.waits)
                    if wait.thread == server.thread
                ],
            }
            for number, server in sorted(state.servers.items())
            if number != 0
        ]

    def _on_tick(self) -> None:
        self._loop.call_soon_threadsafe(self._start_examining)

    def _start_examining(self) -> None:
        if self._examining is None or self._examining.done():
            self._examining = self._loop.create_task(self._examine())

    async def _examine(self) -> None:
        for number, server in list(state.servers.items()):
            wait = _blocking_wait(server) if number != 0 else None
            if wait is None:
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
