"""Pickles functions and classes that the receiver cannot import."""

from __future__ import annotations

import functools
import io
from collections import ChainMap
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

# Called with each class and top-level function of the script that this process unpickles, and its
# name. mesh/_script.py sets it.
on_arrival: Callable[[Any, str], None] | None = None


def plain_name(name: str) -> str:
    """Drops the number that mesh/_script.py gives to a later definition of the same name."""
    return name.partition("#")[0]


def _announce(set_state: Callable[[Any, Any], Any], name: str, definition: Any, state: Any) -> None:
    set_state(definition, state)
    if isinstance(definition, FunctionType):
        definition.__qualname__ = name
    if on_arrival is not None:
        on_arrival(definition, name)


def _reduce_code(code: CodeType) -> Any:
    build, arguments = cloudpickle.Pickler.dispatch_table[CodeType](code)
    return _rebuild_code, (build, arguments, code.co_filename)


def _rebuild_code(build: Callable[..., CodeType], arguments: Any, file: str) -> CodeType:
    return build(*arguments).replace(co_filename=file)


_REDUCERS = ChainMap({CodeType: _reduce_code}, cloudpickle.Pickler.dispatch_table)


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


def dumps(value: object) -> bytes:
    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue()
