"""mesh.spawn: runs a function in new processes, and returns its results."""

from __future__ import annotations

import functools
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
from mesh._bootstrap.memory_file import create_memory_file
from mesh._bootstrap.procfs import read_process
from mesh._errors import MeshError, PeerDiedError, RemoteTraceback
from mesh._runtime import by_value

if TYPE_CHECKING:
    from mesh._launch.supervisor import Exit, Supervisor

Result = TypeVar("Result")


@dataclass(frozen=True)
class Outcome:
    """What a rank leaves for its parent."""

    pickled: bytes | None  # This is the result or the exception, or None if pickling failed.
    traceback: str | None = None
    follows_another: bool = False  # The rank failed because another had died.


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
    # These modules can be imported only on Linux.
    from mesh._launch.fork_server import ForkServer
    from mesh._launch.job import wait_for_job
    from mesh._launch.supervisor import Supervisor

    with ExitStack() as stack:
        task, *outcomes = (stack.enter_context(_memory_file()) for _ in range(nprocs + 1))
        pickle.dump((sys.path, sys.argv), task)
        try:
            by_value.ArgumentPickler(task).dump(call)
        except Exception as error:
            raise TypeError(f"'fn' and 'args' must be picklable, but: {error}") from error
        task.flush()

        fork_server = functools.partial(ForkServer, "mesh._launch.worker")
        supervisor = stack.enter_context(closing(Supervisor(nprocs, fork_server, env)))
        for rank in range(nprocs):
            supervisor.start(rank, [task.fileno(), outcomes[rank].fileno()])

        def follows_another(failure: Exit) -> bool:
            outcome = _read_outcome(outcomes[failure.rank])
            return outcome is not None and outcome.follows_another

        try:
            with _forwarding_signals(supervisor):
                failure = wait_for_job(supervisor, follows_another)
        except KeyboardInterrupt:
            supervisor.stop(signal.SIGINT, patience=2)
            wait_for_job(supervisor, follows_another)
            raise
        if failure is not None:
            raise _rebuild_error(
                failure.rank, failure.status, _read_outcome(outcomes[failure.rank])
            )
        results = [_read_outcome(file) for file in outcomes]
    # A rank that elastic() has gone on without may have left an exception.
    pickles = [result.pickled if result and not result.traceback else None for result in results]
    return [pickled and pickle.loads(pickled) for pickled in pickles]  # type: ignore[misc]


@contextmanager
def _forwarding_signals(supervisor: Supervisor) -> Iterator[None]:
    """Passes on the preemption signals that would have ended this process, and its ranks with it.

    SIGTERM still ends this process, once the ranks have had their time to save.
    """
    from mesh._launch.supervisor import CLEANUP_SECONDS

    terminated = False

    def forward(number: int, _: object) -> None:
        nonlocal terminated
        if number == signal.SIGTERM:
            supervisor.stop(number, patience=0 if terminated else CLEANUP_SECONDS)
            terminated = True
        else:
            supervisor.signal(number)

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
    return open(create_memory_file("mesh-spawn"), "w+b")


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
