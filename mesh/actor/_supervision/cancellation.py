"""Gives each call a cancel scope, and cancels it on all ranks if the call fails on one.

The engine does the recovery: cancelling a scope ends the waits for this rank, drops the scope's
messages, and renews the groups once all participants have cancelled it too. But the engine reaches
only ranks that are in a world and use it. So a rank that cancels also tells the agents of the other
participants, and each of those cancels as soon as its own rank is out of the call.
"""

from __future__ import annotations

import asyncio
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from mesh._bootstrap.placement import own_job, process_key
from mesh._errors import MeshError, PeerDiedError
from mesh._native import C
from mesh._runtime.state import process
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.messages import CancelNotice
from mesh.actor._rpc.scopes import CallScope, thread_state
from mesh.actor._state import state

# Late notices about this many cancelled calls are answered from memory. An older call would only
# be cancelled a second time.
_MOST_REMEMBERED = 1024
# If the failed rank has finished its start-up, the others have this long to finish theirs.
_START_UP_GRACE = 10.0
_RETRY_SECONDS = 1.0


class Participants(NamedTuple):
    """What all calls of one endpoint on the same ranks have in common."""

    actor: int
    method: str
    ranks: list[int]
    # The engine knows the ranks by these keys, since a world may renumber them.
    processes: list[int]


class _Cancelled:
    """A call that has failed on some rank."""

    def __init__(self, cause: CancelNotice, loop: asyncio.AbstractEventLoop) -> None:
        self.cause = cause
        self.since = time.monotonic()
        # These are set when this rank has left the call and cancelled it.
        self.own_notice: CancelNotice | None = None
        self.engine: C.Engine | None = None
        self.generation: int | None = None
        self.left: asyncio.Future[None] = loop.create_future()


