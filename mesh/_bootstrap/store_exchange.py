"""Exchanges values through a store that may hold the keys of earlier start-ups.

torchrun keeps its store across restarts. No counter can tell the attempts apart: each agent counts
its own restarts, a rank may have died before it reached init(), and ranks may be renumbered. So
rank 0 names a new generation at random for each init(). Every other rank posts its peer info under
the latest name that it finds, and trusts that generation once rank 0 has published the info back.

Rank 0 gathers each round and publishes it under one key, so the number of store operations of any
other rank does not grow with the world.

Anybody who reaches the store can write to it. So each value is signed with the job's secret, for
its key and generation, and is decoded only if that signature is right.
"""

from __future__ import annotations

import hashlib
import hmac
import json
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from mesh._bootstrap import secret
from mesh._bootstrap.deadline import StartupDeadline, ended_early, name_ranks
from mesh._errors import MeshError

_LATEST = "mesh/generation"
_UNNAMED = "unnamed"
_SIGNATURE_BYTES = 64
_STORE_LOST = " before the store, which rank 0 keeps, was lost"


class Generation:
    """The part of the store that one init() uses."""

    def __init__(self, store: dist.Store, name: str) -> None:
        self.store = dist.PrefixStore(f"mesh/{name}", store)
        self._name = name

    def write(self, key: str, value: object) -> bytes:
        """Returns the bytes that were stored."""
        body = json.dumps(value).encode()
        signed = self._signature(key, body) + body
        self.store.set(key, signed.decode())
        return signed

    def decode(self, key: str, signed: bytes) -> Any:
        """Returns None unless the value was signed with this rank's secret."""
        signature, body = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
        is_genuine = hmac.compare_digest(signature, self._signature(key, body))
        return json.loads(body) if is_genuine else None

    def _signature(self, key: str, body: bytes) -> bytes:
        return secret.derive("store", self._name.encode(), key.encode(), body).hex().encode()


class _Round:
    """Each rank posts a value under one topic, and rank 0 publishes them all."""

    def __init__(
        self, generation: Generation, topic: str, ranks: Iterable[int], deadline: StartupDeadline
    ) -> None:
        self.generation = generation
        self._store = generation.store
        self._own_post = b""
        self._topic = topic
        self._deadline = deadline
        self.missing = set(ranks)  # These have not been seen to post.
        self._has_searched = False

    def post(self, rank: int, value: object) -> None:
        self._own_post = self.generation.write(f"{self._topic}/{rank}", value)

    def has_posted(self, rank: int) -> bool:
        return self._store.check([f"{self._topic}/{rank}"])

    def read(self, rank: int) -> Any:
        """Returns None for a wrong signature, and leaves a refusal for the rank that posted it."""
        key = f"{self._topic}/{rank}"
        signed = self._store.get(key)
        if (value := self.generation.decode(key, signed)) is None:
            self._store.set(_refusal_key(signed), "")
        return value

    def is_refused(self) -> bool:
        return self._store.check([_refusal_key(self._own_post)])

    def publish(self, values: object) -> None:
        self.generation.write(f"{self._topic}/all", values)

    def published(self) -> Any:
        """Returns None until rank 0 has published with this rank's secret."""
        key = f"{self._topic}/all"
        is_there = self._store.check([key])
        return self.generation.decode(key, self._store.get(key)) if is_there else None

    def search(self) -> list[int]:
        """Updates `missing`, and returns the ranks that have posted since the last search."""
        arrived = []
        for rank in sorted(self.missing):
            if self.has_posted(rank):
                arrived.append(rank)
            elif len(self.missing) > 64 and self._deadline.remaining() > 1:
                break  # This spares the store of a large job from being asked about everybody.
        self.missing.difference_update(arrived)
        self._has_searched = True
        return arrived

    def wait_for_posts(self) -> None:
        """Rank 0 calls this between two searches."""
        self._deadline.check(self.missing)
        time.sleep(self._deadline.nap())

    def wait_for_publication(self) -> None:
        """Any other rank calls this between two looks at the published key."""

        def find_missing() -> set[int]:
            self.search()
            return self.missing or {0}

        self._deadline.check_lazily(find_missing)
        time.sleep(self._deadline.nap())

    def store_lost(self) -> Exception:
        is_known = self._has_searched and self.missing
        return self._deadline.error(self.missing if is_known else {0}, _STORE_LOST)


def exchange_peer_info(
    store: dist.Store, rank: int, world_size: int, own: Any, deadline: StartupDeadline
) -> tuple[Generation, dict[int, Any]]:
    """Returns the generation's part of the store, and the info by rank.

    Some ranks are left out if they do not agree on the world's size.
    """
    entry = {"nonce": secrets.token_hex(8), "world_size": world_size, "info": own}
    generation, entries = (
        _collect(store, entry, deadline) if rank == 0 else _join(store, rank, entry, deadline)
    )
    _require_signed(rank, [int(other) for other, theirs in entries.items() if theirs is None])
    return generation, {int(other): theirs["info"] for other, theirs in entries.items()}


