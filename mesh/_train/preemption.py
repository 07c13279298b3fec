"""Keeps a loader's workers alive while their rank handles a warning of preemption.

A scheduler such as SLURM signals every process of the job. torch's workers would die of that, and
their rank would then raise in the middle of saving its state.
"""

from __future__ import annotations

import functools
import os
import signal
from collections.abc import Callable

from mesh._bootstrap.procfs import read_process
from mesh._runtime.state import process

WorkerInit = Callable[[int], None]


def protect_workers(worker_init: WorkerInit | None) -> WorkerInit | None:
    """Returns a `worker_init_fn` with which workers survive the signals that this rank survives."""
    if process.session is None:  # The extension may not be compiled yet, or cannot be.
        return worker_init
    return functools.partial(_start_worker, os.getpid(), worker_init)


def _start_worker(rank_pid: int, worker_init: WorkerInit | None, worker: int) -> None:
    from mesh._native import C

    def follow_rank(number: int, _: object) -> None:
        rank = read_process(rank_pid)
        if rank is None or not (rank.catches(number) or rank.ignores(number)):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, follow_rank)
    C.exit_on_sigterm_from(rank_pid)  # That is how torch and multiprocessing end a worker.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        # A forked worker keeps any handler that its rank had at the time.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, follow_rank)
    if worker_init is not None:
        worker_init(worker)
