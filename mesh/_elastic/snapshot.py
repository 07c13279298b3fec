"""A copy of all that changes between two optimizer steps, to undo a step that was not taken.

Parameters and the optimizers' moments change only in the step itself, so they are never copied.
"""

from __future__ import annotations

import copy
from typing import Any

import torch

from mesh._elastic.states import States

_IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None)})


def _copy(value: Any) -> Any:
    """As deepcopy, which alone would cost a small model's step several percent."""
    kind = type(value)
    if kind is dict:
        return {k: v if type(v) in _IMMUTABLE else _copy(v) for k, v in value.items()}
    if kind is list or kind is tuple:
        is_flat = _IMMUTABLE.issuperset(map(type, value))
        return kind(value if is_flat else map(_copy, value))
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
        self._saved: list[torch.Tensor] = []
        self._forms: list[object] = []

    def save(self) -> None:
        if not self._places:
            return
        self._places = [place for place in self._places if place[0].get(place[1]) is not None]
        buffers: list[Any] = [table[name] for table, name in self._places]
        forms: list[object] = [(buffer.shape, buffer.dtype) for buffer in buffers]
        with torch.no_grad():
            if buffers and forms == self._forms:
                torch._foreach_copy_(self._saved, buffers)
            else:
                self._saved, self._forms = [buffer.clone() for buffer in buffers], forms

    def restore(self) -> None:
        for (table, name), saved in zip(self._places, self._saved, strict=True):
            buffer = table.get(name)
            if buffer is not None and (buffer.shape, buffer.dtype) == (saved.shape, saved.dtype):
                if not torch.equal(buffer, saved):  # An expanded one cannot be written to.
                    buffer.detach().copy_(saved)
            else:
                table[name] = saved.clone()


class Snapshot:
    """The loaders' positions, the optimizers' options such as the rate, and all other states."""

    def __init__(self, states: States) -> None:
        self._states = states
        self._positions = [loader._bookmark() for loader in states.loaders]
        self._options = [
            [_copy({**group, "params": None}) for group in optimizer.param_groups]
            for optimizer in states.optimizers
        ]
        self._others = [_copy(other.state_dict()) for other in states.others]

    def unchanged(self) -> list[Any]:
        """Those of the other states that look as they did. This only decides on a warning."""
        pairs = zip(self._states.others, self._others, strict=True)
        return [
            other for other, saved in pairs if saved and repr(other.state_dict()) == repr(saved)
        ]

    def restore(self) -> None:
        states = self._states
        for loader, bookmark in zip(states.loaders, self._positions, strict=True):
            loader._return_to(bookmark)
        for other, saved in zip(states.others, self._others, strict=True):
            other.load_state_dict(_copy(saved))
        for optimizer, groups in zip(states.optimizers, self._options, strict=True):
            for group, options in zip(optimizer.param_groups, groups, strict=False):
                group.update(_copy(options) | {"params": group["params"]})
