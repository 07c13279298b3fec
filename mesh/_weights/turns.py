"""Tells which calls of publish(), on different ranks, belong to one version."""

from __future__ import annotations

import hashlib
import os
import secrets
import weakref
from collections import Counter
from collections.abc import Iterable

import torch.distributed as dist

from mesh._runtime import c10d
from mesh._runtime.state import process
from mesh._weights.directory import Turn
from mesh._weights.layout import Sharding

# For each of torch's worlds that is not mesh's, this has a name and the calls so far.
_foreign_worlds: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[str, Counter[str]]]
_foreign_worlds = weakref.WeakKeyDictionary()


def publishing_ranks(shardings: Iterable[Sharding]) -> tuple[int, ...]:
    """The ranks of the one mesh that contains all others, sorted."""
    meshes = {sharding.grid.ranks for sharding in shardings}
    widest = {*sorted(meshes, key=len)[-1]}
    if not all(widest.issuperset(ranks) for ranks in meshes):
        raise ValueError(
            "one of the DeviceMeshes in 'state' must contain all others, since its ranks publish "
            f"together; the meshes have the ranks {', '.join(map(str, sorted(meshes)))}"
        )
    if dist.get_rank() not in widest:
        raise ValueError(
            f"rank {dist.get_rank()} cannot publish DTensors of a mesh with the ranks "
            f"{sorted(widest)}"
        )
    return tuple(sorted(widest))


def take_turn(store: str, ranks: tuple[int, ...]) -> Turn:
    """Counts this call. The ranks exchange nothing, and so never wait for each other."""
    name = hashlib.sha256(repr((store, ranks)).encode()).hexdigest()[:16]
    session = process.session
    if session is not None and not session.is_stale():
        # After an actor call that was cancelled on some ranks, the engine levels their counts.
        world = f"{session.engine.generation:x}"
        sequence = session.engine.count_name(int(name, 16), True) + 1
    else:
        world, counts = _foreign_world()
        sequence = counts[name] = counts[name] + 1
    return Turn(f"{world}/{name}", len(ranks), ranks.index(dist.get_rank()), sequence)


def _foreign_world() -> tuple[str, Counter[str]]:
    group = dist.group.WORLD
    assert group is not None
    if group not in _foreign_worlds:
        # torchrun keeps its store when it restarts the ranks.
        key = f"mesh/weights/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
        agreed = c10d.default_store().compare_set(key, "", secrets.token_hex(8))
        _foreign_worlds[group] = agreed.decode(), Counter()
    return _foreign_worlds[group]
