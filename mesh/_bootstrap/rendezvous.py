"""From a store to sockets: every rank learns of every other, and connects to it."""

from __future__ import annotations

import dataclasses
import os
import secrets
import select
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from mesh._bootstrap import network as _network
from mesh._bootstrap import sockets as _sockets
from mesh._bootstrap.cores import usable_cores
from mesh._bootstrap.deadline import StartupDeadline
from mesh._bootstrap.store_exchange import all_gather, exchange_peer_info
from mesh._build import source_hash
from mesh._errors import MeshError, PeerDiedError
from mesh._settings import Settings


@dataclass(frozen=True)
class Card:
    """What a rank tells all the others."""

    machine: str
    network: int  # Its network namespace, to which abstract sockets belong.
    host_id: str
    socket: str
    address: str | None
    secret: str
    cpus: list[int]
    # Must be equal on all ranks, by the name of what a user would change.
    terms: dict[str, Any]

    @property
    def host(self) -> tuple[object, ...]:
        """Equal exactly where two ranks can pass each other a descriptor, whatever their names."""
        return self.machine, self.network, self.host_id


@dataclass(frozen=True)
class Wiring:
    store: dist.Store  # A part of the store that no earlier init() has used.
    job: int  # The same on all ranks, and no other job's.
    hosts: list[int]  # For each rank, the lowest rank of its host.
    sockets: dict[int, socket.socket]
    address: str  # Where ranks of other hosts reach this one.
    cores_per_rank: float  # On this machine.


@contextmanager
def connect_ranks(
    store: dist.Store, rank: int, world_size: int, settings: Settings, deadline: StartupDeadline
) -> Iterator[Wiring]:
    """Nothing needs the store afterwards. Sockets that the caller does not detach are closed."""
    own = _own_card(store, world_size, settings)
    with ExitStack() as stack:
        listener = stack.enter_context(_sockets.listen(own.socket))
        store, by_rank = exchange_peer_info(
            store, rank, world_size, dataclasses.asdict(own), deadline
        )
        for other, fields in by_rank.items():
            _require_same_terms(rank, own, other, fields["terms"])
        cards = [Card(**by_rank[other]) for other in range(world_size)]
        first_of_host = {card.host: other for other, card in reversed(list(enumerate(cards)))}
        address, links = "", {}
        if len(first_of_host) > 1:
            address = _choose_address(own, cards)
            links = _connect_hosts(store, rank, cards, address, deadline, stack)
        # Last, so that rank 0 cannot finish, and take the store away, while a neighbour needs it.
        names = {
            other: card.socket
            for other, card in enumerate(cards)
            if card.host == own.host and other != rank
        }
        neighbours = _connect_neighbours(rank, listener, names, deadline, stack)
        rivals = [card for card in cards if card.machine == own.machine]
        cores = usable_cores({cpu for card in rivals for cpu in card.cpus})
        hosts = [first_of_host[card.host] for card in cards]
        job = int(cards[0].socket[-8:], 16)
        yield Wiring(store, job, hosts, links | neighbours, address, cores / len(rivals))


def _own_card(store: dist.Store, world_size: int, settings: Settings) -> Card:
    return Card(
        machine=Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        network=os.stat("/proc/self/ns/net").st_ino,
        host_id=f"{os.geteuid()}/{settings.host_id}",
        socket=f"mesh-rank-{secrets.token_hex(16)}",
        address=settings.address or _network.guess_address(store),
        secret=secrets.token_hex(32),
        cpus=sorted(os.sched_getaffinity(0)),
        terms={
            "the version of mesh": source_hash(),
            "the world size": world_size,
            "MESH_AGREE": settings.agree_between_hosts,
            "MESH_CUDA_IPC": settings.cuda_ipc,
            "MESH_TUNING": dataclasses.asdict(settings.tuning),
        },
    )


def _choose_address(own: Card, cards: list[Card]) -> str:
    if own.address:
        return own.address
    if all((card.machine, card.network) == (own.machine, own.network) for card in cards):
        return "127.0.0.1"
    # MASTER_ADDR may mean loopback on its own host, but the other hosts have found their addresses.
    others = [card.address for card in cards if card.address]
    if found := _network.address_towards([*others, socket.gethostname()]):
        return found
    raise MeshError("cannot tell at which address the other hosts reach this one; set MESH_ADDRESS")


def _connect_hosts(
    store: dist.Store,
    rank: int,
    cards: list[Card],
    address: str,
    deadline: StartupDeadline,
    stack: ExitStack,
) -> dict[int, socket.socket]:
    """The higher rank of each pair calls the lower."""
    remote = [other for other, card in enumerate(cards) if card.host != cards[rank].host]
    with _network.listen(address) as listener:
        addresses = all_gather(
            store, "address", rank, len(cards), listener.getsockname()[:2], deadline
        )
        links = {
            other: stack.enter_context(
                _network.dial(rank, other, tuple(addresses[other]), cards[other].secret, deadline)
            )
            for other in remote
            if other < rank
        }
        callers = {other for other in remote if other > rank}
        return {**links, **_network.answer(listener, callers, cards[rank].secret, deadline, stack)}


def _require_same_terms(rank: int, own: Card, other: int, theirs: dict[str, Any]) -> None:
    for name, value in own.terms.items():
        if theirs.get(name) != value:
            raise MeshError(
                f"ranks {rank} and {other} cannot work together, because {name} differs: "
                f"{value} against {theirs.get(name)}"
            )


def _connect_neighbours(
    rank: int,
    listener: socket.socket,
    names: dict[int, str],
    deadline: StartupDeadline,
    stack: ExitStack,
) -> dict[int, socket.socket]:
    """Both ranks of a pair call each other, so that each would notice the other's death.

    The call made by the higher rank is the one that is kept.
    """
    outgoing: dict[int, socket.socket] = {}
    incoming: dict[int, socket.socket] = {}
    for other, name in names.items():
        if (connection := _sockets.connect(name)) is None:
            raise _died(other)
        outgoing[other] = stack.enter_context(connection)
        with suppress(ConnectionError):
            connection.send(str(rank).encode())

    while missing := names.keys() - incoming.keys():
        deadline.check(missing)
        events = select.poll()
        events.register(listener, select.POLLIN)
        for other in missing:
            events.register(outgoing[other], select.POLLHUP)
        ready = dict(events.poll(deadline.nap() * 1000))
        while connection := _sockets.accept(listener):
            stack.enter_context(connection).settimeout(min(60, deadline.remaining() + 1))
            with suppress(OSError, ValueError):
                incoming[int(connection.recv(32))] = connection
        for other in missing - incoming.keys():
            if outgoing[other].fileno() in ready:
                raise _died(other)
    return {other: outgoing[other] if other < rank else incoming[other] for other in names}


def _died(rank: int) -> PeerDiedError:
    return PeerDiedError(f"rank {rank} left during start-up; see its output", rank)
