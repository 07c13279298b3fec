"""Which device is this rank's."""

from __future__ import annotations

import torch

from mesh import _gpu
from mesh._runtime.ranks import get_local_rank
from mesh._runtime.state import process

Device = torch.device | str | int | None


def get_device() -> torch.device:
    """The device given to init(), else this rank's GPU, else the CPU. Works before init()."""
    return process.device or _default_device(get_local_rank())


def own_gpu(current: int | None = None) -> torch.device:
    """Where GPU tensors that come inside objects are put. The CPU, if there is no GPU."""
    if process.session is not None and process.session.engine.gpu is not None:
        return _gpu.device(process.session.engine.gpu)
    default = _default_device(get_local_rank())
    current = _gpu.current() if current is None else current
    if not _gpu.is_gpu(default) or current is None:
        return default
    # The current device may be 0 only because nobody has set it.
    is_chosen = current != 0 or (_gpu.is_in_use(0) and not _gpu.is_in_use(default.index))
    return _gpu.device(current) if is_chosen else default


def resolve_device(device: torch.device | str | int, local_rank: int | None = None) -> torch.device:
    if isinstance(device, (list, tuple)):
        raise ValueError(
            f"'device' must be one device, not {device!r}: mesh runs one process per device. "
            "Start as many ranks with `mesh run -n N`, and pass device='auto' in each"
        )
    if local_rank is None:
        local_rank = get_local_rank()
    if device == "auto":
        return process.device or _default_device(local_rank)
    try:
        chosen = _gpu.device(device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"'device' is no device: {error}") from None
    if not _gpu.is_gpu(chosen):
        return chosen
    if (chosen.index or 0) >= _gpu.count():
        raise ValueError(f"device={device!r}, but torch sees {_gpu.count()} GPU(s)")
    return _default_device(local_rank) if chosen.index is None else chosen


def _default_device(local_rank: int) -> torch.device:
    gpus = _gpu.count()
    return _gpu.device(local_rank % gpus) if gpus else torch.device("cpu")
