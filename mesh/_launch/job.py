"""Starts the ranks of a job on this host, and watches them until all have ended."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from mesh._bootstrap.procfs import read_process
from mesh._launch.environment import JobEnvironment
from mesh._launch.output import Output, Relay
from mesh._launch.process import Child

_POLL_SECONDS = 0.02
# A rank can report another's failure before that one has finished printing it and exiting.
_CAUSE_SECONDS = 5.0
_STOP_SECONDS = 5.0
CLEANUP_SECONDS = 30.0  # For ranks that were sent a signal from outside.


@dataclass(frozen=True)
class Failure:
    rank: int
    status: int  # The exit code, or minus the signal.
    stderr: list[str]  # Its last lines.
    by_launcher: bool = False  # Whether a signal that the launcher sent has ended it.


class Job:
    def __init__(
        self, environment: JobEnvironment, start: Callable[[int], Child], tag_output: bool = False
    ) -> None:
        self._environment = environment
        self._processes: list[Child] = []
        self._stderr: list[Relay] = []
        self._kill_at = float("inf")
        self._ended_at: dict[int, float] = {}
        self._sent_signals: set[int] = set()
        # By rank, the processes that still handle a signal which has ended their wrapper.
        self._handlers: list[list[int]] = [[] for _ in range(environment.size)]
        with ExitStack() as stack:
            self._output = stack.enter_context(closing(Output()))
            for rank in range(environment.size):
                process = stack.enter_context(closing(start(rank)))
                self._processes.append(process)
                self._stderr.append(self._output.add(process, f"[{rank}] " if tag_output else ""))
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def signal(self, number: int) -> None:
        self._sent_signals.add(number)
        for process, handlers in zip(self._processes, self._handlers, strict=True):
            handlers += process.signal(number)

    def stop(self, number: int, patience: float = _STOP_SECONDS) -> None:
        """Sends the signal now, and SIGKILL to the ranks that are left after `patience`."""
        self.signal(number)
        self.signal(signal.SIGCONT)
        self._kill_at = min(self._kill_at, time.monotonic() + patience)

    def wait(
        self, follows_another: Callable[[Failure], bool], keep_going: bool = False
    ) -> Failure | None:
        """Relays output until all ranks have ended, and returns the failure that came first.

        That stops the others, unless `keep_going`. A failure that `follows_another` counts only if
        no cause shows up. A rank that the launcher's signal has ended is never the cause.
        """
        running = dict(enumerate(self._processes))
        cause: Failure | None = None
        consequence: Failure | None = None
        signalled: Failure | None = None
        failed_before_signal = False
        stop_at = float("inf")
        stopped = False
        while running:
            if not self._output.relay(_POLL_SECONDS):
                self._output.show_prompts()
            for rank, process in list(running.items()):
                if (status := process.poll()) is None or self._is_handling_signal(rank):
                    continue
                del running[rank]
                self._environment.note_end(rank)
                if status == 0 or stopped:
                    continue
                self._output.drain()
                by_launcher = -status in self._sent_signals
                failure = Failure(rank, status, list(self._stderr[rank].recent), by_launcher)
                if by_launcher:
                    signalled = signalled or failure
                    stop_at = 0
                elif follows_another(failure):
                    failed_before_signal |= not self._sent_signals
                    consequence = consequence or failure
                    stop_at = min(stop_at, time.monotonic() + _CAUSE_SECONDS)
                else:
                    cause = cause or failure
                    stop_at = 0
            # Ranks that were told to stop keep their time to clean up.
            if time.monotonic() >= stop_at and not (
                stopped or keep_going or self._kill_at < float("inf")
            ):
                stopped = True
                self.stop(signal.SIGTERM)
            if time.monotonic() >= self._kill_at:
                self.signal(signal.SIGKILL)
        self.signal(signal.SIGKILL)  # Whatever the ranks left behind.
        self._output.drain()
        return cause or (consequence if failed_before_signal else signalled or consequence)

    def _is_handling_signal(self, rank: int) -> bool:
        """Whether the program behind a wrapper that has ended still has time to clean up."""
        now = time.monotonic()
        deadline = min(self._kill_at, self._ended_at.setdefault(rank, now) + CLEANUP_SECONDS)
        return now < deadline and any(map(read_process, self._handlers[rank]))
