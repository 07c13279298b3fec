"""What a store holds, as a deterministic state machine.

Each method that changes it is an event in the store's log. Every process applies the same events in
the same order to a Directory of its own, so all agree on it without a lock or a server.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mesh._rdma.address import Address


class Server(NamedTuple):
    """A window from which other processes read."""

    address: Address
    window: int


@dataclass
class Participant:
    """A process that uses the store. A random token stands for it."""

    name: str
    file: str  # This names its host's file of weights.
    is_home: bool  # Whether it is on the host that has the log.
    server: Server | None = None  # It serves that file to other hosts.
    joined_at: int = 0  # This was the latest stamp when it joined.
    last_version: int = 0  # This is the number that its latest commit was given.


class Extent(NamedTuple):
    """A place in the file of weights, which is the same on every host and is never used again."""

    offset: int
    size: int
    span: int  # This is the size together with what a replica needs behind it.


class Allocation(NamedTuple):
    """One process's memory for one version: an extent on its host, and one for each GPU."""

    owner: int
    stamp: int  # This tells the versions apart that have used these extents.
    extents: tuple[Extent, ...]


class GpuPart(NamedTuple):
    ticket: bytes  # This opens it by CUDA IPC.
    server: Server


class Contents(NamedTuple):
    """How to read what a publisher has written."""

    publisher: str  # This is its name.
    file: str
    manifest_size: int  # The manifest lies at the front of the first extent.
    manifest_digest: bytes
    gpu_parts: tuple[GpuPart, ...]  # These belong to the extents after the first.


class Shard(NamedTuple):
    allocation: Allocation
    contents: Contents


class Turn(NamedTuple):
    """One rank's call of publish(). The calls with one group and sequence make a version."""

    group: str
    size: int
    position: int
    sequence: int
    # If a restarted world may have the same group, this is the rank's own name for its world.
    own_world: str = ""


@dataclass
class _Pending:
    version: int
    shards: dict[int, Shard] = field(default_factory=dict)  # The key is the position.


@dataclass
class _Group:
    """Ranks that publish together, without waiting for each other."""

    size: int
    tokens: dict[int, int] = field(default_factory=dict)  # These are the living ranks, by position.
    sequences: dict[int, int] = field(default_factory=dict)  # Each rank has come this far.
    worlds: dict[int, str] = field(default_factory=dict)  # This has each rank's Turn.own_world.
    stamps: dict[int, int] = field(default_factory=dict)  # Each rank was last heard of then.
    latest: int = 0  # This is the highest sequence so far.
    # Only the oldest and the newest unfinished version are kept, so a slow rank costs no memory.
    pending: dict[int, _Pending] = field(default_factory=dict)
    # A slow rank must return the same numbers later. These are runs of [sequence, version, count].
    numbers: list[list[int]] = field(default_factory=list)

    def find_number(self, sequence: int) -> int | None:
        """A sequence that failed on the fastest rank shares the number of the next one."""
        for first, version, count in self.numbers:
            if sequence < first + count:
                return version + max(0, sequence - first)
        return None

    def add_number(self, sequence: int, version: int) -> None:
        run = self.numbers[-1] if self.numbers else None
        if run and (run[0] + run[2], run[1] + run[2]) == (sequence, version):
            run[2] += 1
        else:
            self.numbers.append([sequence, version, 1])

    def is_restarted_by(self, turn: Turn, joined_at: int) -> bool:
        """In doubt it says yes, since to lose a version is better than to mix two."""
        if turn.position in self.worlds:
            return self.worlds[turn.position] != turn.own_world
        gone = self.sequences.keys() - self.tokens.keys()
        return bool(turn.own_world) and any(self.stamps[at] <= joined_at for at in gone)

    def can_finish_a_version(self) -> bool:
        gone = self.sequences.keys() - self.tokens.keys()
        is_awaited = any(gone <= one.shards.keys() for one in self.pending.values())
        return bool(self.tokens) and (not gone or is_awaited)


