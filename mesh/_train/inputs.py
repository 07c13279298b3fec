"""Moves the inputs of a distributed model to its device."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from collections import OrderedDict
from collections.abc import MutableMapping
from typing import Any, cast

import torch
from torch import nn


def move(value: Any, device: torch.device) -> Any:
    """The value with its tensors on the device. What needs no change is returned as it is."""
    if isinstance(value, (torch.Tensor, nn.utils.rnn.PackedSequence)):
        return cast(Any, value).to(device)
    if isinstance(value, (list, tuple)):
        items = [move(item, device) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        parts, assign = dict(value), type(value).__setitem__
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        assign = object.__setattr__  # Frozen ones too.
    else:
        return value
    moved = {key: move(old, device) for key, old in parts.items()}
    if all(moved[key] is parts[key] for key in parts):
        return value
    value = copy.copy(value)
    for key, new in moved.items():
        assign(value, key, new)
    return value


def move_inputs_of(model: nn.Module) -> None:
    if (
        isinstance(model, torch.jit.ScriptModule)
        or _move_inputs in model._forward_pre_hooks.values()
    ):
        return
    hooks: Any = model._forward_pre_hooks
    hooks.__reduce_ex__ = functools.partial(_reduce_without_our_hook, hooks)
    model.register_forward_pre_hook(_move_inputs, prepend=True, with_kwargs=True)


def _move_inputs(model: nn.Module, args: Any, kwargs: Any) -> Any:
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return None if first is None else move((args, kwargs), first.device)


def _reduce_without_our_hook(hooks: dict[int, Any], protocol: int) -> Any:
    """A copy or a pickle of the model is a plain one, which loads without mesh."""
    return OrderedDict, ([item for item in hooks.items() if item[1] is not _move_inputs],)
