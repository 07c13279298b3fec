from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from mesh._native import C


def empty(*size: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """An uninitialised CPU tensor that this host's ranks can map, so it needs no staging."""
    shape: Any = size
    try:
        model = torch.empty(*shape, dtype=dtype, device="meta")
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    return C.empty_like(model)
