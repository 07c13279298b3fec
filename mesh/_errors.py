from __future__ import annotations

from typing import Any


class MeshError(RuntimeError):
    """The base of the errors that mesh raises when communication fails."""

    __module__ = "mesh"


class MismatchError(MeshError):
    """Ranks made calls that do not fit together. Nothing was changed or lost."""

    __module__ = "mesh"


class PeerDiedError(MeshError):
    """A call needed the global rank `rank`, which has died or shut down."""

    __module__ = "mesh"

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message)
        self.rank = rank

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.rank), self.__dict__


class MeshTimeoutError(MeshError, TimeoutError):
    """A call waited for longer than its timeout."""

    __module__ = "mesh"
