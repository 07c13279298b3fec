from __future__ import annotations

from dataclasses import dataclass

OPERATIONS = (
    "message",
    "all_reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "barrier",
)
CONTENDERS = ("mesh", "mesh-empty", "dist-mesh", "openmpi", "gloo")
BUFFERS = ("hot", "rewritten", "cold")


@dataclass(frozen=True)
class Plan:
    ranks: int
    operations: list[str]
    sizes: list[int]
    contenders: list[str]
    buffers: str = "hot"
    compute_us: float = 0
    hosts: int = 1
    direct_copy: bool = True
    rounds: int = 9
    round_seconds: float = 0.03
