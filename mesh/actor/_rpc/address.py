"""Where an actor listens."""

from __future__ import annotations

from typing import NamedTuple

AGENT = "mesh.agent"
SOCKET_PREFIX = "mesh-actor-"


class Address(NamedTuple):
    mesh: str  # This is the id of the mesh of processes.
    rank: int  # This is the process's rank in that mesh.
    number: int  # This counts the actors of that mesh. Zero is each process's agent.
    name: str

    @property
    def socket_name(self) -> str:
        return f"{SOCKET_PREFIX}{self.mesh}-{self.rank}-{self.number}"

    @property
    def agent(self) -> Address:
        return Address(self.mesh, self.rank, 0, AGENT)

    def __str__(self) -> str:
        return f"{self.name!r} on rank {self.rank}"
