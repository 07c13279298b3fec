"""Pickles functions and classes that the receiver cannot import."""

from __future__ import annotations

import io
from collections import ChainMap
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle


def _reduce_code(code: CodeType) -> Any:
    build, arguments = cloudpickle.Pickler.dispatch_table[CodeType](code)
    return _rebuild_code, (build, arguments, code.co_filename)


def _rebuild_code(build: Callable[..., CodeType], arguments: Any, file: str) -> CodeType:
    return build(*arguments).replace(co_filename=file)


_REDUCERS = ChainMap({CodeType: _reduce_code}, cloudpickle.Pickler.dispatch_table)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names that cloudpickle drops, for tracebacks and for mesh's own errors."""

    dispatch_table = _REDUCERS


def dumps(value: object) -> bytes:
    stream = io.BytesIO()
    Pickler(stream).dump(value)
    return stream.getvalue()
