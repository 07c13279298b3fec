"""Each rank opens its listeners, and learns through a store where the others listen."""

from __future__ import annotations

import dataclasses
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from mesh._bootstrap import network, sockets
from mesh._bootstrap.cores import usable_cores
from mesh._bootstrap.deadline import StartupDeadline
from mesh._bootstrap.store_exchange import all_gather, exchange_peer_info
from mesh._build import source_hash
from mesh._errors import MeshError
from mesh._settings import Settings


@dataclass(frozen=True)
class PeerInfo:
    """What a rank tells all the others."""

    machine: str
    network: int  # This is its network namespace, to which abstract sockets belong.
    host_id: str
    process: int
    generation: int  # Each rank proposes one, and rank 0's is taken.
    socket_name: str
    address: str | None
    key: str  # A rank of another host must prove that it knows this.
    cpus: list[int]
    # These must be equal on all ranks. Each is named as a user would know it.
    terms: dict[str, Any]

    @property
    def host(self) -> tuple[object, ...]:
        """Equal exactly where two ranks can pass each other a descriptor, whatever their names."""
        return self.machine, self.network, self.host_id


@dataclass(frozen=True)
class Bootstrap:
    """All that a rank needs to start its engine. The lists of peers are by rank."""

    store: dist.Store  # No earlier init() has used this part of the store.
    peers: list[PeerInfo]
    hosts: list[int]  # A host goes by its lowest rank.
    tcp_addresses: list[tuple[str, int]]
    listeners: list[socket.socket]
    cores_per_rank: float  # This counts the ranks of this machine, whatever their hosts.


@contextmanager
def rendezvous(
    store: dist.Store,
    rank: int,
    world_size: int,
    process: int | None,
    settings: Settings,
    deadline: StartupDeadline,
) -> Iterator[Bootstrap]:
    """Listeners that the caller does not detach are closed at the end of the block."""
    own = _own_info(store, world_size, process, settings)
    with ExitStack() as stack:
        listeners = [stack.enter_context(sockets.listen(own.socket_name))]
        store, by_rank = exchange_peer_info(
            store, rank, world_size, dataclasses.asdict(own), deadline
        )
        for other, fields in by_rank.items():
            _require_same_terms(rank, own, other, fields["terms"])
        peers = [PeerInfo(**by_rank[other]) for other in range(world_size)]
        first_of_host: dict[tuple[object, ...], int] = {}
        hosts = [first_of_host.setdefault(peer.host, other) for other, peer in enumerate(peers)]
        addresses = [("", 0)] * world_size
        # A job on one host opens no port, so the ports can only be exchanged in a second round.
        if len(first_of_host) > 1:
            listeners.append(stack.enter_context(network.listen(_choose_address(own, peers))))
            address = listeners[-1].getsockname()[:2]
            gathered = all_gather(store, "address", rank, world_size, address, deadline)
            addresses = [(ip, port) for ip, port in gathered]
        on_machine = [peer for peer in peers if peer.machine == own.machine]
        cores = usable_cores({cpu for peer in on_machine for cpu in peer.cpus})
        yield Bootstrap(store, peers, hosts, addresses, listeners, cores / len(on_machine))


def _own_info(
    store: dist.Store, world_size: int, process: int | None, settings: Settings
) -> PeerInfo:
    return PeerInfo(
        machine=Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        network=os.stat("/proc/self/ns/net").st_ino,
        host_id=f"{os.geteuid()}/{settings.host_id}",
        process=secrets.randbits(64) if process is None else process,
        generation=secrets.randbits(64),
        socket_name=f"mesh-rank-{secrets.token_hex(16)}",
        address=settings.address or network.guess_address(store),
        key=secrets.token_hex(32),
        cpus=sorted(os.sched_getaffinity(0)),
        terms={
            "the version of mesh": source_hash(),
            "the world size": world_size,
            "MESH_AGREE": settings.agree_between_hosts,
            "MESH_CUDA_IPC": settings.cuda_ipc,
            "MESH_TRANSPORT": settings.transport,
            "MESH_TUNING": dataclasses.asdict(settings.tuning),
        },
    )


def _choose_address(own: PeerInfo, peers: list[PeerInfo]) -> str:
    if own.address:
        return own.address
    if all((peer.machine, peer.network) == (own.machine, own.network) for peer in peers):
        return "127.0.0.1"
    # MASTER_ADDR may mean loopback on its own host, but the other hosts have found their addresses.
    others = [peer.address for peer in peers if peer.address]
    if found := network.address_towards([*others, socket.gethostname()]):
        return found
    raise MeshError("cannot tell at which address the other hosts reach this one; set MESH_ADDRESS")


def _require_same_terms(rank: int, own: PeerInfo, other: int, theirs: dict[str, Any]) -> None:
    for name, value in own.terms.items():
        if theirs.get(name) != value:
            raise MeshError(
                f"ranks {rank} and {other} cannot work together, because {name} differs: "
                f"{value} against {theirs.get(name)}"
            )
