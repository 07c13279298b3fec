"""Calls a function once the program has imported a module that is too slow to import for it.

startup/sitecustomize.py loads this file by path, so it imports nothing else of mesh.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], object]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    """Lets the other finders find the module, and wraps its loader for that one import."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name: str | None = name
        self._action = action

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self.name:
            return None
        self.name = None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.name = name
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._finish)  # type: ignore[assignment]
        return spec

    def _finish(self) -> None:
        self.name = None  # Another thread may be going through the list, so this one stays in it.
        self._action()


class _Loader:
    def __init__(self, real: Any, finish: Callable[[], None]) -> None:
        self._real = real
        self._finish = finish

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        self._finish()
