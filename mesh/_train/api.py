"""distribute, no_sync and join."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from mesh._runtime.devices import Device, resolve_device
from mesh._runtime.ranks import get_world_size
from mesh._runtime.state import process
from mesh._runtime.world import require_initialized
from mesh._train.inputs import move_inputs_of

if TYPE_CHECKING:
    from mesh._train.sync import Sync

Model = TypeVar("Model", bound=nn.Module)


def distribute(
    model: Model, *, device: Device = None, group: dist.ProcessGroup | None = None
) -> Model:
    """Keep this model the same on every rank of the group, and return it.

    Parameters and buffers start as those of the group's first rank. After each backward(), every
    .grad is the mean over the ranks. The model stays where it is unless `device` is given.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"'model' must be a torch.nn.Module, not {type(model).__name__}")
    target = None if device is None else resolve_device(device)
    require_initialized("distribute")
    if get_world_size(group) < 0:
        raise ValueError("this rank is not in the group; only its members call distribute")
    if target is not None:
        model.to(target)
    if group is None or group is dist.group.WORLD:
        process.training.models_on_groups.discard(model)
    else:
        process.training.models_on_groups.add(model)
    attach(model, 0, group)
    # Where there are only CPUs, a forward pass should not pay for a hook.
    if target is not None or torch.accelerator.is_available():
        move_inputs_of(model)
    return model


def attach(model: nn.Module, source: int, group: dist.ProcessGroup | None = None) -> None:
    """Syncs the model in the present world from now on. A replacement has no world yet."""
    if earlier := process.training.models.pop(model, None):
        earlier.detach()
    sync = None
    if process.session is not None and get_world_size(group) > 1:
        from mesh._train.sync import Sync

        members = process.session.communicator(group)
        assert members is not None
        sync = Sync(model, process.session, members, source)
    process.training.models[model] = sync


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """In this block backward() only accumulates. The next one outside it averages the sum."""
    syncs = _syncs_within(model, "no_sync")
    for sync in syncs:
        sync.paused += 1
    try:
        yield
    finally:
        for sync in syncs:
            sync.paused -= 1


def join(*participants: Any) -> AbstractContextManager[None]:
    """In this block ranks may run different numbers of steps, averaging over those still stepping.

    Takes distributed models, and optimizers, schedulers or anything else with a state_dict. At the
    end of the block they are equal on all ranks.
    """
    models = [item for item in participants if isinstance(item, nn.Module)]
    states = [item for item in participants if not isinstance(item, nn.Module)]
    if not models:
        raise ValueError("join needs at least one model that was passed to distribute")
    for item in states:
        if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise TypeError(
                f"join takes models, optimizers and schedulers, not {type(item).__name__}"
            )
    syncs = list(dict.fromkeys(sync for model in models for sync in _syncs_within(model, "join")))
    if not syncs:
        return nullcontext()
    from mesh._train.join import Join

    return Join(syncs, states)


def _syncs_within(model: nn.Module, call: str) -> list[Sync]:
    """The model may be a wrapper, such as torch.compile's, around what was distributed."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{call} takes a torch.nn.Module, not {type(model).__name__}")
    found = (
        [process.training.models[model]]
        if model in process.training.models
        else [
            process.training.models[part]
            for part in model.modules()
            if part in process.training.models
        ]
    )
    if not found:
        raise ValueError(
            f"{call} needs a model that was passed to distribute; a copy of one is not"
        )
    return [sync for sync in found if sync is not None]
