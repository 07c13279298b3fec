"""Fills this process's tensors from one version."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from mesh._errors import MeshError, PeerDiedError
from mesh._native import C
from mesh._weights import manifest
from mesh._weights.directory import Directory, Server, Shard
from mesh._weights.member import Member
from mesh._weights.publisher import Publisher
from mesh._weights.read_plan import Published, ReadPlan
from mesh._weights.replicas import CHUNK_BYTES, Replica, Replicas, lost
from mesh._weights.tensors import PlanCache, Tensors
from mesh._weights.waiting import Wait
from mesh.actor._state import state as actor_state

# A pull without a timeout gives another publisher this long to take over from the last one.
_SECONDS_WITHOUT_PUBLISHER = 5.0


class _Lease(NamedTuple):
    """A version that is neither freed nor overwritten until it is released."""

    version: int
    shards: tuple[Shard, ...]
    servers: dict[str, list[Server]]  # These are for the files of other hosts.


class _Caches:
    """What one pull leaves for the next."""

    def __init__(self) -> None:
        self.plans: PlanCache[ReadPlan] = PlanCache()
        self.manifests: dict[bytes, dict[str, manifest.Entry]] = {}  # The key is the digest.
        self.silent_servers: dict[Server, float] = {}  # Each was last given up at this time.


class Reader:
    def __init__(self, member: Member, publisher: Publisher) -> None:
        self._member = member
        self._publisher = publisher
        self._caches = _Caches()
        self._counts = itertools.count()

    def pull(self, state: Mapping[str, Any], min_version: int, wait: Wait) -> int:
        member, count = self._member, next(self._counts)
        tensors = Tensors(state, is_output=True)
        try:
            lease = self._acquire(count, min_version, wait)
            if lease is None:
                return 0
            pull = _Pull(member, self._publisher, self._caches, lease, wait)
            try:
                pull.run(tensors)
            finally:
                pull.close()
            member.update(wait, pull.require_gpu_owners, "release", count)
        except BaseException:
            with suppress(MeshError):
                member.post("release", count)
            raise
        return lease.version

    def _acquire(self, count: int, min_version: int, wait: Wait) -> _Lease | None:
        member = self._member

        def find_lease(directory: Directory) -> _Lease | None:
            if (version := directory.leases.get((member.token, count))) is None:
                return None
            shards = directory.versions[version]
            files = {shard.contents.file for shard in shards} - {member.host.name}
            return _Lease(version, shards, {file: directory.servers_of(file) for file in files})

        while True:
            lease = member.update(wait, find_lease, "acquire", count, max(min_version, 1))
            if lease is not None or min_version == 0:
                return lease
            self._await_version(min_version, wait)

    def _await_version(self, version: int, wait: Wait) -> None:
        journal = self._member.journal

        def look(directory: Directory) -> tuple[int, str, str, int]:
            gone = directory.why_nobody_can_publish()
            return directory.newest, gone, directory.describe_unfinished(), journal.seen

        def describe() -> str:
            ended = f"; {gone}" if gone else ""
            return f"version {version} of a WeightStore whose newest is {newest}{unfinished}{ended}"

        give_up = math.inf
        while True:
            newest, gone, unfinished, seen = self._member.update(wait, look)
            if newest >= version:
                return
            wait.check(describe)
            now = time.monotonic()
            give_up = min(give_up, now + _SECONDS_WITHOUT_PUBLISHER) if gone else math.inf
            if now >= give_up and wait.seconds == math.inf:
                raise PeerDiedError(f"pull() waited in vain for {describe()}", -1)
            journal.log.sleep(seen, wait)


class _Pull:
    """One pull, from its lease on. It fetches all that it needs before it writes anything."""

    def __init__(
        self, member: Member, publisher: Publisher, caches: _Caches, lease: _Lease, wait: Wait
    ) -> None:
        self._caches = caches
        self._member = member
        self._publisher = publisher
        self._lease = lease
        self._wait = wait
        self._replicas: Replicas | None = None
        self._held: dict[tuple[int, int], Replica] = {}
        self._opened: list[Shard] = []  # This pull reads their GPU memory.
        self._parts: list[C.Extent | torch.Tensor] = []

    def close(self) -> None:
        self._parts.clear()
        if self._replicas is not None:
            self._replicas.close()

    def run(self, tensors: Tensors) -> None:
        shards = self._lease.shards
        plan = self._caches.plans.get(
            tensors,
            [(shard.contents.manifest_digest, _has_ipc(shard)) for shard in shards],
            lambda: ReadPlan(tensors, self._read_manifests(), self._lease.version),
        )
        on_host = [i for i, source in enumerate(plan.sources) if source.gpu is None]
        extents = iter(self._bring([(*plan.sources[i][:2], plan.chunks[i]) for i in on_host]))
        self._parts = [
            next(extents) if gpu is None else self._open(shards[shard], part, gpu)
            for shard, part, gpu in plan.sources
        ]
        if self._held or self._opened:
            # If the lease has ended, because the creator lost its connection to this process, then
            # what has come may belong to a later version.
            self._member.update(self._wait, self.require_gpu_owners)
        with self._member.copying():
            plan.copies.run(tensors, self._parts, into_tensors=True)
        tensors.native.finish_writing()

    def require_gpu_owners(self, directory: Directory) -> None:
        for allocation, contents in self._opened:
            if allocation.owner not in directory.participants:
                raise lost(self._lease.version, contents.publisher, _GPU_MEMORY_IS_GONE)

    def _read_manifests(self) -> list[Published]:
        shards, known = self._lease.shards, self._caches.manifests
        digests = [shard.contents.manifest_digest for shard in shards]
        entries = {digest: known[digest] for digest in digests if digest in known}
        needs = []
        for number, (_, contents) in enumerate(shards):
            if contents.manifest_digest not in entries:
                (ranges := C.ByteRanges()).add(0, contents.manifest_size, [])
                needs.append((number, 0, ranges.split(CHUNK_BYTES)))
        for (number, _, _), extent in zip(needs, self._bring(needs), strict=True):
            pickled = bytes(memoryview(extent)[: shards[number].contents.manifest_size])
            if manifest.digest(pickled) != digests[number]:
                self._member.update(self._wait, lambda _: None)  # This raises if the lease is over.
                raise MeshError(f"version {self._lease.version} has been overwritten")
            entries[digests[number]] = manifest.decode(pickled)
        self._caches.manifests = entries
        return [
            Published(entries[digest], shard.contents.manifest_size, _has_ipc(shard))
            for digest, shard in zip(digests, shards, strict=True)
        ]

    def _bring(self, needs: list[tuple[int, int, list[C.ByteRanges]]]) -> list[C.Extent]:
        """For each shard, part and its chunks, returns memory of this host that has them."""
        extents, remote = [], []
        for number, part, chunks in needs:
            allocation, contents = self._lease.shards[number]
            if part == 0 and contents.file == self._member.host.name:
                if not self._member.is_home:
                    self._member.serve_file()  # The shard then outlives its publisher.
                extents.append(self._member.host.map(allocation.extents[0]).memory)
            else:
                remote.append((self._replica(number, part), chunks))
                extents.append(remote[-1][0].mapped.memory)
        if self._replicas is not None:
            self._replicas.fetch(remote)
        return extents

    def _replica(self, number: int, part: int) -> Replica:
        if (number, part) not in self._held:
            if self._replicas is None:
                self._replicas = Replicas(
                    self._member.host, self._lease.version, self._caches.silent_servers, self._wait
                )
            allocation, contents = self._lease.shards[number]
            extent = allocation.extents[part]
            if part == 0:
                base, servers = extent.offset, self._lease.servers[contents.file]
            else:
                base, servers = 0, [contents.gpu_parts[part - 1].server]
            mapped, is_shared = self._replicas.hold(extent, allocation.stamp)
            replica = Replica(mapped, base, list(servers), contents.publisher, is_shared)
            self._held[number, part] = replica
        return self._held[number, part]

    def _open(self, shard: Shard, part: int, gpu: int) -> torch.Tensor:
        allocation, contents = shard
        self._opened.append(shard)
        # CUDA IPC cannot open a process's own memory.
        if own := self._publisher.on_gpus.get(allocation.extents[part]):
            return own.tensor
        try:
            return C.open_gpu_shared_buffer(contents.gpu_parts[part - 1].ticket, gpu)
        except MeshError:
            self._member.report_the_dead(self._wait)
            self._member.update(self._wait, self.require_gpu_owners)
            raise


_GPU_MEMORY_IS_GONE = "it was on a GPU of that process, which has ended or closed the store"


def _has_ipc(shard: Shard) -> bool:
    parts = shard.contents.gpu_parts
    return bool(parts) and parts[0].server.address.is_local and actor_state.settings.cuda_ipc
