"""From a store to a running engine: every rank learns of every other, and connects to its host's."""

from __future__ import annotations

import dataclasses
import json
import os
import secrets
import select
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from mesh import _sockets
from mesh._build import source_hash
from mesh._cores import usable_cores
from mesh._deadline import StartupDeadline
from mesh._errors import MeshError, PeerDiedError
from mesh._native import C
from mesh._settings import Settings


@dataclass(frozen=True)
class Card:
    """What a rank tells all the others."""

    # Equal exactly where two ranks can pass each other a descriptor, whatever the host's name.
    host: str
    socket: str
    cpus: list[int]
    # Must be equal on all ranks, by the name of what a user would change.
    terms: dict[str, Any]


def next_generation(store: dist.Store, rank: int) -> dist.Store:
    """A part of the store that no earlier init() has used, in this process or before a restart."""
    prefix = f"mesh/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    return dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/inits/{rank}', 1)}", store)


def start_engine(
    store: dist.Store, rank: int, world_size: int, settings: Settings, deadline: StartupDeadline
) -> tuple[C.Engine, list[int]]:
    """Returns the engine and the ranks of this host. Nothing needs the store afterwards."""
    own = Card(
        host=_host_identity(settings),
        socket=f"mesh-rank-{secrets.token_hex(16)}",
        cpus=sorted(os.sched_getaffinity(0)),
        terms={
            "the version of mesh": source_hash(),
            "the world size": world_size,
            "MESH_TUNING": dataclasses.asdict(settings.tuning),
        },
    )
    with ExitStack() as stack:
        listener = stack.enter_context(_sockets.listen(own.socket))
        cards = _exchange_cards(store, rank, world_size, own, deadline)
        neighbours = [other for other, card in enumerate(cards) if card.host == own.host]
        names = {other: cards[other].socket for other in neighbours if other != rank}
        sockets = _connect_neighbours(rank, listener, names, deadline, stack)
        cpus = {cpu for other in neighbours for cpu in cards[other].cpus}
        crowded = len(neighbours) > usable_cores(cpus)
        engine = C.Engine(rank, world_size, sockets, settings, crowded, deadline.remaining() + 1)
    return engine, neighbours


def _host_identity(settings: Settings) -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    network = os.stat("/proc/self/ns/net").st_ino  # Abstract sockets belong to this namespace.
    return f"{boot}/{network}/{os.geteuid()}/{settings.host_id}"


def _exchange_cards(
    store: dist.Store, rank: int, world_size: int, own: Card, deadline: StartupDeadline
) -> list[Card]:
    cards: dict[int, Card] = {}
    missing = list(range(world_size))
    try:
        store.set(f"card/{rank}", json.dumps(dataclasses.asdict(own)))
        while True:
            for other in missing:
                if store.check([f"card/{other}"]):
                    cards[other] = Card(**json.loads(store.get(f"card/{other}")))
                    _require_same_terms(rank, own, other, cards[other])
                elif len(missing) > 64 and deadline.remaining() > 1:
                    break  # Spares the store of a large job from being asked about everybody.
            missing = [other for other in missing if other not in cards]
            if not missing:
                return [cards[other] for other in range(world_size)]
            deadline.check(missing)
            time.sleep(deadline.nap())
    except dist.DistError as error:
        raise deadline.error(missing, " before the store, which rank 0 keeps, was lost") from error


def _require_same_terms(rank: int, own: Card, other: int, theirs: Card) -> None:
    for name, value in own.terms.items():
        if theirs.terms.get(name) != value:
            raise MeshError(
                f"ranks {rank} and {other} cannot work together, because {name} differs: "
                f"{value} against {theirs.terms.get(name)}"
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