def all_gather(
    generation: Generation,
    topic: str,
    rank: int,
    world_size: int,
    own: object,
    deadline: StartupDeadline,
) -> list[Any]:
    posts = _Round(generation, topic, range(1, world_size), deadline)
    try:
        if rank == 0:
            posts.search()
            while posts.missing:
                posts.wait_for_posts()
                posts.search()
            values = [own, *map(posts.read, range(1, world_size))]
            posts.publish(values)
        else:
            posts.post(rank, own)
            while (values := posts.published()) is None:
                posts.wait_for_publication()
    except dist.DistError as error:
        raise posts.store_lost() from error
    _require_signed(rank, [other for other, value in enumerate(values) if value is None])
    return values


def post_ready(generation: Generation, rank: int) -> None:
    """Tells rank 0 that this rank needs the store no longer."""
    # If the store is lost, rank 0 has either seen this or ended, which the engine will report.
    with suppress(dist.DistError):
        # Unlike set(), add() waits for the store, so the key is there before this rank can end.
        generation.store.add(f"ready/{rank}", 1)


def await_ready(
    generation: Generation,
    world_size: int,
    find_gone: Callable[[], list[int]],
    deadline: StartupDeadline,
) -> None:
    """Rank 0 waits here until every other rank has called post_ready()."""
    posts = _Round(generation, "ready", range(1, world_size), deadline)
    try:
        posts.search()
        while posts.missing:
            gone = posts.missing.intersection(find_gone())
            # The store is asked after the engine, since a rank may post and then end in order.
            if failed := [rank for rank in gone if not posts.has_posted(rank)]:
                raise ended_early(failed)
            posts.wait_for_posts()
            posts.search()
    except dist.DistError as error:
        raise posts.store_lost() from error


def first_failure(generation: Generation, failed: int) -> int:
    """Reports a rank that is gone, and returns the first that any rank has reported."""
    try:
        return int(generation.store.compare_set("failed", "", str(failed)))
    except (RuntimeError, ValueError):  # The store is lost, lacks this operation, or has rubbish.
        return failed


def _collect(
    store: dist.Store, own: dict[str, Any], deadline: StartupDeadline
) -> tuple[Generation, dict[str, Any]]:
    world_size = own["world_size"]
    posts = _peer_round(store, own["nonce"], world_size, deadline)
    try:
        store.set(_LATEST, own["nonce"])
        while True:
            arrived = filter(None, map(posts.read, posts.search()))
            if not posts.missing or any(entry["world_size"] != world_size for entry in arrived):
                break
            posts.wait_for_posts()
        # These are read last, since a rank that was restarted meanwhile has replaced its entry.
        others = {str(r): posts.read(r) for r in range(1, world_size) if r not in posts.missing}
        entries = {"0": own} | others
        posts.publish(entries)
    except dist.DistError as error:
        raise posts.store_lost() from error
    return posts.generation, entries


def _join(
    store: dist.Store, rank: int, own: dict[str, Any], deadline: StartupDeadline
) -> tuple[Generation, dict[str, Any]]:
    name, is_earlier = None, False
    posts = _peer_round(store, _UNNAMED, own["world_size"], deadline)
    try:
        while True:
            # Before rank 0 has named a generation, the others post only to see who is missing.
            latest = (
                store.get(_LATEST).decode(errors="replace") if store.check([_LATEST]) else _UNNAMED
            )
            if latest != name:
                name, is_earlier = latest, False
                posts = _peer_round(store, name, own["world_size"], deadline)
                posts.post(rank, own)
            if not is_earlier and (entries := posts.published()) is not None:
                if (entries.get(str(rank)) or {}).get("nonce") == own["nonce"]:
                    return posts.generation, entries
                is_earlier = True
                posts.missing.clear()  # Only rank 0 can end this wait, by naming a new generation.
            if posts.is_refused():
                _require_signed(rank, [0])
            posts.wait_for_publication()
    except dist.DistError as error:
        raise posts.store_lost() from error


def _peer_round(
    store: dist.Store, generation: str, world_size: int, deadline: StartupDeadline
) -> _Round:
    expected = range(0 if generation == _UNNAMED else 1, world_size)
    return _Round(Generation(store, generation), "peer", expected, deadline)


def _refusal_key(signed: bytes) -> str:
    """A rank with another secret can verify nothing, so the key itself names the refused post."""
    return f"refused-{hashlib.sha256(signed).hexdigest()}"


def _require_signed(rank: int, unsigned: list[int]) -> None:
    if unsigned:
        raise MeshError(secret.describe_mismatch(f"rank {rank}", name_ranks(unsigned)))
