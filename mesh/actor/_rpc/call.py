"""One call, on one or more ranks, as its caller sees it."""

from __future__ import annotations

import copy
import pickle
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from mesh import _gpu
from mesh._bootstrap import sockets
from mesh._errors import ActorError, MeshError, PeerDiedError
from mesh.actor._state import state
from mesh.actor._supervision.failures import tell_supervisor

if TYPE_CHECKING:
    from mesh._runtime.pickling import Pieces
    from mesh.actor._rpc.address import Address

REFUSAL = (
    "its process, or the caller's, had no file descriptors or memory left for a connection; "
    "raise the limit on open files (ulimit -n)"
)


class Failure:
    """What came in place of a result. The error is built when somebody asks for it."""

    def __init__(
        self, when: float, build: Callable[[], BaseException], is_loss: bool = False
    ) -> None:
        self.when = when
        self.is_loss = is_loss
        self.build = build


class Call:
    # Most calls never change these.
    number = 0  # C.RpcClient sets this when it sends the call.
    is_broadcast = False
    is_cancelled = False
    failures: tuple[Failure, ...] = ()
    has_raised = False
    # These ranks have died, according to the errors of others. The value is such an error's time.
    _reported_deaths: Mapping[int, float] = MappingProxyType({})
    _supervised: frozenset[int] = frozenset()  # A supervisor has been told of these answers.
    seen = False  # This is set once the caller has been given a failure.

    def __init__(self, method: str, addresses: Sequence[Address]) -> None:
        self.method = method
        self.addresses = addresses
        # The key is the index into `addresses`, and the order is that of arrival.
        self.answers: dict[int, bytes | Pieces | Failure] = {}
        self.size = len(addresses)
        self.done = False  # This is set when all have answered, or one has failed.
        self.gpu = _gpu.current()  # Another thread, with another GPU, may read the results.
        self.callbacks: list[Callable[[], None]] = []  # These are called after each answer.

    @staticmethod
    def finished() -> Call:
        call = Call("__init__", [])
        call.done = True
        return call

    @property
    def is_for_agents(self) -> bool:
        return self.addresses[0].number == 0

    @property
    def can_be_cancelled(self) -> bool:
        """That is so for the call of an endpoint. mesh's own calls have no identifier as a name."""
        return self.method.isidentifier() and self.method != "__init__" and not self.is_for_agents

    def answer(self, index: int, answer: bytes | Pieces | Failure) -> None:
        """Only the first answer of a rank counts, so this can be repeated after Ctrl-C."""
        answer = self.answers.setdefault(index, answer)
        if isinstance(answer, Failure):
            self.failures += (answer,)
        self.done = self.is_cancelled or bool(self.failures) or len(self.answers) == self.size
        if self.callbacks:
            self.wake()

    def wake(self) -> None:
        for callback in list(self.callbacks):
            callback()

    def awaited(self) -> list[Address]:
        return [address for i, address in enumerate(self.addresses) if i not in self.answers]

    def expects_loss(self) -> bool:
        """Whether a rank has raised over the death of another whose connection is still open."""
        return any(address.rank in self._reported_deaths for address in self.awaited())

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

    def results_of_the_living(self) -> list[Any]:
        """Has None for each actor that was gone."""
        self.seen = True
        answers = [self.answers[index] for index in range(self.size)]
        return [
            None if isinstance(answer, Failure) and answer.is_loss else self.result(index)
            for index, answer in enumerate(answers)
        ]

    def note_raised(self, index: int, pieces: Pieces) -> None:
        address, method = self.addresses[index], self.method
        when, may_be_consequence, summary, trace, pickled, dead_rank = pieces.load()
        if when is None:
            when = time.monotonic() + may_be_consequence
        self.has_raised = True
        if dead_rank is not None:
            self._reported_deaths = {dead_rank: when, **self._reported_deaths}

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

    def note_loss(self, index: int, how: str) -> str | None:
        """The connection has ended. Returns why, unless the process seems to have ended too."""
        address, method, when = self.addresses[index], self.method, time.monotonic()
        statuses = state.exit_statuses.get(address.mesh)
        cause = (statuses and statuses.actor_end(address)) or (
            REFUSAL if how == "refused" else None
        )

        def build() -> MeshError:
            start = f"{method} of {address} cannot finish:"
            if cause:
                return MeshError(f"{start} {cause}")
            if (
                how == "unreachable"
                and address.gateway
                and not (statuses and statuses.is_final(address.rank))
            ):
                text = f"{start} its host {address.gateway.name} can no longer be reached"
                return PeerDiedError(text, address.rank)
            end = statuses.describe_exit(address, when) if statuses else _guess_exit(address)
            if statuses and (later := statuses.actor_end(address)):
                return MeshError(f"{start} {later}")
            return PeerDiedError(f"{start} its process {end}", address.rank)

        # The other ranks may have raised over it before we noticed.
        self.answer(
            index, Failure(self._reported_deaths.get(address.rank, when) - 0.5, build, True)
        )
        return cause

    def _unreadable(self, index: int, error: Exception) -> ActorError:
        address = self.addresses[index]
        text = f"the result of {self.method} of {address} cannot be read: {error!r}"
        return ActorError(text, address.rank, error)

    def report(self) -> None:
        """Prints a failure that nobody has been given, unless a supervisor takes it."""
        if not self.failures or (self.is_for_agents and not self.is_broadcast):
            return
        if self.is_broadcast and not self.is_for_agents and self._tell_supervisor():
            self.seen = True
        if self.seen:
            return
        try:
            self.results()
        except MeshError as error:
            if not (isinstance(error, PeerDiedError) and state.deaths_are_expected):
                with suppress(OSError, ValueError):  # The stream may be full or closed.
                    print(f"mesh: a call failed, and nobody awaited it: {error}", file=sys.stderr)

    __del__ = report

    def _tell_supervisor(self) -> bool:
        """It hears of a death from the mesh's manager."""
        for index, answer in list(self.answers.items()):
            if isinstance(answer, Failure) and not answer.is_loss and index not in self._supervised:
                self._supervised |= {index}
                address = self.addresses[index]
                if not tell_supervisor(address.actor, address.rank, str(answer.build())):
                    return False
        return self.addresses[0].actor in state.supervisors


def _guess_exit(address: Address) -> str:
    """Only the process that started a mesh is told what has become of its actors."""
    with suppress(OSError):
        if sockets.exists(address.agent.socket_name):
            return (
                "has stopped this actor, has died and is restarted, or had no file descriptors "
                "left for this actor (see ulimit -n)"
            )
    return "has died, or was stopped"
