"""Where a process answers one-sided accesses."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass, field

from mesh._bootstrap import network
from mesh._bootstrap.placement import master_host, read_placement
from mesh._errors import MeshError, PeerDiedError
from mesh._runtime.state import process
from mesh.actor._state import state


@dataclass(frozen=True)
class Address:
    name: str  # This is for people.
    machine: str
    socket_name: str
    transport: str  # Other hosts must use the same one.
    key: bytes = field(repr=False)  # Other hosts prove that they know this.
    ip: str = ""
    port: int = 0  # This is 0 if the process knew of no other host when it gave out its address.

    @property
    def is_local(self) -> bool:
        return self.machine == state.machine

    @property
    def route(self) -> str:
        """Without a port, the socket's name still reaches a process that shares this kernel."""
        return "shm" if self.is_local or not self.port else self.transport

    def explain(self, doing: str, error: Exception) -> Exception:
        """Returns the error of a transfer to this address, with what was tried and who failed."""
        cause = str(error)
        if not isinstance(error, PeerDiedError):
            return type(error)(f"could not {doing} {self.name}: {cause}")
        if not self.is_local and not self.port:
            cause = (
                "either it has ended, or this host cannot reach it. It opened no port, because it "
                "knew of no other host when it pickled the handle. Call init() or start the job "
                "before that, or set MESH_ADDRESS there"
            )
        return PeerDiedError(f"could not {doing} {self.name}: {cause}", -1)


def own_name() -> str:
    gateway = state.gateways.get(state.host)
    host = gateway.name if gateway else state.settings.host_id or socket.gethostname()
    rank = "" if process.session is None else f"rank {process.session.placement.rank}, "
    return f"{rank}process {os.getpid()} on {host}"


def choose_ip(towards: str) -> network.Choice | None:
    """Where other hosts reach this one. A program that knows of none opens no port.

    `towards` is the address of another host, or empty.
    """
    if gateway := state.gateways.get(state.host):
        return network.Choice(gateway.ip, "the job")
    session = process.session
    if session is not None and len(set(session.hosts)) > 1:
        ip = session.tcp_addresses[session.placement.rank][0]
        return network.Choice(network.with_scope(ip), "init()")
    settings = state.settings
    if not (towards or settings.address or settings.host_id or _is_launched_on_several_hosts()):
        return None
    chosen = network.configured_address(settings.address) or network.address_towards(
        [towards, master_host(), *([] if settings.host_id else [socket.gethostname()])]
    )
    if chosen is None and (settings.host_id or network.is_loopback(towards)):
        return network.Choice("127.0.0.1", "the other hosts being on this machine")
    return chosen


def _is_launched_on_several_hosts() -> bool:
    if process.session is not None:
        return False
    try:
        placement = read_placement()
    except (ValueError, MeshError):
        return False  # init() reports what is wrong with the launcher's variables.
    is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(placement.world_size)
    return placement.world_size > 1 and placement.local_job is None and not is_one_node