class Cancellation:
    """The actors' threads call open() and close(). The coroutines run on the agent's loop."""

    loop: asyncio.AbstractEventLoop  # This is set once the agent's server exists.

    def __init__(
        self,
        rank: int,
        may_bring: Callable[[CancelNotice], bool],
        tell: Callable[[int, CancelNotice], Awaitable[int | None]],
    ) -> None:
        """`may_bring` says whether the call has yet to start here. `tell` calls a rank's hear()."""
        self._rank = rank
        self._may_bring = may_bring
        self._tell = tell
        self._job = own_job() or ""
        # This is fixed now, since an endpoint may change the variables that it is made of.
        self.process_key = process_key(self._job, rank)
        self._lock = threading.RLock()  # This guards the tables, which go by the scope's id.
        self._open: dict[int, CallScope] = {}  # The oldest call comes first.
        self._cancelled: dict[int, _Cancelled] = {}
        # This rank has left these calls, and another may still be in them.
        self._winding_down: set[int] = set()
        self._wound_down: deque[int] = deque()
        self._tasks: set[asyncio.Task[None]] = set()

    def participants(self, actor: Address, method: str, ranks: list[int]) -> Participants:
        return Participants(actor.number, method, ranks, self._keys(ranks))

    def open(self, token: int, number: int, participants: Participants | None) -> CallScope | None:
        session = process.session
        if session is not None:
            # A group that another rank has abandoned before this call must not fail it.
            session.engine.poll()
        if participants is None:
            return None if session is None else CallScope(0, [])
        generation = None if session is None else session.engine.generation
        scope = CallScope(_scope_id(token, number), participants.processes, generation)
        with self._lock:
            if not self._open:
                C.set_default_scope(scope.native)
            self._open[scope.id] = scope
        return scope

    def close(
        self,
        scope: CallScope,
        key: tuple[int, int],
        participants: Participants | None,
        failure: str | None,
    ) -> None:
        """Is called when the endpoint has returned, or has raised `failure`."""
        scope.is_open = False
        if participants is None:
            return
        session = process.session
        with self._lock:
            del self._open[scope.id]
            C.set_default_scope(next(iter(self._open.values())).native if self._open else None)
            # The endpoint may have caught the engine's error before the agent has heard the cause.
            if (
                failure is not None
                or scope.id in self._cancelled
                or (session is not None and session.engine.is_cancelled(scope.id))
            ):
                actor, method, ranks, _ = participants
                what = "has returned from" if failure is None else f"raised {failure} in"
                is_new = session is not None and session.engine.generation != scope.generation
                notice = CancelNotice(
                    *key, actor, method, ranks, self._rank, f"{what} {method}", is_new
                )
                self._cancel(self._record(notice), scope.native, notice)

    def cancel_if_over(self, notice: CancelNotice) -> None:
        """Cancels a call that this rank has taken, unless it is still running here."""
        scope_id = _scope_id(notice.token, notice.number)
        with self._lock:
            if scope_id not in self._open:
                own = notice._replace(rank=self._rank, reason=f"has left {notice.method}")
                scope = C.CancelScope(scope_id, self._keys(notice.ranks))
                self._cancel(self._record(notice), scope, own)

    async def hear(self, notice: CancelNotice) -> int | None:
        """Returns, once this rank has cancelled the call, the generation of the world it was in."""
        with self._lock:
            call = self._record(notice)
        await asyncio.shield(call.left)
        return call.generation

    def check(self) -> None:
        """Ends a start-up that waits for a rank which has left this thread's call."""
        with self._lock:
            oldest = next(iter(self._open.values()), None)
            scope = thread_state.scope if thread_state.has_chosen else oldest
            call = self._cancelled.get(scope.id) if scope is not None and scope.is_open else None
        if call is None:
            return
        # Giving up would leave this rank outside a world that the other ranks have joined.
        if call.cause.has_started_up and time.monotonic() < call.since + _START_UP_GRACE:
            return
        raise MeshError(
            f"rank {self._rank} cannot finish its start-up: rank {call.cause.rank} "
            f"{call.cause.reason}"
        )

    def await_wind_down(self) -> None:
        """Keeps a new start-up from meeting one that is still running in a cancelled call."""
        nap = 0.001
        while self._winding_down:
            self.check()
            time.sleep(nap := min(0.05, nap * 1.2))

    def _keys(self, ranks: list[int]) -> list[int]:
        return [process_key(self._job, rank) for rank in ranks]

    def _record(self, notice: CancelNotice) -> _Cancelled:
        scope_id = _scope_id(notice.token, notice.number)
        if scope_id not in self._cancelled:
            call = self._cancelled[scope_id] = _Cancelled(notice, self.loop)
            self.loop.call_soon_threadsafe(self._start_wind_down, scope_id, call)
        return self._cancelled[scope_id]

    def _cancel(self, call: _Cancelled, scope: C.CancelScope, notice: CancelNotice) -> None:
        if call.own_notice is not None:
            return
        if (session := process.session) is not None:
            call.engine, call.generation = session.engine, session.engine.generation
            call.engine.cancel_scope(scope, notice.reason)
        call.own_notice = notice
        self._winding_down.add(_scope_id(notice.token, notice.number))
        self.loop.call_soon_threadsafe(call.left.set_result, None)

    def _start_wind_down(self, scope_id: int, call: _Cancelled) -> None:
        task = self.loop.create_task(self._wind_down(scope_id, call))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _wind_down(self, scope_id: int, call: _Cancelled) -> None:
        cause, nap = call.cause, 0.001
        scope = C.CancelScope(scope_id, self._keys(cause.ranks))
        try:
            # close() cancels a call that runs here. This is for one that is over, or never comes.
            while not call.left.done():
                if scope_id not in self._open and not self._may_bring(cause):
                    self.cancel_if_over(cause)
                await asyncio.wait([call.left], timeout=(nap := min(0.25, nap * 2)))
            others = (rank for rank in cause.ranks if rank != self._rank)
            await asyncio.gather(*(self._await_leaving(rank, scope, call) for rank in others))
        finally:
            call.engine = None
            with self._lock:
                self._winding_down.discard(scope_id)
                self._wound_down.append(scope_id)
                if len(self._wound_down) > _MOST_REMEMBERED:
                    del self._cancelled[self._wound_down.popleft()]

    async def _await_leaving(self, rank: int, scope: C.CancelScope, call: _Cancelled) -> None:
        """Tells that rank's agent, and returns when the rank has cancelled the call or has died."""
        assert call.own_notice is not None
        warning = self.loop.call_later(state.settings.warn_after, self._warn, rank, call)
        generation, has_complained = None, False
        while True:
            try:
                generation = await self._tell(rank, call.own_notice)
                break
            except PeerDiedError:
                break
            except MeshError as error:  # One of the two processes is short of descriptors.
                if not has_complained:
                    print(f"mesh: rank {self._rank} will try again: {error}", file=sys.stderr)
                has_complained = True
            await asyncio.sleep(_RETRY_SECONDS)
        warning.cancel()
        # That rank has cancelled the call on another engine, or on none, so ours will never hear.
        if call.engine is not None and generation != call.generation:
            call.engine.note_left(scope, process_key(self._job, rank))

    def _warn(self, rank: int, call: _Cancelled) -> None:
        if call.engine is not None:
            print(
                f"mesh: rank {self._rank} holds its collectives back, because rank {rank} is still "
                f"in a call of {call.cause.method} that has failed",
                file=sys.stderr,
            )


def _scope_id(token: int, number: int) -> int:
    """Tokens are random, and the factor is odd, so no two calls of one caller share an id."""
    return (token + number * 0x9E3779B97F4A7C15) & 0xFFFF_FFFF_FFFF_FFFF or 1
