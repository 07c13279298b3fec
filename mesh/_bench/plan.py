from __future__ import annotations

from dataclasses import dataclass

OPERATIONS = (
    "message",
    "all_reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "reduce",
    "gather",
    "scatter",
    "barrier",
)
CONTENDERS = ("mesh", "mesh-empty", "dist-mesh", "openmpi", "gloo", "tcp", "mpich", "intelmpi")
MPIS = ("openmpi", "mpich", "intelmpi")  # A process can load only one of them.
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
    launched: bool = False  # Another launcher has placed the ranks, so the hosts are real.
    mpi_prefix: str = ""  # The folder in which MPICH or Intel MPI is installed.

    @property
    def mpi(self) -> str | None:
        return next((name for name in self.contenders if name in MPIS), None)

    def contenders_for(self, operation: str) -> list[str]:
        """The bare socket has only messages."""
        return [name for name in self.contenders if name != "tcp" or operation == "message"]
