"""Gives every rank the states of one.

The source may die at any moment, and then a receiver's own states are the best that is left. So
nothing is loaded until everything has come. A received tensor that equals the rank's own is dropped
at once, and a survivor that has taken the same steps therefore needs no memory for a second copy.
"""

from __future__ import annotations

import io
import pickle
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import nn
from torch.optim import Optimizer

from mesh import _gpu
from mesh._native import C
from mesh._runtime import collectives, object_collectives
from mesh._runtime.devices import own_gpu


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_on_gpu: bool


class _Outline(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a state_dict without its dense tensors, which it lists."""

    def __init__(self, state: Any) -> None:
        super().__init__(file := io.BytesIO())
        self.tensors: list[torch.Tensor] = []
        self.dump(state)
        self.pickled = file.getvalue()
        self.forms = [_Form(tuple(t.shape), t.dtype, _gpu.is_gpu(t.device)) for t in self.tensors]

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_quantized:
            return None
        self.tensors.append(value.detach())
        return len(self.tensors) - 1


class _Filler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, index: int) -> torch.Tensor:
        return self._tensors[index]


def copy_states(holders: list[Any], world: C.Communicator, source: int) -> None:
    if world.size == 1:
        return
    received = [_broadcast(holder, world, source) for holder in holders]
    if world.me != source:
        for holder, state in zip(holders, received, strict=True):
            holder.load_state_dict(state)
            if isinstance(holder, Optimizer):
                _undo_casts(holder, state)


def _broadcast(holder: Any, world: C.Communicator, source: int) -> Any:
    own = _Outline(holder.state_dict())
    box: list[Any] = [own.pickled, own.forms]
    object_collectives.broadcast_object_list(box, group=world, group_src=source)
    pickled, forms = box
    if world.me == source:
        for tensor in own.tensors:
            collectives.broadcast(_bytes_of(tensor), group=world, group_src=source)
        return None
    # These two put what they load on the right device themselves.
    places_tensors = isinstance(holder, (nn.Module, Optimizer))
    may_keep = places_tensors and forms == own.forms
    tensors = []
    for index, form in enumerate(forms):
        tensor = torch.empty(form.shape, dtype=form.dtype, device="cpu")
        collectives.broadcast(_bytes_of(tensor), group=world, group_src=source)
        if may_keep and torch.equal(_bytes_of(tensor), _bytes_of(own.tensors[index])):
            tensor = own.tensors[index]
        elif form.is_on_gpu and not places_tensors:
            tensor = tensor.to(own_gpu())
        tensors.append(tensor)
    return _Filler(pickled, tensors).load()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """This shares the memory of a contiguous tensor on the CPU."""
    plain = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8)


def _undo_casts(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """torch casts what it loads to the parameter's dtype, while the source keeps its precision."""
    for saved, group in zip(state.get("param_groups", ()), optimizer.param_groups, strict=False):
        for index, parameter in zip(saved["params"], group["params"], strict=True):
            loaded = optimizer.state.get(parameter, {})
            for name, value in state["state"].get(index, {}).items():
                if isinstance(value, torch.Tensor) and isinstance(loaded.get(name), torch.Tensor):
                    loaded[name] = _like(value, loaded[name], parameter)


def _like(value: torch.Tensor, loaded: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """Fused optimizers also expect a moment to have its parameter's memory format."""
    if value.shape == parameter.shape and value.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return loaded if loaded.dtype == value.dtype else value.to(loaded.device)
