from __future__ import annotations

import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import cloudpickle

from mesh import _portable
from mesh._errors import MeshError, PeerDiedError

if TYPE_CHECKING:
    from mesh._launch.job import Failure

Result = TypeVar("Result")


@dataclass(frozen=True)
class Outcome:
    """What a rank leaves for its parent."""

    pickled: bytes | None  # The result or the exception; None if that cannot be pickled.
    traceback: str | None = None
    follows_another: bool = False


class RemoteTraceback(Exception):
    """Shows, as the cause of a re-raised exception, where in its own process it arose."""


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
    from mesh._launch.job import Job  # Linux only.

    with ExitStack() as stack:
        task, *outcomes = (stack.enter_context(_memory_file()) for _ in range(nprocs + 1))
        pickle.dump((sys.path, sys.argv), task)
        try:
            cloudpickle.dump(call, task)
        except Exception as error:
            raise TypeError(f"'fn' and 'args' must be picklable, but: {error}") from error
        task.flush()

        def files(rank: int) -> list[int]:
            return [task.fileno(), outcomes[rank].fileno()]

        def follows_another(failure: Failure) -> bool:
            outcome = _read_outcome(outcomes[failure.rank])
            return outcome is not None and outcome.follows_another

        job = stack.enter_context(
            Job(
                nprocs,
                lambda rank: [*_worker_command(), *map(str, files(rank))],
                env=env,
                pass_fds=files,
            )
        )
        try:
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


def _worker_command() -> list[str]:
    # The parent may have found mesh through a path that it added itself.
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    start = (
        f"import sys; sys.path = [*filter(None, sys.path), {home!r}]; "
        "from mesh._launch.worker import main; main()"
    )
    return [sys.executable, "-c", start]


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
