from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from mesh import _portable
from mesh._bootstrap.procfs import read_process
from mesh._errors import MeshError, PeerDiedError, RemoteTraceback
from mesh._runtime import by_value as _by_value

if TYPE_CHECKING:
    from mesh._launch.job import Failure, Job
    from mesh._launch.process import Child

Result = TypeVar("Result")


@dataclass(frozen=True)
class Outcome:
    """What a rank leaves for its parent."""

    pickled: bytes | None  # The result or the exception; None if that cannot be pickled.
    traceback: str | None = None
    follows_another: bool = False


def spawn(
    fn: Callable[..., Result],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    *,
    env: Mapping[str, str] | None = None,
) -> list[Result]:
    """Run fn(rank, *args) in `nprocs` new processes, and return the results by rank.

    fn calls init() itself. It may come from a script with no __main__ guard, or a notebook.
    If a rank raises, the others are stopped and its exception is raised here.
    """
    if not callable(fn):
        raise TypeError(f"'fn' must be callable, not {type(fn).__name__}")
    if isinstance(nprocs, bool) or not isinstance(nprocs, int):
        raise TypeError(f"'nprocs' must be an integer, not {type(nprocs).__name__}")
    if nprocs < 1:
        raise ValueError(f"'nprocs' must be at least 1, not {nprocs}")
    if not _portable.is_linux():
        raise _portable.refusal("mesh.spawn")
    call = (fn, tuple(args))
    # Linux only.
    from mesh._launch.environment import JobEnvironment
    from mesh._launch.job import Job
    from mesh._launch.nursery import Nursery

    with ExitStack() as stack:
        task, *outcomes = (stack.enter_context(_memory_file()) for _ in range(nprocs + 1))
        pickle.dump((sys.path, sys.argv), task)
        try:
            _by_value.ArgumentPickler(task).dump(call)
        except Exception as error:
            raise TypeError(f"'fn' and 'args' must be picklable, but: {error}") from error
        task.flush()

        environment = stack.enter_context(closing(JobEnvironment(nprocs, env)))
        nursery = stack.enter_context(
            closing(Nursery(environment.of_rank(0), "mesh._launch.worker"))
        )

        def start(rank: int) -> Child:
            files = [task.fileno(), outcomes[rank].fileno()]
            return nursery.start(environment.of_rank(rank), files)

        def follows_another(failure: Failure) -> bool:
            outcome = _read_outcome(outcomes[failure.rank])
            return outcome is not None and outcome.follows_another

        job = stack.enter_context(Job(environment, start))
        try:
            with _forwarding_signals(job):
                failure = job.wait(follows_another)
        except KeyboardInterrupt:
            job.stop(signal.SIGINT, patience=2)
            job.wait(follows_another)
            raise
        if failure is not None:
            raise _rebuild_error(
                failure.rank, failure.status, _read_outcome(outcomes[failure.rank])
            )
        results = [_read_outcome(file) for file in outcomes]
    return [result and result.pickled and pickle.loads(result.pickled) for result in results]  # type: ignore[misc]


@contextmanager
def _forwarding_signals(job: Job) -> Iterator[None]:
    """Passes on the preemption signals that would have ended this process, and its ranks with it.

    SIGTERM still ends this process, once the ranks have had their time to save.
    """
    from mesh._launch.job import CLEANUP_SECONDS

    terminated = False

    def forward(number: int, _: object) -> None:
        nonlocal terminated
        if number == signal.SIGTERM:
            job.stop(number, patience=0 if terminated else CLEANUP_SECONDS)
            terminated = True
        else:
            job.signal(number)

    # The kernel also knows of handlers that were set from C, as by faulthandler.
    own = read_process(os.getpid())
    # Only the main thread can set handlers.
    numbers = [
        number
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
        if signal.getsignal(number) == signal.SIG_DFL
        and not (own and own.catches(number))
        and threading.current_thread() is threading.main_thread()
    ]
    try:
        for number in numbers:
            signal.signal(number, forward)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if terminated:
            signal.raise_signal(signal.SIGTERM)


def _memory_file() -> BinaryIO:
    return open(os.memfd_create("mesh-spawn"), "w+b")


def _read_outcome(file: BinaryIO) -> Outcome | None:
    file.seek(0)
    try:
        outcome: Outcome = pickle.load(file)
    except (EOFError, pickle.UnpicklingError):
        return None
    return outcome


def _rebuild_error(rank: int, status: int, outcome: Outcome | None) -> BaseException:
    from mesh._launch.process import describe_exit

    if outcome is None or outcome.traceback is None:
        return PeerDiedError(f"rank {rank} {describe_exit(status)}", rank)
    error: BaseException
    try:
        error = pickle.loads(outcome.pickled or b"")
    except Exception:
        last_line = outcome.traceback.strip().splitlines()[-1]
        error = MeshError(f"rank {rank} raised an exception that cannot be pickled: {last_line}")
    error.__cause__ = RemoteTraceback(f"on rank {rank}\n{outcome.traceback}")
    return error
