"""Which processes of a rank get a signal that the launcher forwards.

Each rank leads a process group, which also holds its DataLoader workers and other helpers. A rank
that handles a preemption signal needs those to finish its step and save, so the signal cannot go
to the whole group. It cannot go to the leader alone either, since that may be only a wrapper, such
as a shell script, around the program that handles it.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import suppress

from mesh._bootstrap.procfs import ProcessInfo, read_process_group

_LOADER_WORKER = "pt_data_worker"  # torch gives this name to its DataLoader workers.
_JOB_CONTROL = (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT)


def signal_rank(leader: int, number: int) -> list[int]:
    """Sends the signal, and returns the processes that handle it although it ends their leader.

    The caller has not reaped the leader, so its pid still names the group.
    """
    if number in _JOB_CONTROL:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, number)
        return []
    group = {process.pid: process for process in read_process_group(leader)}
    first = group.get(leader)
    roots = [first] if first else [p for p in group.values() if p.parent not in group]
    recipients = [found for root in roots for found in _recipients(root, group, number)]
    handlers = [process for process in recipients if process.catches(number)]
    is_script = first is not None and not first.is_python
    if is_script and number != signal.SIGINT and any(p.is_python for p in handlers):
        # The script, and a `tee` in it, must live on while its program saves.
        recipients = handlers
    # The leader is signalled also where /proc does not show it.
    for pid in [process.pid for process in recipients] or [leader]:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
    ends_leader = first in recipients and first not in handlers
    return [process.pid for process in handlers] if ends_leader else []


def _recipients(
    process: ProcessInfo, group: dict[int, ProcessInfo], number: int
) -> Iterator[ProcessInfo]:
    yield process
    is_prepared = process.is_python and (process.catches(number) or process.ignores(number))
    # Ctrl-C goes on to the children, as from a terminal, since Python waits for them at exit.
    if is_prepared and number != signal.SIGINT:
        return
    for child in group.values():
        if child.parent == process.pid and child.name != _LOADER_WORKER:
            yield from _recipients(child, group, number)
