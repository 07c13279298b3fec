"""A copy of all that changes between two optimizer steps, to undo a step that was not taken.

The optimizers' parameters and moments change only in the step itself, so they are never copied.
"""

from __future__ import annotations

import copy
import operator
from contextlib import suppress
from typing import Any

import torch

from mesh._elastic.states import States
from mesh._train.loader import ShareLoader

_IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None)})
_is_training = operator.attrgetter("training")


def _copy(value: Any) -> Any:
    """As deepcopy, which alone would cost a small model's step several percent."""
    kind = type(value)
    if kind is dict:
        return {k: v if type(v) in _IMMUTABLE else _copy(v) for k, v in value.items()}
    if kind is list or kind is tuple:
        return kind(value if _IMMUTABLE.issuperset(map(type, value)) else map(_copy, value))
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return value if kind in _IMMUTABLE else copy.deepcopy(value)


class Buffers:
    """The models' buffers, such as the statistics that batch norm updates in each forward pass."""

    def __init__(self, states: States) -> None:
        self._places = [
            (part._buffers, name)
            for model in states.models
            for part in model.modules()
            for name, buffer in part._buffers.items()
            if name not in part._non_persistent_buffers_set
            and buffer is not None
            and buffer.layout == torch.strided
            and not torch.nn.parameter.is_lazy(buffer)
        ]
        self._buffers: list[Any] = []
        self._saved: list[torch.Tensor] = []
        self.exist = bool(self._places)

    def save(self) -> None:
        buffers: list[Any] = [table.get(name) for table, name in self._places]
        if self._buffers and all(map(operator.is_, buffers, self._buffers)):
            with suppress(RuntimeError):  # One has been resized in place.
                torch._foreach_copy_(self._saved, buffers)
                return
        self._places = [place for place in self._places if place[0].get(place[1]) is not None]
        buffers = [buffer for buffer in buffers if buffer is not None]
        self._saved = [buffer.detach().clone() for buffer in buffers]
        self._buffers = [] if any(buffer.requires_grad for buffer in buffers) else buffers

    def restore(self) -> None:
        for (table, name), saved in zip(self._places, self._saved, strict=True):
            buffer = table.get(name)
            if buffer is not None and (buffer.shape, buffer.dtype) == (saved.shape, saved.dtype):
                if not torch.equal(buffer, saved):  # An expanded one cannot be written to.
                    buffer.detach().copy_(saved)
            else:
                table[name] = saved.clone()


class Followers:
    """Models that no optimizer steps, such as averaged weights. They may change at any point."""

    def __init__(self, states: States) -> None:
        groups = (group for optimizer in states.optimizers for group in optimizer.param_groups)
        stepped = {id(parameter) for group in groups for parameter in group["params"]}
        self.models = [
            model
            for model in states.models
            if stepped and stepped.isdisjoint(map(id, model.parameters()))
        ]
        self._parameters = [parameter for model in self.models for parameter in model.parameters()]
        self._saved = [parameter.detach().clone() for parameter in self._parameters]
        self._versions = self._read_versions()
        self.exist = bool(self._parameters)

    def save(self) -> None:
        self._copy_if_changed(self._saved, self._parameters)

    def restore(self) -> None:
        self._copy_if_changed(self._parameters, self._saved)

    def _read_versions(self) -> list[int]:
        return [parameter._version for parameter in self._parameters]

    def _copy_if_changed(self, targets: list[Any], sources: list[Any]) -> None:
        if self._read_versions() != self._versions:
            with torch.no_grad():
                torch._foreach_copy_(targets, sources)
            self._versions = self._read_versions()


class Snapshot:
    """The loaders' positions, the models' modes, the optimizers' options, and all other states."""

    def __init__(self, states: States) -> None:
        self._states = states
        self.save()

    def save(self) -> None:
        """This runs at every step, with cold caches, where each Python call counts."""
        states = self._states
        self._positions = list(map(ShareLoader._bookmark, states.loaders))
        self._modes = list(map(_is_training, states.models))
        self._options = []
        for optimizer in states.optimizers:
            for group in optimizer.param_groups:
                self._options.append((group, options := group.copy()))
                if type(options.get("lr")) not in _IMMUTABLE:  # Schedulers change it in place.
                    options["lr"] = _copy(options["lr"])
        self._others = []
        for other in states.others:
            # torch's own schedulers make a new dict, and never change a value of it in place.
            is_copy = type(other).__module__ == "torch.optim.lr_scheduler"
            self._others.append(other.state_dict() if is_copy else _copy(other.state_dict()))

    def restore_modes(self) -> None:
        """The ranks may have changed between the user's eval() and train()."""
        for model, was_training in zip(self._states.models, self._modes, strict=True):
            if model.training != was_training:
                model.train(was_training)

    def restore(self) -> None:
        states = self._states
        for loader, bookmark in zip(states.loaders, self._positions, strict=True):
            loader._return_to(bookmark)
        for other, saved in zip(states.others, self._others, strict=True):
            other.load_state_dict(_copy(saved))
        for group, options in self._options:
            group.update({name: _copy(options[name]) for name in options.keys() - {"params"}})
