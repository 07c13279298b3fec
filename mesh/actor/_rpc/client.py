"""A process's calls to actors.

Whichever thread waits reads everybody's replies. A background thread does that for `await`, and for
calls that nobody waits for.
"""

from __future__ import annotations

import itertools
import math
import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from mesh._native import C
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.connection import Address, Connection, Switchboard, dial
from mesh.actor._rpc.messages import BARE, FAILURE, HEADER, RESULT, Body, Parcels, read_body, shelf

_TICK = 0.25  # How often a sleeping wait looks around.
_UNATTENDED = 0.005  # After this long without a waiting thread, the background one takes over.

watchers: list[Callable[[], None]] = []  # What every client calls on each tick of a wait.


class Line(Connection):
    def __init__(self, channel: C.Channel, address: Address, single_use: bool) -> None:
        super().__init__(channel)
        self.address = address
        self.single_use = single_use
        self.pending: dict[int, tuple[Call, int]] = {}  # By the call's number.
        self.used_at = time.monotonic()


def _post(
    call: Call,
    number: int,
    letter: bytes,
    parcels: Parcels | None,
    lines: list[Line | None],
    counts: list[int],
) -> None:
    """To the lines that have sent nothing since `counts`."""
    for index, line in enumerate(lines):
        if line is None:
            call.note_death(index)
        elif line.count_sent() == counts[index]:
            line.pending[number] = (call, index)
            line.post(letter, parcels)


