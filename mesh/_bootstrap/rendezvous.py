"""Each rank opens its listeners, and learns through a store where the others listen."""

from __future__ import annotations

import dataclasses
import functools
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from mesh._bootstrap import network, secret, sockets
from mesh._bootstrap.cgroups import cpu_quotas
from mesh._bootstrap.cores import cores_per_rank
from mesh._bootstrap.deadline import StartupDeadline
from mesh._bootstrap.procfs import boot_id
from mesh._bootstrap.store_exchange import Generation, all_gather, exchange_peer_info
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
    address: str | None  # This is only a hint, for a rank that cannot find its own address.
    salt: str
    cpus: list[int]
    cpu_quotas: dict[str, float]
    # These must be equal on all ranks. Each is named as a user would know it.
    terms: dict[str, Any]

    @property
    def host(self) -> str:
        """Equal exactly where two ranks can pass each other a descriptor, whatever their names."""
        return f"{self.machine}/{self.network}/{self.host_id}"

    @property
    def key(self) -> bytes:
        """A rank of another host must prove that it knows this."""
        return secret.derive("listener", self.salt.encode())


@dataclass(frozen=True)
class Bootstrap:
    """All that a rank needs to start its engine. The lists of peers are by rank."""

    peers: list[PeerInfo]
    hosts: list[int]  # A host goes by its lowest rank.
    tcp_addresses: list[tuple[str, int]]
    listeners: list[socket.socket]
    cores_per_rank: float  # This counts the ranks of this machine, whatever their hosts.

    @staticmethod
    def of(
        own: PeerInfo,
        peers: list[PeerInfo],
        addresses: list[tuple[str, int]],
        listeners: list[socket.socket],
    ) -> Bootstrap:
        first_of_host: dict[str, int] = {}
        hosts = [first_of_host.setdefault(peer.host, other) for other, peer in enumerate(peers)]
        on_machine = [(peer.cpus, peer.cpu_quotas) for peer in peers if peer.machine == own.machine]
        cores = cores_per_rank(own.cpu_quotas, on_machine)
        return Bootstrap(peers, hosts, addresses, listeners, cores)


@contextmanager
def rendezvous(
    store: dist.Store,
    rank: int,
    world_size: int,
    process: int | None,
    settings: Settings,
    deadline: StartupDeadline,
) -> Iterator[tuple[Generation, Bootstrap]]:
    """Listeners that the caller does not detach are closed at the end of the block."""
    master = network.store_host(store)
    routed = None if settings.address else network.address_towards([master])
    own = own_info(routed.address if routed else settings.address, process, settings)
    own.terms["the world size"] = world_size
    with ExitStack() as stack:
        listeners = [stack.enter_context(sockets.listen(own.socket_name))]
        generation, by_rank = exchange_peer_info(
            store, rank, world_size, dataclasses.asdict(own), deadline
        )
        for other, fields in by_rank.items():
            require_same_terms(rank, own, other, fields["terms"])
        peers = [PeerInfo(**by_rank[other]) for other in range(world_size)]
        addresses = [("", 0)] * world_size
        # A job on one host opens no port, so the ports can only be exchanged in a second round.
        if any(peer.host != own.host for peer in peers):
            choice = _choose_address(own, peers, settings, master)
            listeners.append(stack.enter_context(network.listen(choice)))
            ip, _, scope = network.local_address(listeners[-1]).partition("%")
            address = (ip, listeners[-1].getsockname()[1])
            gathered = all_gather(generation, "address", rank, world_size, address, deadline)
            addresses = [(network.with_scope(ip, scope), port) for ip, port in gathered]
        yield generation, Bootstrap.of(own, peers, addresses, listeners)


def own_info(address: str | None, process: int | None, settings: Settings) -> PeerInfo:
    return PeerInfo(
        machine=boot_id(),
        network=os.stat("/proc/self/ns/net").st_ino,
        host_id=f"{os.geteuid()}/{settings.host_id}",
        process=secrets.randbits(64) if process is None else process,
        generation=secrets.randbits(64),
        socket_name=f"mesh-rank-{secrets.token_hex(16)}",
        address=network.without_scope(address or "") or None,
        salt=secrets.token_hex(32),
        cpus=sorted(os.sched_getaffinity(0)),
        cpu_quotas=cpu_quotas(),
        terms=shared_terms(settings),
    )


def own_host(settings: Settings) -> str:
    return own_info(None, None, settings).host


@functools.cache
def _running_version() -> str:
    """This reads all sources, which may also change on disk while a job runs."""
    return source_hash()


def shared_terms(settings: Settings) -> dict[str, Any]:
    return {
        "the version of mesh": _running_version(),
        "MESH_AGREE": settings.agree_between_hosts,
        "MESH_CUDA_IPC": settings.cuda_ipc,
        "MESH_TRANSPORT": settings.transport,
        "MESH_TUNING": dataclasses.asdict(settings.tuning),
    }


def _choose_address(
    own: PeerInfo, peers: list[PeerInfo], settings: Settings, master: str
) -> network.Choice:
    on_one_network = all((p.machine, p.network) == (own.machine, own.network) for p in peers)
    if found := network.configured_address(settings.address) or network.address_towards([master]):
        if network.is_loopback(found.address) and not on_one_network:
            raise MeshError(
                f"{found.reason} gives the loopback address {found.address}, which the other "
                "hosts cannot reach"
            )
        return found
    if on_one_network:
        return network.Choice("127.0.0.1", "all ranks being on this machine")
    # MASTER_ADDR may mean loopback on its own host, but the other hosts have found their addresses.
    others = [peer.address for peer in peers if peer.address]
    if found := network.address_towards([*others, socket.gethostname()]):
        return found
    raise MeshError("cannot tell at which address the other hosts reach this one; set MESH_ADDRESS")


def require_same_terms(rank: int, own: PeerInfo, other: int, theirs: dict[str, Any]) -> None:
    for name, value in own.terms.items():
        if theirs.get(name) != value:
            raise MeshError(
                f"ranks {rank} and {other} cannot work together, because {name} differs: "
                f"{value} against {theirs.get(name)}"
            )
