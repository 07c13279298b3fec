"""Starts, signals, watches and ends the processes of `mesh run`, spawn() and proc_mesh().

The supervisor decides nothing. Its owner calls wait() in a loop and chooses what each exit means:
job.py for a job, and mesh/actor/_supervision/manager.py for actors.
"""

from __future__ import annotations

import math
import select
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from mesh._bootstrap.job_log import JobLog
from mesh._bootstrap.procfs import read_process
from mesh._launch.environment import JobEnvironment, NodePlace
from mesh._launch.output import Output, Relay
from mesh._launch.process import Child, Starter
from mesh._launch.wakeup import Wakeup

# A rank that was sent a signal from outside has this long to save its work.
CLEANUP_SECONDS = 30.0
# A line without an end is taken for a prompt once the output has been quiet for this long.
_PROMPT_SECONDS = 0.02
# The program behind a wrapper is not our child, so its exit is polled for at this interval.
_WRAPPED_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Exit:
    """The end of a rank's process."""

    rank: int
    status: int  # This is the exit code, or minus the signal.
    stderr: list[str]  # These are the last lines that it wrote there.
    by_supervisor: bool  # It was ended by a signal that the supervisor sent.


@dataclass
class _Rank:
    child: Child
    stderr: Relay
    running: bool = True  # This stays true until wait() has returned the exit.
    kill_at: float = math.inf
    killed: bool = False
    exited_at: float | None = None
    # These processes handle a signal that ends the rank's own process, which only wraps them.
    wrapped: list[int] = field(default_factory=list)


