"""Decides when a job of `mesh run` or spawn() is stopped, and which failure is reported."""

from __future__ import annotations

import enum
import math
import signal
import sys
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from mesh._launch.losses import Losses, Restarts
from mesh._launch.process import describe_exit
from mesh._launch.supervisor import Exit, Supervisor

# A rank can report another's failure before that one has finished printing it and exiting.
_CAUSE_SECONDS = 5.0
# After a failure, the other ranks have this long between SIGTERM and SIGKILL.
_STOP_SECONDS = 5.0

Failure = TypeVar("Failure")


class Role(enum.Enum):
    """What an exit means for the job."""

    SUCCESS = "success"
    CAUSE = "cause"
    CONSEQUENCE = "consequence"  # The rank failed because another had.
    SIGNALLED = "signalled"  # The supervisor's signal ended it.


def role_of(ended: Exit, follows_another: Callable[[Exit], bool]) -> Role:
    if ended.status == 0:
        return Role.SUCCESS
    if ended.by_supervisor:
        return Role.SIGNALLED
    return Role.CONSEQUENCE if follows_another(ended) else Role.CAUSE


class Job(Generic[Failure]):
    """The first failure stops the supervisor's ranks, unless `keep_going`.

    A consequence counts only if no cause shows up. A signalled rank is never the cause.
    """

    def __init__(self, supervisor: Supervisor, keep_going: bool = False) -> None:
        self._supervisor = supervisor
        self._keep_going = keep_going
        self._first: dict[Role, Failure] = {}
        self._failed_before_signal = False
        self._stop_at = math.inf
        self.has_stopped = False

    @property
    def failure(self) -> Failure | None:
        others = [Role.CONSEQUENCE] if self._failed_before_signal else []
        order = [Role.CAUSE, *others, Role.SIGNALLED, Role.CONSEQUENCE]
        return next((self._first[role] for role in order if role in self._first), None)

    def note(self, role: Role, failure: Failure) -> bool:
        """Returns whether the exit counts: only the first of each role does, until the stop."""
        if self.has_stopped or role in self._first:
            return False
        self._first[role] = failure
        if role is Role.CONSEQUENCE:
            self._failed_before_signal = not self._supervisor.has_signalled
            self._stop_at = min(self._stop_at, time.monotonic() + _CAUSE_SECONDS)
        elif role is not Role.SUCCESS:
            self._stop_at = 0
        return True

    def seconds_until_stop(self) -> float:
        return self._stop_at - time.monotonic()

    def stop_if_due(self) -> None:
        if self.seconds_until_stop() <= 0:
            self._stop_at = math.inf
            # Ranks that were already told to stop keep their time to clean up.
            if not (self._keep_going or self._supervisor.is_stopping):
                self.has_stopped = True
                self._supervisor.stop(signal.SIGTERM, _STOP_SECONDS)


def wait_for_job(supervisor: Supervisor, follows_another: Callable[[Exit], bool]) -> Exit | None:
    """Waits until all ranks of a job on one host have ended, and returns the first failure."""
    job: Job[Exit] = Job(supervisor)
    losses = Losses(supervisor, Restarts(0), has_other_nodes=False)
    while supervisor.is_running:
        losses.note_completions()
        for ended in supervisor.wait(min(job.seconds_until_stop(), losses.end_stragglers())):
            if losses.outlives(ended) and not supervisor.is_stopping:
                print(f"mesh: rank {ended.rank} {describe_exit(ended.status)}", file=sys.stderr)
                continue
            supervisor.mark_ended(ended.rank)
            job.note(role_of(ended, follows_another), ended)
        job.stop_if_due()
    return job.failure
