"""What an actor's own code uses."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from mesh.actor._shape import Point
from mesh.actor._state import state

Method = TypeVar("Method", bound=Callable[..., Any])

point_of_call: ContextVar[Point] = ContextVar("point_of_call")


class Actor:
    """The base of classes that run in the processes of a mesh."""


def endpoint(method: Method) -> Method:
    """Lets handles call this `def` or `async def`. An actor runs such calls one at a time."""
    return _mark(method, concurrent=False)


def concurrent_endpoint(method: Method) -> Method:
    """As `endpoint`, but the actor goes on to its next call meanwhile. A `def` gets a thread."""
    return _mark(method, concurrent=True)


def current_rank() -> Point:
    """This actor's place in the mesh, or the slice of it, that the running call was made on."""
    return point_of_call.get(state.point)


def current_size() -> dict[str, int]:
    """The dimensions of that mesh."""
    return current_rank().sizes


def is_concurrent(method: Any) -> bool:
    return bool(method._mesh_concurrent)


def endpoints_of(cls: type) -> dict[str, Any]:
    members = {name: inspect.getattr_static(cls, name) for name in dir(cls)}
    return {
        name: member
        for name, member in members.items()
        if inspect.isfunction(member) and hasattr(member, "_mesh_concurrent")
    }


class _Default:
    def __repr__(self) -> str:
        return "..."


def bare_signature(method: Callable[..., Any]) -> inspect.Signature:
    """Leaves out annotations and the values of defaults, so that it can always be pickled."""
    return inspect.Signature(
        [
            p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else _Default())
            for p in inspect.signature(method, follow_wrapped=False).parameters.values()
        ]
    )


def _mark(method: Method, concurrent: bool) -> Method:
    if not inspect.isfunction(method):
        raise TypeError(f"an endpoint must be a def or an async def, not {type(method).__name__}")
    method._mesh_concurrent = concurrent  # type: ignore[attr-defined]
    return method
