"""The objects that elastic() was given, and those that it must refuse."""

from __future__ import annotations

import gc
import hashlib
import sys
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.distributed.algorithms.join import Joinable
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mesh._runtime.state import process
from mesh._train.inventory import Inventory
from mesh._train.loader import ShareLoader
from mesh._train.subclasses import is_dtensor


class States:
    def __init__(self, states: Sequence[Any]) -> None:
        for state in states:
            _require_state(state)
        self.all = list({id(state): state for state in states}.values())
        self.models = [state for state in self.all if isinstance(state, nn.Module)]
        self.optimizers = [state for state in self.all if isinstance(state, Optimizer)]
        self.loaders = [state for state in self.all if isinstance(state, ShareLoader)]
        self.others = [
            state
            for state in self.all
            if not isinstance(state, (nn.Module, Optimizer, ShareLoader))
        ]
        for model in self.models:
            _require_replicated_model(model)
        for optimizer in self.optimizers:
            _require_replicated_optimizer(optimizer)
        if any(not loader._shares.spans_world for loader in self.loaders):
            raise ValueError(_ON_A_GROUP.format("loader"))
        gc.collect()  # A model that is garbage must be gone on all ranks alike.
        training = process.training
        self.distributed = [m for m in training.models if m not in training.models_on_groups]

    def describe(self) -> dict[str, Any]:
        """What must be equal on all ranks."""
        shapes = [
            (name, tuple(tensor.shape), tensor.dtype)
            for model in (*self.models, *self.distributed)
            for name, tensor in model.named_parameters()
        ]
        return {
            "the list of states": [type(state).__name__ for state in self.all],
            "what the loaders were given": [_describe_loader(loader) for loader in self.loaders],
            "the number of distributed models": len(self.distributed),
            "the digest of the parameters' names, shapes and dtypes": hashlib.sha256(
                repr(shapes).encode()
            ).hexdigest()[:16],
        }

    def clear_gradients(self) -> None:
        for model in (*self.models, *self.distributed):
            model.zero_grad()
        for optimizer in self.optimizers:
            optimizer.zero_grad()


_ON_A_GROUP = (
    "elastic() cannot take a {} that was made with group=, because a group does not outlast a "
    "change of ranks. Make it for the whole world"
)


def _describe_loader(loader: ShareLoader) -> dict[str, Any]:
    terms = loader._terms()
    return {name: terms[name] for name in terms if name != "world_size" and terms[name] is not None}


def _require_state(state: Any) -> None:
    if not (hasattr(state, "state_dict") and hasattr(state, "load_state_dict")):
        raise TypeError(
            "after 'train', elastic() takes objects with state_dict() and load_state_dict(), and "
            f"{type(state).__name__} is none"
        )


def _refuse_sharded(what: str) -> ValueError:
    return ValueError(
        f"elastic() cannot recover {what}: a part of that state lives on one rank only, and would "
        "be lost with it. Keep a whole copy on each rank with mesh.distribute, or restart from "
        "checkpoints with `mesh run --max-restarts` outside elastic()"
    )


def _require_replicated_model(model: nn.Module) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for part in model.modules():
        if fsdp and isinstance(part, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)):
            raise _refuse_sharded("a model that is sharded by FSDP")
        if isinstance(part, DistributedDataParallel):
            raise ValueError(
                "elastic() cannot take a DistributedDataParallel, whose process group does not "
                "outlast a change of ranks. Use mesh.distribute, or pass the model itself and wrap "
                "it inside 'train'"
            )
        if part in process.training.models_on_groups:
            raise ValueError(_ON_A_GROUP.format("model"))
    if any(map(is_dtensor, (*model.parameters(), *model.buffers()))):
        raise _refuse_sharded("a model that is sharded into DTensors, as by tensor parallelism")
    if Inventory(model).contents(set()).ignored:
        raise _refuse_sharded(
            "a model with parameters or buffers that are marked for DDP to ignore"
        )


def _require_replicated_optimizer(optimizer: Optimizer) -> None:
    if isinstance(optimizer, Joinable):
        raise _refuse_sharded(f"a {type(optimizer).__name__} (ZeRO), which is sharded")
    if any(is_dtensor(p) for group in optimizer.param_groups for p in group["params"]):
        raise _refuse_sharded("an optimizer of parameters that are sharded, as by FSDP")
