"""Pickles functions and classes that the receiver cannot import."""

from __future__ import annotations

import functools
import io
import sys
from collections import ChainMap
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from mesh._runtime.state import process


def plain_name(name: str) -> str:
    """Drops the number that mesh/_launch/script.py gives to a later definition of the same name."""
    return name.partition("#")[0]


def _announce(set_state: Callable[[Any, Any], Any], name: str, definition: Any, state: Any) -> None:
    set_state(definition, state)
    if isinstance(definition, FunctionType):
        definition.__qualname__ = name
    if process.script.on_arrival is not None:
        process.script.on_arrival(definition, name)


def _reduce_code(code: CodeType) -> Any:
    build, arguments = cloudpickle.Pickler.dispatch_table[CodeType](code)
    return _rebuild_code, (build, arguments, code.co_filename)


def _rebuild_code(build: Callable[..., CodeType], arguments: Any, file: str) -> CodeType:
    return build(*arguments).replace(co_filename=file)


def _reduce_cached(cached: Any) -> Any:
    """A function behind functools.cache pickles by name, which fails for one of the script's."""
    if cached.__module__ != "__main__" and "<locals>" not in cached.__qualname__:
        return cached.__reduce__()
    return _rebuild_cached, (cached.__wrapped__, cached.cache_parameters())


def _rebuild_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


_REDUCERS = ChainMap(
    {CodeType: _reduce_code, type(functools.cache(len)): _reduce_cached},
    cloudpickle.Pickler.dispatch_table,
)


def refuse_dtensor(value: object) -> None:
    dtensors = sys.modules.get("torch.distributed.tensor")  # It is slow to import.
    if dtensors is not None and isinstance(value, dtensors.DTensor):
        raise TypeError(
            "a DTensor cannot be sent to another process, where its shard would be taken for that "
            "process's own. Send its full_tensor() or its to_local()"
        )


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names that cloudpickle drops, for tracebacks and for mesh's own errors."""

    dispatch_table = _REDUCERS

    def reducer_override(self, value: Any) -> Any:
        reduced = cloudpickle.Pickler.reducer_override(self, value)
        # Only a class or a function that goes by value has the sixth item, which sets its state.
        if reduced is NotImplemented or len(reduced) < 6 or value.__module__ != "__main__":
            return reduced
        return self.reduce_definition(value, reduced)

    def reduce_definition(self, definition: Any, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        # cloudpickle rebuilds a nested class as a top-level one.
        is_class = isinstance(definition, type)
        name = plain_name(definition.__name__ if is_class else definition.__qualname__)
        if not name.isidentifier():
            return reduced
        return *reduced[:5], functools.partial(_announce, reduced[5], name)


class ArgumentPickler(Pickler):
    """For what goes to a process that has, or will have, a world of its own."""

    def reducer_override(self, value: Any) -> Any:
        refuse_dtensor(value)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue()
