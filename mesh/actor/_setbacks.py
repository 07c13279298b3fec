"""Puts a world back in step after a call on several ranks has failed on one.

The rank that raised tells the others' agents. Whatever they wait for it in then raises, and they
tell everybody too. Each of these ranks holds its new mesh operations back until all have left the
call. Then they renew the groups that were left half-way, and drop the call's unreceived messages.
"""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from mesh import _recovery, _world
from mesh._errors import PeerDiedError
from mesh.actor._connection import Address
from mesh.actor._letters import shelf

if TYPE_CHECKING:
    from mesh.actor._server import Envelope, Server

Key = tuple[int, int]  # A call: its caller's token, and its number.

_PATIENCE = 1.0  # For asynchronous collectives that the other ranks may still join.
_REPORTS_KEPT = 1024


class Report(NamedTuple):
    out_of_step: dict[int, list[int]]  # The members of each such group, by its context.
    counts: dict[Any, int]


class Setbacks:
    def __init__(self, rank: int, ask: Callable[..., Awaitable[Report | None]]) -> None:
        """`ask(rank, ...)` calls report() in the process of that rank."""
        self.loop: asyncio.AbstractEventLoop | None = None  # The agent's.
        self._ask = ask
        self._rank = rank
        self._lock = threading.RLock()
        self._stamp = 0
        self._running: set[Key] = set()
        self._recovering: set[Key] = set()
        self._excuses: dict[Key, dict[int, str]] = {}
        self._reports: dict[Key, Report | None] = {}  # None until the call is wound down.
        _recovery.fresh_stores = True
        _recovery.on_start = lambda session: self._apply()

    def begin(self, key: Key) -> None:
        with self._lock:
            self._running.add(key)
            self._stamp = _stamp_of(key)
            if key in self._excuses:
                self._apply()
            elif session := _world.active_session():
                session.engine.set_call(self._stamp)

    def end(self, key: Key, address: Address, envelope: Envelope, failure: str | None) -> None:
        with self._lock:
            self._running.discard(key)
            self._stamp = 0
            if failure is None and key not in self._excuses:
                if session := _world.active_session():
                    session.engine.set_call(0)
                return
            self._recovering.add(key)
            self._reports[key] = None
            self._apply()
        what = f"raised {failure}" if failure else "has returned"
        reason = f"{what} in {envelope.method}, where it was expected"
        assert self.loop is not None and envelope.participants is not None
        asyncio.run_coroutine_threadsafe(
            self._recover(key, address, envelope.participants, reason), self.loop
        )

    async def report(
        self, key: Key, server: Callable[[], Server | None], rank: int, reason: str
    ) -> Report | None:
        """For `rank`, once this one has left the call. None if it went well here."""

        def has_finished() -> bool:
            found = server()
            return found is not None and found.has_finished(*key)

        with self._lock:
            if key in self._recovering or (key not in self._reports and not has_finished()):
                self._excuses.setdefault(key, {})[rank] = reason
                self._apply()
        nap = 0.001
        while not has_finished() or (key in self._reports and self._reports[key] is None):
            await asyncio.sleep(nap := min(0.1, nap * 1.2))
        with self._lock:
            if key not in self._recovering:
                self._excuses.pop(key, None)
            return self._reports.get(key)

    async def _recover(
        self, key: Key, address: Address, participants: list[int], reason: str
    ) -> None:
        try:
            others = [rank for rank in participants if rank != self._rank]
            asked = {
                rank: self._ask(rank, key, address.number, self._rank, reason) for rank in others
            }
            own = self._reports[key] = await asyncio.to_thread(_wind_down, key, participants)
            reports = {self._rank: own}
            for rank, answer in asked.items():
                warning = asyncio.get_running_loop().call_later(
                    shelf().settings.warn_after, self._warn, rank
                )
                with suppress(PeerDiedError):
                    if (report := await answer) is not None:
                        reports[rank] = report
                warning.cancel()
            await asyncio.to_thread(_renew, key, reports)
        except Exception as error:
            print(
                f"mesh: rank {self._rank} could not be put back in step: {error!r}", file=sys.stderr
            )
        finally:
            with self._lock:
                self._reports[key] = self._reports[key] or Report({}, {})
                self._recovering.discard(key)
                self._excuses.pop(key, None)
                if len(self._reports) > _REPORTS_KEPT + len(self._recovering):
                    del self._reports[next(iter(self._reports))]
                self._apply()

    def _warn(self, rank: int) -> None:
        if _world.active_session() is not None:
            print(
                f"mesh: rank {self._rank} holds its mesh operations back, because rank {rank} is "
                "still in a call that has failed",
                file=sys.stderr,
            )

    def _apply(self) -> None:
        with self._lock:
            active = self._running | self._recovering
            excuses = {r: why for key in active for r, why in self._excuses.get(key, {}).items()}
            _recovery.excuses = excuses
            if session := _world.active_session():
                # An actor may have made a world of other ranks than those of its mesh.
                session.engine.excuse(excuses if session.placement.rank == self._rank else {})
                session.engine.set_call(self._stamp)
                session.engine.hold(bool(self._recovering))
            _recovery.clearance.clear() if self._recovering else _recovery.clearance.set()


def _stamp_of(key: Key) -> int:
    return sum(key) % 0xFFFF + 1


def _wind_down(key: Key, participants: list[int]) -> Report:
    session = _world.active_session()
    if session is None:
        return Report({}, {})
    return Report(
        session.engine.wind_down(_stamp_of(key), set(participants), _PATIENCE), session.counts()
    )


def _renew(key: Key, reports: dict[int, Report]) -> None:
    """Only what all members take part in: they have the same reports, and so do the same."""
    if (session := _world.active_session()) is None:
        return
    contexts = []
    for report in reports.values():
        contexts += [c for c, ranks in report.out_of_step.items() if reports.keys() >= set(ranks)]
        session.catch_up({k: n for k, n in report.counts.items() if reports.keys() >= set(k[0])})
    session.engine.recover(_stamp_of(key), contexts)
