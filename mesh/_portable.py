"""Off Linux there is no extension, and the world has one rank, on torch's Gloo."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from mesh._errors import MeshError


def is_linux() -> bool:
    return sys.platform == "linux"


def refusal(what: str) -> MeshError:
    return MeshError(
        f"{what} needs Linux; on {sys.platform} mesh runs a world of one. An Apple chip is one GPU "
        "however many cores it has, so a single process already uses all of it"
    )


def stand_in(name: str) -> Callable[..., Any]:
    """torch's own collective. Those that change nothing for one rank are skipped, so mps works."""

    def call(*args: Any, timeout: object = None, **kwargs: Any) -> Any:
        if name in ("all_reduce", "broadcast", "reduce") and not kwargs.get("async_op"):
            return None
        if not hasattr(dist, name) or "send" in name or "recv" in name:
            raise refusal(f"mesh.{name}")
        if isinstance(kwargs.get("op"), str):
            kwargs["op"] = dist.ReduceOp.SUM  # Of one rank, every reduction is the same.
        return getattr(dist, name)(*args, **kwargs)

    return call
