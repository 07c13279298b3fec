"""What an actor's own code uses."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar, overload

from mesh.actor._shape import Point
from mesh.actor._state import state

if TYPE_CHECKING:
    from mesh.actor._rpc.request import Envelope, Key

Method = TypeVar("Method", bound=Callable[..., Any])

# This has the call's envelope, and its caller's token and number.
running_call: ContextVar[tuple[Envelope, Key] | None] = ContextVar("running_call", default=None)


class Actor:
    """The base of classes that run in the processes of a mesh.

    A subclass may define __cleanup__(self, exc) and __supervise__(self, failure).
    """

    @functools.cached_property
    def logger(self) -> logging.Logger:
        """The logger that has the name of the actor's class."""
        return logging.getLogger(type(self).__name__)


@overload
def endpoint(method: Method, *, explicit_response_port: bool = False) -> Method: ...
@overload
def endpoint(*, explicit_response_port: bool = False) -> Callable[[Method], Method]: ...
def endpoint(method: Any = None, *, explicit_response_port: bool = False) -> Any:
    """Lets handles call this `def` or `async def`. An actor runs such calls one at a time.

    With `explicit_response_port`, its first argument is a Port, through which it answers.
    """
    return _mark(method, False, explicit_response_port)


@overload
def concurrent_endpoint(method: Method, *, explicit_response_port: bool = False) -> Method: ...
@overload
def concurrent_endpoint(*, explicit_response_port: bool = False) -> Callable[[Method], Method]: ...
def concurrent_endpoint(method: Any = None, *, explicit_response_port: bool = False) -> Any:
    """As `endpoint`, but the actor goes on to its next call meanwhile. A `def` gets a thread."""
    return _mark(method, True, explicit_response_port)


def current_rank() -> Point:
    """This actor's place in the mesh, or the slice of it, that the running call was made on."""
    call = running_call.get()
    return state.point if call is None else call[0].point


def current_size() -> dict[str, int]:
    """The dimensions of that mesh."""
    return current_rank().sizes


def options_of(method: Any) -> tuple[bool, bool]:
    """Whether the endpoint is concurrent, and whether it answers through a port."""
    options: tuple[bool, bool] = method._mesh_endpoint
    return options


def endpoints_of(cls: type) -> dict[str, Any]:
    members = {name: inspect.getattr_static(cls, name) for name in dir(cls)}
    return {
        name: member
        for name, member in members.items()
        if inspect.isfunction(member) and hasattr(member, "_mesh_endpoint")
    }


class _Default:
    def __repr__(self) -> str:
        return "..."


def bare_signature(method: Callable[..., Any]) -> inspect.Signature:
    """Leaves out annotations and the values of defaults, so that it can always be pickled."""
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else _Default())
        for p in inspect.signature(method, follow_wrapped=False).parameters.values()
    ]
    has_port = getattr(method, "_mesh_endpoint", (False, False))[1]
    if has_port and len(parameters) > 1 and parameters[1].kind < inspect.Parameter.VAR_POSITIONAL:
        del parameters[1]
    return inspect.Signature(parameters)


def _mark(method: Any, concurrent: bool, has_port: bool) -> Any:
    if method is None:
        return lambda given: _mark(given, concurrent, has_port)
    if not inspect.isfunction(method):
        raise TypeError(f"an endpoint must be a def or an async def, not {type(method).__name__}")
    method._mesh_endpoint = (concurrent, has_port)  # type: ignore[attr-defined]
    return method
