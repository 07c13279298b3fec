"""Handles of actors, and the ways of calling them."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Generator, Iterator
from typing import Any

import torch

from mesh.actor._future import Future
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.client import client
from mesh.actor._rpc.messages import BROADCAST, CALL, make_envelope
from mesh.actor._rpc.replies import Reply, await_room, check_arguments, write_arguments
from mesh.actor._shape import Index, Shape, Shaped, ValueMesh

_is_profiling = torch._C._autograd._profiler_enabled


def _only_result(call: Call) -> Any:
    return call.result(0)


def _nth_result(place: int, call: Call) -> Any:
    return call.result(list(call.answers)[place])


class Endpoint:
    """One method, on all ranks of a handle. A call leaves at once, with a copy of its arguments."""

    def __init__(
        self, name: str, signature: inspect.Signature, shape: Shape, addresses: list[Address]
    ) -> None:
        self._name = name
        self._signature = signature
        self._shape = shape
        self._addresses = addresses
        self._names = [address.socket_name for address in addresses]
        self._to_all = make_envelope(name, shape, addresses, together=True)
        self._to_one = make_envelope(name, shape, addresses, together=False)
        self._fitting: set[tuple[Any, ...]] = set()  # These patterns of arguments were checked.
        self._turns = itertools.count()

    def call(self, /, *args: Any, **kwargs: Any) -> Future[ValueMesh[Any]]:
        """Call every rank. The future fails as soon as any does."""
        call = self._send(CALL, self._to_all, self._addresses, args, kwargs)
        return Reply(client(), call, self._all_results)

    def call_one(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Call the only rank."""
        if len(self._addresses) != 1:
            raise ValueError(
                f"call_one needs a mesh of one actor, but this one has {self._shape.sizes}. "
                "Use call or choose, or slice it first"
            )
        call = self._send(CALL, self._to_one, self._addresses, args, kwargs)
        return Reply(client(), call, _only_result)

    def choose(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Call the living rank that has the fewest unanswered calls of this process."""
        calls = client()
        calls.rpc.spin(lambda: True, 0)  # The replies that have come no longer count.
        first = next(self._turns) % len(self._addresses)
        chosen = min(self._addresses[first:] + self._addresses[:first], key=calls.load_of)
        return Reply(calls, self._send(CALL, self._to_one, [chosen], args, kwargs), _only_result)

    def broadcast(self, /, *args: Any, **kwargs: Any) -> None:
        """Call every rank, for no result. A failure is printed."""
        self._send(BROADCAST, self._to_all, self._addresses, args, kwargs)

    def stream(self, /, *args: Any, **kwargs: Any) -> Iterator[Future[Any]]:
        """Call every rank. The first future is that of the first reply to arrive, and so on."""
        call = self._send(CALL, self._to_all, self._addresses, args, kwargs)
        return (
            Reply(client(), call, functools.partial(_nth_result, place), place + 1)
            for place in range(len(self._addresses))
        )

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            f"an endpoint runs in other processes: use {self._name}.call(...), or call_one, "
            "choose, broadcast or stream"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (self._name, self._signature, self._shape, self._addresses)

    def _all_results(self, call: Call) -> ValueMesh[Any]:
        return ValueMesh(self._shape, call.results())

    def _send(
        self,
        kind: int,
        envelope: bytes,
        addresses: list[Address],
        args: Any,
        kwargs: Any,
        traced: bool = False,
    ) -> Call:
        if _is_profiling() and not traced:
            with torch.profiler.record_function(f"mesh.actor.{self._name}"):
                return self._send(kind, envelope, addresses, args, kwargs, traced=True)
        if (pattern := (len(args), *kwargs)) not in self._fitting:
            check_arguments(self._name, self._signature, args, kwargs)
            self._fitting.add(pattern)
        body = write_arguments(self._name, envelope, args, kwargs)
        call = Call(self._name, addresses)
        if kind == BROADCAST:
            call.is_broadcast = True
        names = self._names if addresses is self._addresses else [addresses[0].socket_name]
        if client().rpc.send(call, names, False, kind, envelope, *body):
            await_room(call)
        return call


class ActorMesh(Shaped):
    """One actor in each process of a mesh. Its endpoints are its attributes.

    It can be passed to other actors, which then call these directly.
    """

    def __init__(
        self,
        shape: Shape,
        addresses: list[Address],
        signatures: dict[str, inspect.Signature],
        construction: Call | None = None,
    ) -> None:
        self._shape = shape
        self._addresses = addresses
        self._signatures = signatures
        self._construction = construction

    def slice(self, /, **indices: Index) -> ActorMesh:
        """Some of the ranks. A number drops its dimension, and a slice keeps it."""
        shape, addresses = self._shape.select(self._addresses, indices)
        return ActorMesh(shape, addresses, self._signatures, self._construction)

    @property
    def initialized(self) -> Future[ActorMesh]:
        """Done when every constructor has returned. Awaiting the handle is the same."""
        call = self._construction
        if call is None:  # The handle has come from another process. Its calls report failures.
            call = Call("__init__", [])
            call.done = True
        return Reply(client(), call, self._constructed)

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
            found = Endpoint(name, state["_signatures"][name], state["_shape"], state["_addresses"])
            return state.setdefault(name, found)
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Endpoint:
        raise AttributeError(
            f"the actor {self._addresses[0].name!r} has no endpoint {name!r}, only "
            f"{sorted(self._signatures)}. A method needs @endpoint to be one"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMesh, (self._shape, self._addresses, self._signatures)

    def __repr__(self) -> str:
        return f"ActorMesh({self._addresses[0].name!r}, {self._shape.sizes})"
