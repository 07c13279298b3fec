"""Notices parameters that are put into a distributed model later.

Without this, a backward pass that reaches only such parameters, as with a new head on a frozen
body, would not sync at all. It uses torch's registration hooks, and only ever looks.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.utils.hooks import RemovableHandle


class Watcher(Protocol):
    def watch(self, parameter: torch.Tensor) -> None: ...


_watchers: weakref.WeakKeyDictionary[nn.Module, set[Watcher]] = weakref.WeakKeyDictionary()
_hooks: list[RemovableHandle] = []


def follow(watcher: Watcher, parts: Iterable[nn.Module]) -> None:
    if not _hooks:
        _hooks.append(modules.register_module_parameter_registration_hook(_on_parameter))
        _hooks.append(modules.register_module_module_registration_hook(_on_module))
    for part in parts:
        _watchers.setdefault(part, set()).add(watcher)


def forget(watcher: Watcher) -> None:
    for watchers in _watchers.values():
        watchers.discard(watcher)


def _watchers_of(owner: nn.Module) -> list[Watcher]:
    try:
        return list(_watchers.get(owner, ()))
    except (TypeError, AttributeError):  # Its own __hash__ fails, so it is no part of our models.
        return []


def _on_parameter(owner: nn.Module, name: str, parameter: torch.Tensor | None) -> None:
    if parameter is not None and parameter.is_leaf:
        for watcher in _watchers_of(owner):
            watcher.watch(parameter)


def _on_module(owner: nn.Module, name: str, part: nn.Module | None) -> None:
    if part is None:
        return
    for watcher in _watchers_of(owner):
        follow(watcher, part.modules())
        for parameter in part.parameters():
            watcher.watch(parameter)