class Supervisor:
    """The processes of `size` ranks on this host. None of them outlives close(), or this process.

    One thread at a time calls wait(), and then start(), remove() and close() too. Other threads
    may call wake(), kill_after() and output.relay(). A signal handler that interrupts the waiting
    thread may also call signal() and stop().
    """

    def __init__(
        self,
        size: int,
        make_starter: Callable[[Mapping[str, str]], Starter],
        env: Mapping[str, str] | None = None,
        tag_output: bool = False,
        place: NodePlace | None = None,
    ) -> None:
        """`make_starter` is given the first rank's variables. `env` overrides those of every rank.

        With a `place`, the ranks are part of a larger job, and go by their numbers in that.
        """
        self._tag_output = tag_output
        self._ranks: dict[int, _Rank] = {}
        self._sent_signals: set[int] = set()
        self._prompt_at = math.inf
        with ExitStack() as stack:
            self._environment = stack.enter_context(closing(JobEnvironment(size, env, place)))
            self._wakeup = stack.enter_context(closing(Wakeup()))
            variables = self._environment.of_rank(self.ranks[0])
            self._starter = stack.enter_context(closing(make_starter(variables)))
            stack.callback(self._close_children)
            self.output = stack.enter_context(closing(Output()))
            self._resources = stack.pop_all()

    @property
    def ranks(self) -> range:
        return self._environment.ranks

    @property
    def log(self) -> JobLog:
        return self._environment.log

    @property
    def can_start(self) -> bool:
        return self._starter.is_open

    @property
    def is_running(self) -> bool:
        """Whether wait() has an exit still to return."""
        return any(state.running for state in self._select())

    @property
    def is_stopping(self) -> bool:
        """Whether any rank has a deadline."""
        return self.kill_time < math.inf

    @property
    def kill_time(self) -> float:
        """The earliest deadline of any rank, on the monotonic clock."""
        return min((state.kill_at for state in self._select()), default=math.inf)

    @property
    def has_signalled(self) -> bool:
        return bool(self._sent_signals)

    def has_started(self, rank: int) -> bool:
        """Whether the rank's process exists yet. A fork server must import torch first."""
        return self._ranks[rank].child.pid is not None

    def start(
        self, rank: int, files: Sequence[int] = (), env: Mapping[str, str] | None = None
    ) -> None:
        """Starts a process for the rank, in place of any earlier one, and does not wait for it."""
        self.remove(rank)
        child = self._starter.start(rank, self._environment.of_rank(rank) | dict(env or {}), files)
        stderr = self.output.add(child, f"[{rank}] " if self._tag_output else "")
        self._ranks[rank] = _Rank(child, stderr)

    def remove(self, rank: int) -> None:
        """Relays the rank's last output, and kills what is left of its process group."""
        if state := self._ranks.pop(rank, None):
            self.output.remove(state.child)
            state.child.close()

    def mark_ended(self, rank: int) -> None:
        """Tells the ranks that wait in init(), now or later, that this one will never come."""
        self._environment.note_end(rank)

    def signal(self, number: int) -> None:
        """Sends the signal to every rank. signals.py says which of its processes get it."""
        self._sent_signals.add(number)
        for state in self._select():
            state.wrapped += state.child.signal(number)
        self.wake()

    def stop(self, number: int, patience: float) -> None:
        """Sends the signal now, and kills the ranks that are left after `patience` seconds."""
        self.signal(number)
        self.signal(signal.SIGCONT)  # A suspended rank could not act on the signal.
        self.kill_after(patience)

    def kill_after(self, seconds: float, ranks: Iterable[int] | None = None) -> None:
        """Gives these ranks, or all, a deadline that wait() enforces. An earlier one stays."""
        deadline = time.monotonic() + seconds
        for state in self._select(ranks):
            state.kill_at = min(state.kill_at, deadline)
        self.wake()

    def kill(self, rank: int) -> None:
        """Ends one rank at once, which unlike a deadline does not mean that all are stopping."""
        self._ranks[rank].child.signal(signal.SIGKILL)

    def wake(self) -> None:
        """Makes the current or the next wait() return."""
        self._wakeup.set()

    def wait(self, timeout: float = math.inf, files: Sequence[int] = ()) -> list[Exit]:
        """Relays output until something else happens, and returns the new exits by rank.

        The list is empty after wake(), the timeout, or input on one of the `files`, and may be
        empty at other times too.
        """
        self._wakeup.watch_signals()
        if exits := self._collect_exits():
            return exits
        self._relay_until_event(min(time.monotonic() + timeout, self._next_deadline()), files)
        return self._collect_exits()

    def close(self) -> None:
        with self._resources:
            self.signal(signal.SIGKILL)  # Ranks that have ended may have left processes behind.
            self.output.drain()

    def _select(self, ranks: Iterable[int] | None = None) -> list[_Rank]:
        states = self._ranks.copy()
        return [states[rank] for rank in (states if ranks is None else ranks) if rank in states]

    def _next_deadline(self) -> float:
        deadlines = [state.kill_at for state in self._select() if not state.killed]
        if any(state.running and state.exited_at is not None for state in self._select()):
            deadlines.append(time.monotonic() + _WRAPPED_POLL_SECONDS)
        return min(deadlines, default=math.inf)

    def _relay_until_event(self, deadline: float, files: Sequence[int]) -> None:
        events = select.poll()
        own = (self.output.fileno(), self._wakeup.fileno(), *self._starter.event_files())
        for file in (*own, *files):
            events.register(file, select.POLLIN)
        while (now := time.monotonic()) < deadline:
            seconds = max(0, min(deadline, self._prompt_at) - now)
            ready = dict(events.poll(None if seconds == math.inf else seconds * 1000))
            if ready.pop(self.output.fileno(), None):
                self.output.relay()
                self._prompt_at = time.monotonic() + _PROMPT_SECONDS
            elif time.monotonic() >= self._prompt_at:
                self.output.show_prompts()
                self._prompt_at = math.inf
            if ready:
                break
        self._wakeup.clear()

    def _collect_exits(self) -> list[Exit]:
        self._starter.read_events()
        exits = []
        for rank, state in sorted(self._ranks.items()):
            if not state.killed and time.monotonic() >= state.kill_at:
                self._sent_signals.add(signal.SIGKILL)
                state.child.signal(signal.SIGKILL)
                state.killed = True
            status = state.child.poll() if state.running else None
            if status is None or self._is_cleaning_up(state):
                continue
            self.output.drain()
            stderr = self.output.recent_lines(state.stderr)
            exits.append(Exit(rank, status, stderr, -status in self._sent_signals))
            state.running = False
        return exits

    def _is_cleaning_up(self, state: _Rank) -> bool:
        """Whether the program behind a wrapper that has exited still runs, and has time left."""
        now = time.monotonic()
        if state.exited_at is None:
            state.exited_at = now
        deadline = min(state.kill_at, state.exited_at + CLEANUP_SECONDS)
        return now < deadline and any(map(read_process, state.wrapped))

    def _close_children(self) -> None:
        while self._ranks:
            self._ranks.popitem()[1].child.close()
