"""Notices what would let replicas drift apart without any gradient hook firing.

A new head on a frozen body is the usual case: backward reaches no parameter that distribute() saw.
This uses torch's global hooks for observers, and only ever looks.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mesh._runtime.state import process


class Watcher(Protocol):
    def watch(self, parameter: torch.Tensor) -> None: ...
    def before_optimizer_step(
        self, optimizer: torch.optim.Optimizer, has_closure: bool
    ) -> None: ...


def follow(watcher: Watcher, parts: Iterable[nn.Module]) -> None:
    if not (hooks := process.training.global_hooks):
        hooks.append(modules.register_module_parameter_registration_hook(_on_parameter))
        hooks.append(modules.register_module_module_registration_hook(_on_module))
        hooks.append(register_optimizer_step_pre_hook(_on_step))
    process.training.watchers[:] = [
        *(known for known in process.training.watchers if known() not in (None, watcher)),
        weakref.ref(watcher),
    ]
    for part in parts:
        process.training.watchers_by_module.setdefault(part, set()).add(watcher)


def forget(watcher: Watcher) -> None:
    process.training.watchers[:] = [
        known for known in process.training.watchers if known() is not watcher
    ]
    for watchers in process.training.watchers_by_module.values():
        watchers.discard(watcher)


def _watchers_of(owner: nn.Module) -> list[Watcher]:
    try:
        return list(process.training.watchers_by_module.get(owner, ()))
    except (TypeError, AttributeError):  # Its own __hash__ fails, so it is no part of our models.
        return []


def _on_parameter(owner: nn.Module, name: str, parameter: torch.Tensor | None) -> None:
    if not torch.compiler.is_compiling() and parameter is not None and parameter.is_leaf:
        for watcher in _watchers_of(owner):
            watcher.watch(parameter)


def _on_module(owner: nn.Module, name: str, part: nn.Module | None) -> None:
    # Dynamo also traces this while it builds a module of its own, and must not look at that one.
    if torch.compiler.is_compiling() or part is None:
        return
    for watcher in _watchers_of(owner):
        follow(watcher, part.modules())
        for parameter in part.parameters():
            watcher.watch(parameter)


def closure_of(args: Any, kwargs: Any) -> Any:
    """From what a hook is told of a call of step(). The optimizer itself comes first in `args`."""
    return args[1] if len(args) > 1 else kwargs.get("closure")


def _on_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():
        return
    has_closure = closure_of(args, kwargs) is not None
    for reference in process.training.watchers:
        if (watcher := reference()) is not None:
            watcher.before_optimizer_step(optimizer, has_closure)
