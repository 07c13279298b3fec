"""Exchanges values through a store that may hold the keys of earlier start-ups.

torchrun keeps its store across restarts. No counter can tell the attempts apart: each agent counts
its own restarts, a rank may have died before it reached init(), and ranks may be renumbered. So
rank 0 names a new generation at random for each init(). Every other rank posts its peer info under
the latest name that it finds, and trusts that generation once rank 0 has published the info back.
"""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from mesh._bootstrap.deadline import StartupDeadline

_LATEST = "mesh/generation"
_UNNAMED = "unnamed"
_STORE_LOST = " before the store, which rank 0 keeps, was lost"


def exchange_peer_info(
    store: dist.Store, rank: int, world_size: int, own: Any, deadline: StartupDeadline
) -> tuple[dist.Store, dict[int, Any]]:
    """Returns the generation's part of the store, and the info by rank.

    Some ranks are left out if they do not agree on the world's size.
    """
    entry = {"nonce": secrets.token_hex(8), "world_size": world_size, "info": own}
    generation, entries = (
        _collect(store, entry, deadline) if rank == 0 else _join(store, rank, entry, deadline)
    )
    return generation, {int(other): theirs["info"] for other, theirs in entries.items()}


def all_gather(
    generation: dist.Store,
    topic: str,
    rank: int,
    world_size: int,
    own: object,
    deadline: StartupDeadline,
) -> list[Any]:
    missing = set(range(world_size))
    try:
        generation.set(f"{topic}/{rank}", json.dumps(own))
        while missing := missing.difference(_posted(generation, topic, missing, deadline)):
            _pause(missing, deadline)
        return [json.loads(generation.get(f"{topic}/{other}")) for other in range(world_size)]
    except dist.DistError as error:
        raise deadline.error(missing, _STORE_LOST) from error


def _collect(
    store: dist.Store, own: dict[str, Any], deadline: StartupDeadline
) -> tuple[dist.Store, dict[str, Any]]:
    generation = dist.PrefixStore(f"mesh/{own['nonce']}", store)
    world_size = own["world_size"]
    missing = set(range(1, world_size))

    def read(rank: int) -> Any:
        return json.loads(generation.get(f"peer/{rank}"))

    try:
        store.set(_LATEST, own["nonce"])
        while True:
            arrived = list(_posted(generation, "peer", missing, deadline))
            missing.difference_update(arrived)
            if not missing or any(read(rank)["world_size"] != world_size for rank in arrived):
                break
            _pause(missing, deadline)
        # These are read last, since a rank that was restarted meanwhile has replaced its entry.
        entries = {"0": own} | {str(r): read(r) for r in range(1, world_size) if r not in missing}
        generation.set("peers", json.dumps(entries))
    except dist.DistError as error:
        raise deadline.error(missing, _STORE_LOST) from error
    return generation, entries


def _join(
    store: dist.Store, rank: int, own: dict[str, Any], deadline: StartupDeadline
) -> tuple[dist.Store, dict[str, Any]]:
    name, is_earlier, missing = None, False, {0}
    try:
        while True:
            # Before rank 0 has named a generation, the others post only to see who is missing.
            latest = store.get(_LATEST).decode() if store.check([_LATEST]) else _UNNAMED
            generation = dist.PrefixStore(f"mesh/{latest}", store)
            if latest != name:
                generation.set(f"peer/{rank}", json.dumps(own))
                name, is_earlier = latest, False
                missing = set(range(0 if latest == _UNNAMED else 1, own["world_size"]))
            if not is_earlier and generation.check(["peers"]):
                entries = json.loads(generation.get("peers"))
                if entries.get(str(rank), {}).get("nonce") == own["nonce"]:
                    return generation, entries
                is_earlier, missing = True, set()
            missing = missing.difference(_posted(generation, "peer", missing, deadline))
            _pause(missing or {0}, deadline)
    except dist.DistError as error:
        raise deadline.error(missing or {0}, _STORE_LOST) from error


def _posted(
    generation: dist.Store, topic: str, ranks: set[int], deadline: StartupDeadline
) -> Iterator[int]:
    for rank in sorted(ranks):
        if generation.check([f"{topic}/{rank}"]):
            yield rank
        elif len(ranks) > 64 and deadline.remaining() > 1:
            return  # This spares the store of a large job from being asked about everybody.


def _pause(missing: set[int], deadline: StartupDeadline) -> None:
    deadline.check(missing)
    time.sleep(deadline.nap())
