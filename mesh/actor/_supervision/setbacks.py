"""Puts a world back in step after a call on several ranks has failed on one.

The rank that raised tells the others' agents. Whatever they wait for it in then raises, and they
tell everybody too. Each of these ranks holds its new mesh operations back until all have left the
call. Then they renew the groups that were left half-way, and drop the call's unreceived messages.
"""

from __future__ import annotations

import asyncio
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from mesh._errors import PeerDiedError
from mesh._native import C
from mesh._runtime import recovery as _recovery
from mesh._runtime import world as _world
from mesh.actor._rpc.connection import Address
from mesh.actor._rpc.messages import shelf

if TYPE_CHECKING:
    from mesh.actor._rpc.server import Envelope, Server

Key = tuple[int, int]  # A call: its caller's token, and its number.

_PATIENCE = 1.0  # For asynchronous collectives that the other ranks may still join.
_REPORTS_KEPT = 1024


class Notice(NamedTuple):
    """A call has failed on `rank`."""

    key: Key
    actor: int
    participants: list[int]
    began: float
    rank: int
    reason: str


class Report(NamedTuple):
    out_of_step: dict[int, list[int]]  # The members of each such group, by its context.
    counts: dict[Any, int]


class Setbacks:
    def __init__(self, rank: int, ask: Callable[[int, Notice], Awaitable[Report | None]]) -> None:
        """`ask(rank, notice)` calls report() in the process of that rank."""
        self.loop: asyncio.AbstractEventLoop | None = None  # The agent's.
        self._ask = ask
        self._rank = rank
        self._lock = threading.RLock()
        self._started = time.monotonic()
        self._running: dict[Key, float] = {}  # When each began.
        self._recovering: set[Key] = set()
        self._excuses: dict[Key, dict[int, str]] = {}
        self._reports: dict[Key, Report | None] = {}  # None until the call is wound down.
        _recovery.fresh_stores = True
        _recovery.on_start = self._on_init

    def begin(self, key: Key) -> None:
        # Before the look at the excuses. report() writes and reads the other way round.
        self._running[key] = time.monotonic()
        if session := _world.active_session():
            session.engine.take_setback(_stamp_of(key))  # Stamps repeat: this is an older call's.
        if key in self._excuses or session:
            C.set_call_of_thread(_stamp_of(key))
            self._apply() if key in self._excuses else self._apply_stamp()

    def end(self, key: Key, address: Address, envelope: Envelope, failure: str | None) -> None:
        session = _world.active_session()
        if failure is None and key not in self._excuses and not session:
            del self._running[key]
            return
        with self._lock:
            began = self._running.pop(key)
            C.set_call_of_thread(0)
            # The endpoint may have caught the error, and returned, before the notice has come.
            was_set_back = session is not None and session.engine.take_setback(_stamp_of(key))
            if failure is None and key not in self._excuses and not was_set_back:
                return self._apply_stamp()
            assert envelope.participants is not None
            what = f"raised {failure}" if failure else "has returned"
            reason = f"{what} in {envelope.method}, where it was expected"
            self._start_recovery(
                Notice(key, address.number, envelope.participants, began, self._rank, reason)
            )

    async def report(self, notice: Notice, server: Callable[[], Server | None]) -> Report | None:
        """For the rank that failed, once this one has left the call. None if it went well here."""
        key, asked = notice.key, time.monotonic()

        def has_finished() -> bool:
            found = server()
            return found is not None and found.has_finished(*key)

        with self._lock:
            session = _world.active_session()
            if key not in self._reports and has_finished():
                if session is None or not session.engine.has_jobs_of(_stamp_of(key)):
                    return None
                # They would pair with the next call's collectives of the rank that failed.
                self._start_recovery(notice._replace(rank=self._rank, reason="has returned"))
            if key in self._recovering or key not in self._reports:
                self._excuses.setdefault(key, {})[notice.rank] = notice.reason
                self._apply()
        if notice.began < self._started and key not in self._running:
            return self._reports.get(key)  # The call may have died with this rank's last process.
        nap = 0.001
        while not has_finished() or (key in self._reports and self._reports[key] is None):
            if server() is None and time.monotonic() > asked + _PATIENCE:
                break  # That actor was not built again.
            await asyncio.sleep(nap := min(0.1, nap * 1.2))
        return self._reports.get(key)

    def _on_init(self, session: object) -> None:
        if self._running:
            C.set_call_of_thread(_stamp_of(next(reversed(self._running))))
        self._apply()

    def _start_recovery(self, notice: Notice) -> None:
        self._recovering.add(notice.key)
        self._reports[notice.key] = None
        self._apply()
        assert self.loop is not None
        asyncio.run_coroutine_threadsafe(self._recover(notice), self.loop)

    async def _recover(self, notice: Notice) -> None:
        key, participants = notice.key, notice.participants
        try:
            asked = {rank: self._ask(rank, notice) for rank in participants if rank != self._rank}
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

    def _apply_stamp(self) -> None:
        """Threads that an endpoint has started count as part of the oldest call."""
        with self._lock:
            if session := _world.active_session():
                calls = [*self._running, *self._recovering]
                session.engine.set_call(_stamp_of(calls[0]) if calls else 0)

    def _apply(self) -> None:
        with self._lock:
            excuses = {
                (_stamp_of(key), rank): reason
                for key in (*self._running, *self._recovering)
                for rank, reason in self._excuses.get(key, {}).items()
            }
            _recovery.excuses = {rank: reason for (_, rank), reason in excuses.items()}
            self._apply_stamp()
            if session := _world.active_session():
                # An actor may have made a world of other ranks than those of its mesh.
                session.engine.excuse(excuses if session.placement.rank == self._rank else {})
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
