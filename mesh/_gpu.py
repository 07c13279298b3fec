"""Which GPU is this process's. Nothing here starts CUDA."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from mesh import _build

# The tests' simulated GPU has a type, and a kernel, of its own.
device_type = "cuda"
kernel_override: Path | None = None


def module() -> Any:
    return torch.get_device_module(device_type)


def count() -> int:
    gpus: int = module().device_count()
    return gpus


def current() -> int | None:
    """This thread's GPU, if the process has started CUDA."""
    gpus = getattr(torch, device_type)
    return int(gpus.current_device()) if gpus.is_initialized() else None


def device(ordinal: int) -> torch.device:
    return torch.device(device_type, ordinal)


def is_gpu(place: torch.device) -> bool:
    return place.type == device_type


def is_in_use(ordinal: int) -> bool:
    return device_type == "cuda" and bool(vars(torch._C)["_cuda_hasPrimaryContext"](ordinal))


def kernel_file() -> Path | None:
    """The fused reduce kernel, if there is a use for it and nvcc could compile it."""
    has_driver = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
    return _build.ensure_kernel() if torch.version.cuda and has_driver else None
