"""Where an actor listens, and how a process of another host gets there."""

from __future__ import annotations

from typing import Any, NamedTuple

from mesh.actor._state import Gateway, state

AGENT = "mesh.agent"
SOCKET_PREFIX = "mesh-actor-"


class Address(NamedTuple):
    mesh: str  # This is the id of the mesh of processes.
    rank: int  # This is the process's rank in that mesh.
    number: int  # This counts that mesh's actors. Zero is the agent.
    name: str
    host: str = ""  # This is the host's id. One that has no known gateway is taken to be this one.

    @property
    def socket_name(self) -> str:
        return f"{SOCKET_PREFIX}{self.mesh}-{self.rank}-{self.number}"

    @property
    def gateway(self) -> Gateway | None:
        """This is None if the actor is on this host."""
        found = None if self.host == state.host else state.gateways.get(self.host)
        return None if found is None or found.machine == state.machine else found

    @property
    def route(self) -> str:
        """C.RpcClient knows the actor by this name."""
        gateway = self.gateway
        return self.socket_name if gateway is None else f"{self.socket_name} {gateway.route}"

    @property
    def agent(self) -> Address:
        return Address(self.mesh, self.rank, 0, AGENT, self.host)

    @property
    def actor(self) -> tuple[str, int]:
        """This is the same on all ranks."""
        return self.mesh, self.number

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (tuple(self), state.gateways.get(self.host))

    def __str__(self) -> str:
        return f"{self.name!r} on rank {self.rank}"


def agent_of_host(host: str) -> Address:
    """The agent of the process that runs that host's gateway."""
    return Address(state.gateways[host].agent, 0, 0, AGENT, host)


def _rebuild(fields: tuple[Any, ...], gateway: Gateway | None) -> Address:
    address = Address(*fields)
    if gateway is not None:
        state.gateways.setdefault(address.host, gateway)
    return address
