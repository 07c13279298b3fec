from __future__ import annotations

import inspect
import time
from types import FrameType
from typing import Any


class MeshError(RuntimeError):
    """The base of the errors that mesh raises when communication fails."""

    __module__ = "mesh"

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self._raised_at = time.monotonic()  # elastic() tells by it what the error has caused.


class MismatchError(MeshError):
    """Ranks made calls that do not fit together. Nothing was changed or lost."""

    __module__ = "mesh"


class PeerDiedError(MeshError):
    """A call needed the global rank `rank`, which has died or shut down."""

    __module__ = "mesh"
    _left_in_order = False  # The engine sets this if the rank shut down, and did not die.

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message)
        self.rank = rank

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.rank), self.__dict__


class DeadlockError(MeshError):
    """Ranks wait for each other in a cycle, which nothing else could break."""

    __module__ = "mesh"


class MeshTimeoutError(MeshError, TimeoutError):
    """A call waited for longer than its timeout."""

    __module__ = "mesh"


class ActorError(MeshError):
    """An actor's constructor or endpoint raised `exception`, in the process of rank `rank`."""

    __module__ = "mesh"

    def __init__(self, message: str, rank: int, exception: BaseException) -> None:
        super().__init__(message)
        self.rank = rank
        self.exception = exception

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.rank, self.exception), self.__dict__


class RemoteTraceback(Exception):
    """Shows, as the cause of a re-raised exception, where in its own process it arose."""


def user_place(frame: FrameType | None = None) -> str:
    """The file and line at which a thread's code, by default this one's, called mesh or torch."""
    frame = frame or inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("mesh", "torch"):
            # The end, since room is short; and as UTF-8, whatever the file's name.
            return (
                f"{frame.f_code.co_filename}:{frame.f_lineno}"[-200:]
                .encode(errors="replace")
                .decode()
            )
        frame = frame.f_back
    return ""
