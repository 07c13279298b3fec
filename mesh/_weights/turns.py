"""Tells which calls of publish(), on different ranks, belong to one version.

The ranks count their calls and exchange nothing, so they never wait for each other.
"""

from __future__ import annotations

import hashlib
import secrets
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from mesh._runtime import c10d
from mesh._runtime.state import process
from mesh._weights.directory import Turn
from mesh._weights.tensors import find_dtensors
from mesh.actor._definition import running_call


class _ForeignWorld(NamedTuple):
    """One of torch's worlds that is not mesh's."""

    name: str  # A world that torchrun has restarted may have the same.
    own_name: str  # This is new for each world, but known only to this rank.
    counts: dict[str, int]  # This has the latest sequence of each group.


_foreign_worlds: weakref.WeakKeyDictionary[dist.ProcessGroup, _ForeignWorld]
_foreign_worlds = weakref.WeakKeyDictionary()


class Call:
    """One call of publish(). A rank that did not count one would mix versions from then on."""

    def __init__(self, store: str, state: Mapping[str, Any]) -> None:
        self.ranks: tuple[int, ...] = ()
        self._store = store
        self._state = state
        self._turn: Turn | None = None

    def take_turn(self) -> Turn | None:
        """Counts the call, once. Returns None if the state has no DTensor."""
        if self._turn is None and (ranks := _publishing_ranks(self._state)):
            self.ranks = ranks
            self._turn = _next_turn(self._store, ranks)
        return self._turn

    def count_failure(self) -> Turn | None:
        with suppress(Exception):  # Then the state names no ranks, and the call's error says why.
            return self.take_turn()
        return None


def _publishing_ranks(state: Mapping[str, Any]) -> tuple[int, ...]:
    """The ranks of the one mesh that contains all others, sorted."""
    found = (value.device_mesh for value in find_dtensors(state).values())
    meshes = [set(m.mesh.flatten().tolist()) for m in {id(m): m for m in found}.values()]
    if not meshes:
        return ()
    widest = sorted(meshes, key=len)[-1]
    if not all(ranks <= widest for ranks in meshes):
        raise ValueError(
            "one of the DeviceMeshes in 'state' must contain all others, since its ranks publish "
            f"together; the meshes have the ranks {', '.join(map(str, map(sorted, meshes)))}"
        )
    if dist.get_rank() not in widest:
        raise ValueError(
            f"rank {dist.get_rank()} cannot publish DTensors of a mesh with the ranks "
            f"{sorted(widest)}"
        )
    return tuple(sorted(widest))


def _next_turn(store: str, ranks: tuple[int, ...]) -> Turn:
    name = hashlib.sha256(repr((store, ranks)).encode()).hexdigest()[:16]
    session, size, position = process.session, len(ranks), ranks.index(dist.get_rank())
    if session is not None and not session.is_stale():
        group = f"{session.engine.generation:x}/{name}"
        # After an actor call that was cancelled on some ranks, the engine levels their counts.
        return Turn(group, size, position, session.engine.count_name(int(name, 16), True) + 1)
    world = _foreign_world()
    caller, first = _actor_call(size)
    group = f"{world.name}/{name}/{caller}"
    sequence = world.counts[group] = max(world.counts.get(group, 0), first) + 1
    return Turn(group, size, position, sequence, world.own_name)


def _actor_call(ranks: int) -> tuple[int, int]:
    """Returns the caller of the running call, and the sequence from which the ranks count in it.

    Without mesh's engine, nothing else would level them after a call that failed on some ranks.
    """
    if (call := running_call.get()) is None:
        return 0, 0
    envelope, (caller, number) = call
    is_on_all = envelope.participants is not None and len(envelope.participants.ranks) >= ranks
    return (caller, number << 40) if is_on_all else (0, 0)


def _foreign_world() -> _ForeignWorld:
    group = dist.group.WORLD
    assert group is not None
    if group not in _foreign_worlds:
        agreed = c10d.default_store().compare_set("mesh/weights", "", secrets.token_hex(8))
        _foreign_worlds[group] = _ForeignWorld(agreed.decode(), secrets.token_hex(8), {})
    return _foreign_worlds[group]
