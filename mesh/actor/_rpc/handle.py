"""Handles of actors, and the ways of calling them."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Generator, Iterator
from types import GenericAlias
from typing import TYPE_CHECKING, Any

import torch

from mesh.actor._future import Future
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.client import client
from mesh.actor._rpc.iteration import Iteration
from mesh.actor._rpc.messages import BROADCAST, CALL, RUN, make_envelope
from mesh.actor._rpc.replies import Reply, check_arguments, only_result
from mesh.actor._rpc.sending import Receivers
from mesh.actor._shape import Index, Reshapable, Shape, ValueMesh
from mesh.actor._supervision.rejoin import rejoin_if_restarted

if TYPE_CHECKING:
    from mesh.actor._rpc.instance import Instance

_STOP = "stop()"
_is_profiling = torch._C._autograd._profiler_enabled


def _stop(instance: Instance, _: object, reason: str) -> Any:
    return instance.stop(f"it was stopped ({reason})" if reason else "it was stopped", None)


def _stopped(call: Call) -> None:
    call.results_of_the_living()


def _nth_result(place: int, call: Call) -> Any:
    return call.result(list(call.answers)[place])


class Endpoint:
    """One method, on all ranks of a handle. A call leaves at once, with a copy of its arguments."""

    __class_getitem__: Any = classmethod(GenericAlias)

    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        shape: Shape,
        addresses: list[Address],
        _may_restart: bool = False,
    ) -> None:
        self._name = name
        self._signature = signature
        self._shape = shape
        self._addresses = addresses
        self._may_restart = _may_restart
        self._receivers = Receivers(addresses)
        self._singles: dict[Address, Receivers] = {}
        self._to_all = make_envelope(name, shape, addresses, together=True)
        self._to_one = make_envelope(name, shape, addresses, together=False)
        self._fitting: set[tuple[Any, ...]] = set()  # These patterns of arguments were checked.
        self._turns = itertools.count()

    def call(self, /, *args: Any, **kwargs: Any) -> Future[ValueMesh[Any]]:
        """Call every rank. The future fails as soon as any does."""
        call = self._send(CALL, self._to_all, self._receivers, args, kwargs)
        return Reply(client(), call, self._all_results)

    def call_one(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Call the only rank."""
        if len(self._addresses) != 1:
            self._refuse_several("call_one", "Use call or choose, or slice it first")
        call = self._send(CALL, self._to_one, self._receivers, args, kwargs)
        return Reply(client(), call, only_result)

    def choose(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Call the living rank that has the fewest unanswered calls of this process."""
        calls = client()
        calls.rpc.spin(lambda: True, 0)  # The replies that have come no longer count.
        first = next(self._turns) % len(self._addresses)
        chosen = min(self._addresses[first:] + self._addresses[:first], key=calls.load_of)
        single = self._singles.get(chosen) or self._singles.setdefault(chosen, Receivers([chosen]))
        return Reply(calls, self._send(CALL, self._to_one, single, args, kwargs), only_result)

    def broadcast(self, /, *args: Any, **kwargs: Any) -> None:
        """Call every rank, for no result. A failure is printed."""
        self._send(BROADCAST, self._to_all, self._receivers, args, kwargs)

    def stream(self, /, *args: Any, **kwargs: Any) -> Iterator[Future[Any]]:
        """Call every rank. The first future is that of the first reply to arrive, and so on."""
        call = self._send(CALL, self._to_all, self._receivers, args, kwargs)
        return (
            Reply(client(), call, functools.partial(_nth_result, place), place + 1)
            for place in range(len(self._addresses))
        )

    def iterate(self, /, *args: Any, **kwargs: Any) -> Iteration:
        """Call the only rank's endpoint that yields. It goes on when the next item is wanted."""
        if len(self._addresses) != 1:
            self._refuse_several("iterate", "Slice it first")
        check_arguments(self._name, self._signature, args, kwargs)
        return Iteration(self._name, self._receivers, self._to_one, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            f"an endpoint runs in other processes: use {self._name}.call(...), or call_one, "
            "choose, broadcast, stream or iterate"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (
            self._name,
            self._signature,
            self._shape,
            self._addresses,
            self._may_restart,
        )

    def _refuse_several(self, how: str, advice: str) -> None:
        raise ValueError(
            f"{how} needs a mesh of one actor, but this one has {self._shape.sizes}. {advice}"
        )

    def _all_results(self, call: Call) -> ValueMesh[Any]:
        return ValueMesh(self._shape, call.results())

    def _send(
        self,
        kind: int,
        envelope: bytes,
        receivers: Receivers,
        args: Any,
        kwargs: Any,
        traced: bool = False,
    ) -> Call:
        if _is_profiling() and not traced:
            with torch.profiler.record_function(f"mesh.actor.{self._name}"):
                return self._send(kind, envelope, receivers, args, kwargs, traced=True)
        if (pattern := (len(args), *kwargs)) not in self._fitting:
            check_arguments(self._name, self._signature, args, kwargs)
            self._fitting.add(pattern)
        if self._may_restart and len(receivers.addresses) > 1:
            rejoin_if_restarted(self._shape, receivers)
        call = Call(self._name, receivers.addresses)
        if kind == BROADCAST:
            call.is_broadcast = True
        receivers.send(call, kind, envelope, args, kwargs)
        return call


class ActorMesh(Reshapable):
    """One actor in each process of a mesh. Its endpoints are its attributes.

    It can be passed to other actors, which then call these directly.
    """

    __class_getitem__: Any = classmethod(GenericAlias)

    def __init__(
        self,
        shape: Shape,
        addresses: list[Address],
        signatures: dict[str, inspect.Signature],
        construction: Call | None = None,
        _may_restart: bool = False,
    ) -> None:
        self._shape = shape
        self._addresses = addresses
        self._signatures = signatures
        self._construction = construction
        self._may_restart = _may_restart

    def slice(self, /, **indices: Index) -> ActorMesh:
        """Some of the ranks. A number drops its dimension, and a slice keeps it."""
        shape, addresses = self._shape.select(self._addresses, indices)
        return ActorMesh(shape, addresses, self._signatures, self._construction, self._may_restart)

    def stop(self, reason: str = "") -> Future[None]:
        """End these actors after this process's earlier calls. Their processes live on."""
        call = Call(_STOP, self._addresses)
        envelope = make_envelope(_STOP, self._shape, self._addresses, together=False)
        Receivers(self._addresses).send(call, RUN, envelope, (_stop, reason), {})
        return Reply(client(), call, _stopped, call.size)

    def _reshaped(self, shape: Shape) -> ActorMesh:
        return ActorMesh(
            shape, self._addresses, self._signatures, self._construction, self._may_restart
        )

    @property
    def initialized(self) -> Future[ActorMesh]:
        """Done when every constructor has returned. Awaiting the handle is the same."""
        # A handle from another process has no such call. Its own calls report a failure.
        return Reply(client(), self._construction or Call.finished(), self._constructed)

    def _constructed(self, call: Call) -> ActorMesh:
        call.results()
        return self

    def __await__(self) -> Generator[Any, None, ActorMesh]:
        return object.__getattribute__(self, "initialized").__await__()  # type: ignore[no-any-return]

    def __getattribute__(self, name: str) -> Any:
        """An endpoint may have any name, also that of one of the handle's own methods."""
        state = object.__getattribute__(self, "__dict__")
        if name in state:
            return state[name]
        if name in state["_signatures"]:
            if state["_construction"] is not None:
                state["_construction"].seen = True  # The calls will report a failure.
            found = Endpoint(
                name,
                state["_signatures"][name],
                state["_shape"],
                state["_addresses"],
                state["_may_restart"],
            )
            return state.setdefault(name, found)
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Endpoint:
        raise AttributeError(
            f"the actor {self._addresses[0].name!r} has no endpoint {name!r}, only "
            f"{sorted(self._signatures)}. A method needs @endpoint to be one"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMesh, (self._shape, self._addresses, self._signatures, None, self._may_restart)

    def __repr__(self) -> str:
        return f"ActorMesh({self._addresses[0].name!r}, {self._shape.sizes})"
