"""Decides when a job of `mesh run` or spawn() is stopped, and which failure is reported."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable

from mesh._launch.supervisor import Exit, Supervisor

# A rank can report another's failure before that one has finished printing it and exiting.
_CAUSE_SECONDS = 5.0
# After a failure, the other ranks have this long between SIGTERM and SIGKILL.
_STOP_SECONDS = 5.0


def wait_for_job(
    supervisor: Supervisor, follows_another: Callable[[Exit], bool], keep_going: bool = False
) -> Exit | None:
    """Waits until all ranks have ended, and returns the failure that came first.

    That failure stops the others, unless `keep_going`. A failure that `follows_another` counts only
    if no cause shows up. A rank that the supervisor's signal has ended is never the cause.
    """
    cause: Exit | None = None
    consequence: Exit | None = None
    signalled: Exit | None = None
    failed_before_signal = False
    stop_at = math.inf
    stopped = False
    while supervisor.is_running:
        for ended in supervisor.wait(stop_at - time.monotonic()):
            supervisor.mark_ended(ended.rank)
            if ended.status == 0 or stopped:
                continue
            if ended.by_supervisor:
                signalled = signalled or ended
                stop_at = 0
            elif follows_another(ended):
                failed_before_signal |= not supervisor.has_signalled
                consequence = consequence or ended
                stop_at = min(stop_at, time.monotonic() + _CAUSE_SECONDS)
            else:
                cause = cause or ended
                stop_at = 0
        if time.monotonic() >= stop_at:
            stop_at = math.inf
            # Ranks that were already told to stop keep their time to clean up.
            if not (keep_going or supervisor.is_stopping):
                stopped = True
                supervisor.stop(signal.SIGTERM, _STOP_SECONDS)
    return cause or (consequence if failed_before_signal else signalled or consequence)