class Directory:
    def __init__(self) -> None:
        self.is_closed = False
        self.creator: int | None = None
        self.participants: dict[int, Participant] = {}
        self.newest = 0
        self.versions: dict[int, tuple[Shard, ...]] = {}  # The newest, and those being read.
        self.leases: dict[tuple[int, int], int] = {}  # For a token and its count, the version.
        self.writing: dict[int, Allocation] = {}
        # Fresh memory is several times slower to fill, so a publisher keeps its last but one.
        self.spares: dict[int, Allocation] = {}
        self.end_of_file = 0
        self.frees = 0  # This rises whenever extents are given up.
        self._lost_publisher = ""  # This names the one that has left last.
        self._groups: dict[str, _Group] = {}
        self._last_number = 0
        self._last_stamp = 0

    # These only look.

    def live_extents(self) -> list[Extent]:
        pending = [one for group in self._groups.values() for one in group.pending.values()]
        allocations = [*self.writing.values(), *self.spares.values()]
        for shards in (*self.versions.values(), *(one.shards.values() for one in pending)):
            allocations += [shard.allocation for shard in shards]
        return sorted(extent for allocation in allocations for extent in allocation.extents)

    def servers_of(self, file: str) -> list[Server]:
        return [p.server for p in self.participants.values() if p.file == file and p.server]

    def why_nobody_can_publish(self) -> str:
        """This is empty while some process is likely to add a version."""
        if self.writing or any(group.can_finish_a_version() for group in self._groups.values()):
            return ""
        if self._lost_publisher:
            return f"its last publisher, {self._lost_publisher}, has ended or closed the store"
        is_alone = len(self.participants) == 1 and self.creator not in self.participants
        return "its creator and all its other users have ended" if is_alone else ""

    def describe_unfinished(self) -> str:
        texts = []
        for group in self._groups.values():
            for one in group.pending.values():
                late = [str(at) for at in range(group.size) if at not in one.shards]
                names = ", ".join(late[:8]) + ", ..." * (len(late) > 8)
                texts.append(
                    f"; version {one.version} lacks the shards of {len(late)} of its mesh's "
                    f"{group.size} ranks ({names})"
                )
        if self.newest < self._last_number and not texts:
            texts.append(f"; version {self._last_number} was skipped, since a rank failed in it")
        if len(self.participants) == 1 and self.creator in self.participants and not self.newest:
            texts.append("; no other process has this store open")
        return "".join(texts)

    # These are the events. Each comes from the process `token`.

    def apply(self, event: str, token: int, arguments: tuple[object, ...]) -> None:
        if not self.is_closed and (event == "join" or token in self.participants):
            getattr(self, f"_on_{event}")(token, *arguments)

    def _on_join(self, token: int, name: str, file: str, is_home: bool) -> None:
        self.creator = token if self.creator is None else self.creator
        self.participants[token] = Participant(name, file, is_home, joined_at=self._last_stamp)

    def _on_serve(self, token: int, server: Server) -> None:
        self.participants[token].server = server

    def _on_leave(self, token: int, may_return: bool = False) -> None:
        """Anybody may report this of a process that has died. One that has closed may return."""
        name = self.participants.pop(token).name
        self.leases = {lease: held for lease, held in self.leases.items() if lease[0] != token}
        if self.writing.pop(token, None):
            self.frees += 1
            self._lost_publisher = name
        self.frees += self.spares.pop(token, None) is not None
        for group in self._groups.values():
            for position in [at for at, member in group.tokens.items() if member == token]:
                del group.tokens[position]
                later = [s for s in group.pending if s > group.sequences[position]]
                self._drop_pending(group, [] if may_return else later)
                self._lost_publisher = name
        self._retire_unused()
        if token == self.creator:
            # It was their way to the log.
            for other in [t for t, one in self.participants.items() if not one.is_home]:
                self._on_leave(other)

    def _on_close(self, token: int) -> None:
        # A pull that is under way must not read zeros. Its memory goes when the file is closed.
        self.versions = {version: self.versions[version] for version in self.leases.values()}
        self.participants, self.writing, self.spares, self._groups = {}, {}, {}, {}
        self.is_closed = True
        self.frees += 1

    def _on_begin(self, token: int, sizes: tuple[tuple[int, int], ...]) -> None:
        """Each of `sizes` is an extent's size and span."""
        self.frees += token in self.writing
        spare = self.spares.pop(token, None)
        if spare is not None and tuple(extent[1:] for extent in spare.extents) == sizes:
            extents = list(spare.extents)
        else:
            self.frees += spare is not None
            extents = []
            for size, span in sizes:
                extents.append(Extent(self.end_of_file, size, span))
                self.end_of_file += span
        self._last_stamp += 1
        self.writing[token] = Allocation(token, self._last_stamp, tuple(extents))

    def _on_commit(self, token: int, turn: Turn, contents: Contents) -> None:
        shard = Shard(self.writing.pop(token), contents)
        group = self._enter(token, turn)
        version = group.find_number(turn.sequence)
        if version is None:
            version = self._last_number = self._last_number + 1
            group.add_number(turn.sequence, version)
        self.participants[token].last_version = version
        if turn.sequence > group.latest:
            group.latest = turn.sequence
            self._drop_pending(group, sorted(group.pending)[1:])
            group.pending[turn.sequence] = _Pending(version)
        pending = group.pending.get(turn.sequence)
        if pending is None:
            self._keep_as_spares([shard])
            return
        pending.shards[turn.position] = shard
        if len(pending.shards) == group.size:
            del group.pending[turn.sequence]
            group.numbers = [run for run in group.numbers if run[0] + run[2] > turn.sequence]
            self.versions[version] = tuple(pending.shards[at] for at in range(group.size))
            self.newest = max(self.newest, version)
            self._retire_unused()

    def _on_abandon(self, token: int, turn: Turn | None) -> None:
        """A call of publish() has failed, perhaps after its commit."""
        self.frees += self.writing.pop(token, None) is not None
        if turn is None:
            return
        known = self._groups.get(turn.group)
        if known is None or known.sequences.get(turn.position, 0) < turn.sequence:
            group = self._enter(token, turn)
            group.latest = max(group.latest, turn.sequence)
            self._drop_pending(group, {turn.sequence} & group.pending.keys())

    def _on_acquire(self, token: int, count: int, min_version: int) -> None:
        if self.newest >= min_version:
            self.leases[token, count] = self.newest

    def _on_release(self, token: int, count: int) -> None:
        if self.leases.pop((token, count), self.newest) != self.newest:
            self._retire_unused()

    def _enter(self, token: int, turn: Turn) -> _Group:
        group = self._groups.get(turn.group)
        if group is not None and group.is_restarted_by(turn, self.participants[token].joined_at):
            self._drop_pending(group, list(group.pending))
            group = None
        if group is None:
            group = self._groups[turn.group] = _Group(turn.size)
        passed = range(group.sequences.get(turn.position, 0) + 1, turn.sequence)
        self._drop_pending(group, [sequence for sequence in group.pending if sequence in passed])
        group.tokens[turn.position] = token
        group.worlds[turn.position] = turn.own_world
        group.stamps[turn.position] = self._last_stamp
        group.sequences[turn.position] = turn.sequence
        return group

    def _drop_pending(self, group: _Group, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            self._keep_as_spares(group.pending.pop(sequence).shards.values())

    def _retire_unused(self) -> None:
        for version in sorted(self.versions.keys() - self.leases.values() - {self.newest}):
            # Publishers that take turns must not each keep a version's worth of memory.
            self.frees += bool(self.spares)
            self.spares = {}
            self._keep_as_spares(self.versions.pop(version))
        for name, group in list(self._groups.items()):
            overtaken = [s for s, one in group.pending.items() if one.version < self.newest]
            self._drop_pending(group, overtaken)
            if not group.tokens and not group.pending:
                del self._groups[name]

    def _keep_as_spares(self, shards: Iterable[Shard]) -> None:
        for allocation, _ in shards:
            is_wanted = allocation.owner in self.participants
            self.frees += not is_wanted or allocation.owner in self.spares
            if is_wanted:
                self.spares[allocation.owner] = allocation
