"""What a mesh's manager needs of its processes, whether they are on this host or a job's."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from mesh.actor._rpc.address import Address
from mesh.actor._shape import Shape


class MeshPlan(NamedTuple):
    """All processes of a mesh are told this. Each host has an equal run of the ranks."""

    id: str
    shape: Shape
    hosts: Sequence[str]

    def ranks_on(self, index: int) -> range:
        count = self.shape.size() // len(self.hosts)
        return range(index * count, (index + 1) * count)

    def address(self, rank: int, number: int, name: str) -> Address:
        host = self.hosts[rank * len(self.hosts) // self.shape.size()]
        return Address(self.id, rank, number, name, host)


class Spawn(NamedTuple):
    """A new actor, and what its processes take over from the script at that moment."""

    number: int
    name: str
    ranks: Sequence[int]
    max_restarts: float
    path: list[str]
    argv: list[str]
    folder: str
    log_level: int | None

    @staticmethod
    def here(number: int, name: str, ranks: Sequence[int], max_restarts: float) -> Spawn:
        root = logging.getLogger()
        level = root.level if root.handlers else None
        path, argv = list(map(str, sys.path)), list(map(str, sys.argv))
        folder = os.path.realpath("/proc/self/cwd")  # os.getcwd() raises if it has been removed.
        return Spawn(number, name, list(ranks), max_restarts, path, argv, folder, level)


class ProcessEnded(NamedTuple):
    rank: int
    how: str  # This completes a sentence that begins with "its process".
    restarted: Sequence[int]  # These actors wait for their constructors in a new process.


class ActorEnded(NamedTuple):
    """The process lives on without this actor."""

    rank: int
    number: int
    why: str
    has_failed: bool  # It had been working, and nobody asked it to stop.


Event = ProcessEnded | ActorEnded
OnEvent = Callable[[Event], None]


class Processes(Protocol):
    """One thread calls wait() and close(). The other methods are for any thread."""

    def serve(self, spawn: Spawn) -> None:
        """Once this returns, calls to the actor queue up. If it raises, call withdraw()."""

    def withdraw(self, number: int) -> None:
        """Closes the listeners of an actor whose constructor will never be called."""

    def hold(self, ranks: Sequence[int]) -> None:
        """These are about to be stopped, and must not be restarted."""

    def end(self, ranks: Sequence[int], at_once: bool) -> None:
        """Tells them to exit, and kills those that take long."""

    def wait(self, seconds: float) -> None:
        """Reports events. It returns after any, after wake(), and at other times too."""

    def wake(self) -> None: ...

    def relay_output(self) -> object:
        """Prints what the processes had written before the replies that have come."""

    def close(self) -> None:
        """Kills the processes that are left."""
