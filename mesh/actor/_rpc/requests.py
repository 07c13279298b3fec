"""Calls that mesh itself makes, to the agents of other processes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from mesh._errors import MeshError
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.client import client
from mesh.actor._rpc.messages import BROADCAST, CALL, make_envelope
from mesh.actor._rpc.replies import Reply, await_room, only_result, write_arguments
from mesh.actor._shape import Shape


def send(kind: int, method: str, addresses: Sequence[Address], args: tuple[Any, ...]) -> Call:
    """Calls actors of any meshes. They share no cancel scope."""
    envelope = make_envelope(method, Shape((), ()), [], together=False)
    is_remote = any(address.gateway for address in addresses)
    call = Call(method, addresses)
    call.is_broadcast = kind == BROADCAST
    body = write_arguments(method, envelope, args, {}, is_remote)
    if client().send(call, kind, envelope, body) and call.is_broadcast:
        await_room(call)
    return call


def ask(method: str, address: Address, *args: Any) -> Reply[Any]:
    """Calls an endpoint of the agent of that actor's process."""
    return Reply(client(), send(CALL, method, [address.agent], args), only_result)


def run_in(address: Address, function: Callable[..., Any], *args: Any) -> Reply[Any]:
    """Has that actor's agent run a function of mesh's, which must not block."""
    return ask("run", address, function, *args)


def run_in_thread(address: Address, function: Callable[..., Any], *args: Any) -> Reply[Any]:
    """The same for a function that may block."""
    return ask("run_in_thread", address, function, *args)


def run_in_all(
    addresses: Sequence[Address], function: Callable[..., Any], *args: Any
) -> Reply[list[Any]]:
    """As run_in(). The result is None for a process that has died."""
    call = send(CALL, "run", [address.agent for address in addresses], (function, *args))
    return Reply(client(), call, Call.results_of_the_living, call.size)


def tell_all(addresses: Sequence[Address], function: Callable[..., Any], *args: Any) -> None:
    """As run_in_all(), for tidying up, whose failure is of no interest."""
    with suppress(MeshError):
        run_in_all(addresses, function, *args)