class Client:
    def __init__(self) -> None:
        self.token = secrets.randbits(62)
        self.limit = shelf().settings.buffer_limit
        self.on_tick: list[Callable[[], None]] = [*watchers]
        self.before_results: list[Callable[[], object]] = []
        self.awaiters: set[object] = set()  # Coroutines, which need the background thread now.
        self._numbers = itertools.count(1)
        self._lines: dict[Address, Line] = {}
        self._board: Switchboard[Line] = Switchboard()
        self._posting = threading.RLock()  # So that calls on several ranks have one order on all.
        self._reading = threading.RLock()
        self._sorting = threading.RLock()  # Held while letters are read, and not while awaited.
        self._news = threading.Condition(threading.Lock())
        self._failed_casts: list[Call] = []
        self._followers = 0
        self._rounds = 0
        self._next_tick = 0.0
        self._parked = True
        self._rouse = threading.Event()
        self._background: threading.Thread | None = None

    def send(
        self, call: Call, kind: int, envelope: bytes, body: Body, alone: bool = False
    ) -> list[Line]:
        """Never waits. Returns the lines that are over their limits. `alone` takes new lines."""
        form, contents, parcels = body
        with self._posting:
            number, now = next(self._numbers), time.monotonic()
            letter = HEADER.pack(kind, form, len(envelope), number) + envelope + contents
            lines = [self._line_to(address, now, alone) for address in call.addresses]
            counts = [line.count_sent() if line else 0 for line in lines]
            try:
                _post(call, number, letter, parcels, lines, counts)
            except BaseException:
                # After Ctrl-C too, either all ranks get a call or none: else their collectives
                # would pair up wrongly from then on.
                _post(call, number, letter, parcels, lines, counts)
                self.rouse()
                raise
        if self._parked:
            self.rouse()
        if call.failures and call.is_unheard:
            call.report()
        return [line for line in lines if line and (line.backlog or line.unread_bytes > self.limit)]

    def has_room(self, lines: list[Line]) -> bool:
        with self._posting:
            for line in lines:
                line.flush()
            return all(
                line.hung_up
                or (not line.backlog and (line.unread_bytes <= self.limit or len(line.unread) <= 1))
                for line in lines
            )

    def load_of(self, address: Address) -> float:
        """How many of this process's calls the actor has not answered."""
        with self._posting:
            line = self._line_to(address, time.monotonic(), False)
        return math.inf if line is None else len(line.pending)

    def has_undone_calls(self, chosen: Callable[[Address], bool]) -> bool:
        """After an exception the other ranks may be stuck, so such a call does not count."""
        lines = [line for line in self._board.connections if chosen(line.address)]
        return any(not call.has_raised for line in lines for call, _ in list(line.pending.values()))

    def look(self, seconds: float = 0, letters: int = 1) -> None:
        """Spins for that many letters, and reads what has come, unless another thread is at it."""
        try:
            if self._reading.acquire(False):
                self._board.channels.await_letters(letters, seconds)
                self._read()
        finally:
            self._step_down()

    def wait(self, ready: Callable[[], bool], seconds: float, nap: float = _TICK) -> bool:
        deadline = time.monotonic() + seconds
        while not ready():
            remaining = max(0.0, deadline - time.monotonic())
            if not self._lead(ready, min(nap, remaining)):
                self._follow(ready, min(nap, remaining))
            if remaining == 0:
                return ready()
        return True

    def settle(self) -> None:
        """Lets a thread that is reading finish its round, so that all that has come is known."""
        self.look()
        with self._sorting:
            pass

    def sweep(self) -> None:
        """Reads the last replies of processes that have ended, and frees their lines."""
        deadline = time.monotonic() + 2 * _TICK
        while not self._lead(lambda: False, 0) and time.monotonic() < deadline:
            self._follow(lambda: False, _UNATTENDED)
            if not any(line.hung_up for line in self._board.connections):
                return

    def rouse(self) -> None:
        self._parked = False
        with self._posting:
            if self._background is None:
                self._background = threading.Thread(
                    target=self._attend, name="mesh-calls", daemon=True
                )
                self._background.start()
        self._rouse.set()

    def _line_to(self, address: Address, now: float, alone: bool) -> Line | None:
        line = None if alone else self._lines.get(address)
        if line is not None and not line.pending and now - line.used_at > _UNATTENDED:
            line.read_socket()  # Nobody has watched it, and its process may have been restarted.
        if line is None or line.hung_up:
            channel = dial(address, self.token)
            if channel is None:
                return None
            line = Line(channel, address, alone)
            self._board.add(line)
            if not alone:
                self._lines[address] = line
        line.used_at = now
        return line

    def _lead(self, ready: Callable[[], bool], nap: float) -> bool:
        """Waits for letters, and reads them. False if another thread is doing that."""
        try:
            if not self._reading.acquire(False):
                return False
            if ready():
                return True
            board, now = self._board, time.monotonic()
            if not board.channels.await_letters(1, 0) or now > self._next_tick:
                board.poll(0 if board.set_asleep(True) else nap)
                board.set_asleep(False)
            self._read()
        finally:
            self._step_down()
        if now > self._next_tick:
            self._next_tick = now + _TICK
            for tick in self.on_tick:
                tick()
        return True

    def _step_down(self) -> None:
        """Safe wherever Ctrl-C has landed, since the lock knows whether this thread has it."""
        try:
            self._reading.release()
        except RuntimeError:
            return
        if self._followers:
            with self._news:
                self._news.notify_all()

    def _follow(self, ready: Callable[[], bool], nap: float) -> None:
        with self._news:
            self._followers += 1
            try:
                if not self._reading.acquire(False) and not ready():
                    self._news.wait(nap)
            finally:
                self._followers -= 1
                with suppress(RuntimeError):
                    self._reading.release()

    def _read(self) -> None:
        with self._sorting:
            self._rounds += 1
            # The cause of a failure may be on a line that we have passed, or be a death.
            while self._read_lines():
                self._board.poll(0)
        while self._failed_casts:
            self._failed_casts.pop().report()

    def _read_lines(self) -> bool:
        """Returns whether a failure came."""
        failed = False
        for line in self._board.connections:
            hung_up = line.hung_up  # Before the letters: what it finished sending still counts.
            channel, pending = line.channel, line.pending
            while (letter := channel.peek()) is not None:
                kind, form, _, number = HEADER.unpack_from(letter)
                # Each step may be repeated, so that Ctrl-C loses nothing.
                if entry := pending.get(number):
                    if kind == RESULT and form == BARE:
                        entry[0].answer(entry[1], letter[HEADER.size :])
                    else:
                        failed |= self._read_body(line, *entry, kind, form, letter[HEADER.size :])
                    del pending[number]
                channel.pop()
            if hung_up or (line.single_use and not pending):
                self._drop(line)
            elif line.backlog or line.unread:
                with self._posting:
                    line.flush()
        return failed

    def _read_body(
        self, line: Line, call: Call, index: int, kind: int, form: int, body: bytes
    ) -> bool:
        try:
            pieces = read_body(form, body, line.in_peer_heap, call.gpu)
            call.note_raised(index, pieces) if kind == FAILURE else call.answer(index, pieces)
        except Exception as error:
            call.note_unreadable(index, error)
        if call.failures and call.is_unheard:
            self._failed_casts.append(call)
        return kind == FAILURE

    def _drop(self, line: Line) -> None:
        with self._posting:
            if line.pending and not line.hung_up:
                return  # It was only about to be used.
            if self._lines.get(line.address) is line:
                del self._lines[line.address]
            for call, index in line.pending.values():
                call.note_death(index)
                if call.is_unheard:
                    self._failed_casts.append(call)
            line.pending.clear()
            self._board.remove(line)

    def _is_needed(self) -> bool:
        return any(line.pending for line in self._board.connections)

    def _attend(self) -> None:
        while True:
            self._rouse.clear()
            if not self._is_needed():
                self._parked = True
                if not self._is_needed():  # A call that raced with us has seen the flag.
                    self._rouse.wait()
                self._parked = False
                continue
            rounds = self._rounds
            if not self.awaiters:
                self._rouse.wait(_UNATTENDED)
            if not self.awaiters and rounds != self._rounds:
                continue
            if not self._lead(lambda: False, _TICK):
                self._follow(lambda: False, _TICK)


_client: Client | None = None
_creating = threading.Lock()


def client() -> Client:
    global _client
    if _client is None:
        with _creating:
            _client = _client or Client()
    return _client


def _forget_client_in_child() -> None:
    global _client, _creating
    _client, _creating = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_client_in_child)
