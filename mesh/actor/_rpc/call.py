"""One call, on one or more ranks, as its caller sees it."""

from __future__ import annotations

import copy
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from mesh import _gpu
from mesh._errors import ActorError, MeshError, PeerDiedError

if TYPE_CHECKING:
    from mesh._runtime.pickling import Pieces
    from mesh.actor._rpc.connection import Address

# For the meshes that this process started: how a rank's process ended, if after a given time.
coroners: dict[str, Callable[[int, float], str]] = {}


class Failure:
    """What came in place of a result. The error is built when somebody asks for it."""

    def __init__(self, when: float, build: Callable[[], BaseException]) -> None:
        self.when = when
        self.build = build


class Call:
    # Most calls never change these.
    is_unheard = False  # A broadcast.
    has_raised = False
    seen = False  # Whether the caller has been given a failure.
    deaths_are_expected = False  # For all calls, once the script has crashed.

    def __init__(self, method: str, addresses: Sequence[Address]) -> None:
        self.method = method
        self.addresses = addresses
        self.answers: dict[int, bytes | Pieces | Failure] = {}  # By index, in the order of arrival.
        self.failures: list[Failure] = []
        self.size = len(addresses)
        self.done = False  # All have answered, or one has failed.
        self.gpu = _gpu.current()  # The caller's, since another thread may read the results.
        self.callbacks: list[Callable[[], None]] = []  # For the next answer.

    @property
    def is_for_agents(self) -> bool:
        return self.addresses[0].number == 0

    def answer(self, index: int, answer: bytes | Pieces | Failure) -> None:
        if isinstance(answer, Failure):
            self.failures.append(answer)
        self.answers.setdefault(index, answer)
        self.done = bool(self.failures) or len(self.answers) == self.size
        if self.callbacks:
            self.wake()

    def wake(self) -> None:
        while self.callbacks:
            self.callbacks.pop()()

    def awaited(self) -> list[Address]:
        return [address for i, address in enumerate(self.addresses) if i not in self.answers]

    def result(self, index: int) -> Any:
        answer = self.answers[index]
        if isinstance(answer, Failure):
            self.seen = True
            raise answer.build()
        try:
            return pickle.loads(answer) if isinstance(answer, bytes) else answer.load()
        except Exception as error:
            raise self._unreadable(index, error) from error

    def results(self) -> list[Any]:
        if self.failures:
            self.seen = True
            # The later ones may only be its consequences.
            raise min(self.failures, key=lambda failure: failure.when).build()
        return [self.result(index) for index in range(self.size)]

    def note_raised(self, index: int, pieces: Pieces) -> None:
        address, method = self.addresses[index], self.method
        when, summary, trace, pickled = pieces.load()
        self.has_raised = True

        def build() -> ActorError:
            exception: BaseException = MeshError(f"an exception that cannot be pickled: {summary}")
            with suppress(Exception):
                exception = pickle.loads(pickled)
            text = f"{method} of {address} raised {summary}\n\nIn that process:\n{trace}"
            return ActorError(text.rstrip(), address.rank, exception)

        self.answer(index, Failure(when, build))

    def note_unreadable(self, index: int, error: Exception) -> None:
        # Each raise gets a new error, since a stored one would keep the frames that it passed.
        built = self._unreadable(index, error.with_traceback(None))
        self.answer(index, Failure(time.monotonic(), lambda: copy.copy(built)))

    def note_death(self, index: int) -> None:
        address, method, when = self.addresses[index], self.method, time.monotonic()

        def build() -> PeerDiedError:
            coroner = coroners.get(address.mesh)
            how = coroner(address.rank, when) if coroner else "has died, or was stopped"
            return PeerDiedError(
                f"{method} of {address} cannot finish: its process {how}", address.rank
            )

        # The other ranks may have raised over it before we noticed.
        self.answer(index, Failure(when - 0.5, build))

    def _unreadable(self, index: int, error: Exception) -> ActorError:
        address = self.addresses[index]
        text = f"the result of {self.method} of {address} cannot be read: {error!r}"
        return ActorError(text, address.rank, error)

    def report(self) -> None:
        """Prints a failure that nobody has been given."""
        if not self.failures or self.seen or self.is_for_agents:
            return
        try:
            self.results()
        except MeshError as error:
            if not (isinstance(error, PeerDiedError) and self.deaths_are_expected):
                print(f"mesh: a call failed, and nobody awaited it: {error}", file=sys.stderr)

    __del__ = report
