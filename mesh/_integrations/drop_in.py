"""Puts mesh in Gloo's place for CPU tensors. Only here does mesh patch torch, and only on request.

torch makes every group in one function. The patch changes the backend that this is asked for, and
then puts the program's own name back into torch's table, where get_backend() reads it.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mesh._runtime import c10d, world
from mesh._runtime.state import process


def variables() -> dict[str, str]:
    """With these, a Python program gets the drop-in mode without importing mesh."""
    path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH", "")]
    return {"MESH_DROP_IN": "1", "PYTHONPATH": os.pathsep.join(filter(None, path))}


def install() -> None:
    c10d.wrap("_new_process_group_helper", _redirecting)
    c10d.wrap("_set_pg_timeout", _setting_any_timeout)


def choose_backend(asked: str) -> str:
    """The backend string that has mesh where `asked` has Gloo for the CPU, or is the default."""
    backends = c10d.backends_by_device(asked)
    if backends.get("cpu") != "gloo" and asked != dist.Backend.UNDEFINED:
        return asked
    accelerator = (
        torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    )
    kept = [
        f"{device}:{backend}"
        for device, backend in backends.items()
        if device != "cpu" and (":" in asked or (accelerator and device == accelerator.type))
    ]
    return ",".join([f"cpu:{world.BACKEND}", *kept]) if kept else world.BACKEND


def _redirecting(make_group: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(make_group)

    @functools.wraps(make_group)
    def make(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        asked, is_default = given["backend"], not given["global_ranks_in_group"]
        given["backend"] = chosen = dist.Backend(choose_backend(asked))
        group, store = make_group(*call.args, **call.kwargs)
        if not isinstance(group, dist.ProcessGroup):
            return group, store
        if chosen != asked:
            c10d.rename_backend(group, asked)
            _announce(given["group_rank"])
        elif is_default and c10d.cpu_backend(group) is None:
            # A later Gloo group may have only some ranks, and mesh starts on all of them at once.
            world.start_beside(group, store, given["timeout"].total_seconds())
        return group, store

    return make


def _setting_any_timeout(set_timeout: Callable[..., None]) -> Callable[..., None]:
    """Before 2.14, torch's function only knows its own backends."""

    @functools.wraps(set_timeout)
    def set_any(timeout: Any, group: Any = None) -> None:
        chosen: Any = group or dist.group.WORLD
        if isinstance(chosen, dist.ProcessGroup) and world.runs_on_mesh(chosen):
            return chosen.set_timeout(timeout)
        return set_timeout(timeout, group)

    return set_any


def _announce(group_rank: int) -> None:
    if group_rank == 0 and not process.has_announced_drop_in:
        print("mesh: drop-in mode: CPU tensors travel over mesh in place of Gloo", file=sys.stderr)
    process.has_announced_drop_in = True
