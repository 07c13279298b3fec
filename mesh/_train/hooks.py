"""The hooks through which a distributed model's parameters report their gradients."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from mesh._train.backward import add_first_hook, has_hook


class GradientHooks:
    def __init__(
        self,
        on_gradient: Callable[[int | None, torch.Tensor], None],
        on_freed: Callable[[str], None],
    ) -> None:
        """`on_gradient` gets the parameter's index, and `on_freed` its name."""
        self._on_gradient = on_gradient
        self._on_freed = on_freed
        self._hooks: dict[int, tuple[weakref.ref[torch.Tensor], RemovableHandle]] = {}

    def add(self, parameter: torch.Tensor, index: int | None = None, name: str = "") -> None:
        """A parameter that the members have not yet agreed on has no index."""
        if self.covers(parameter) or not _can_have_gradient(parameter):
            return
        # A frozen parameter gets its hook now, in case it is unfrozen later.
        trainable = parameter.requires_grad
        parameter.requires_grad_(True)
        handle = add_first_hook(parameter, functools.partial(self._on_gradient, index))
        parameter.requires_grad_(trainable)
        on_freed = (lambda _: self._on_freed(name)) if name else None
        self._hooks[id(parameter)] = weakref.ref(parameter, on_freed), handle

    def covers(self, parameter: torch.Tensor) -> bool:
        hook = self._hooks.get(id(parameter))
        return hook is not None and hook[0]() is parameter and has_hook(parameter, hook[1])

    def missing_from(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        return [p for p in parameters if not self.covers(p) and p.grad is not None]

    def remove_all(self) -> None:
        for _, handle in self._hooks.values():
            handle.remove()
        self._hooks.clear()


def _can_have_gradient(parameter: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(parameter) or not parameter.is_leaf:
        return False
    differentiable = parameter.is_floating_point() or parameter.is_complex()
    return differentiable and (parameter.requires_grad or not parameter.is_inference())
