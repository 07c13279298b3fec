"""What exists from init() to shutdown(): the engine, and a communicator for each group."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from mesh._bootstrap.placement import Placement
from mesh._bootstrap.rendezvous import Bootstrap
from mesh._bootstrap.store import NoStore
from mesh._errors import MeshError
from mesh._native import C
from mesh._runtime import c10d
from mesh._settings import Settings


class Session:
    def __init__(
        self,
        engine: C.Engine,
        bootstrap: Bootstrap,
        store: dist.Store,
        placement: Placement,
        settings: Settings,
        timeout: float,
    ) -> None:
        self.engine = engine
        self.settings = settings
        self.timeout = timeout
        self.store = store
        self.hosts = bootstrap.hosts
        self.tcp_addresses = bootstrap.tcp_addresses
        self.cores_per_rank = bootstrap.cores_per_rank
        self.unsent_gpu_tensors: dict[int, C.Work] = {}  # Of the latest object, by receiver.
        # An object whose unpacking was interrupted waits here, with its context and tag.
        self.half_received: list[tuple[int, int, tuple[C.ReceivedObject, int, Any]]] = []
        if placement.local_rank is None:
            rank = placement.rank
            placement = dataclasses.replace(
                placement, local_rank=self.hosts[:rank].count(self.hosts[rank])
            )
        self.placement = placement
        self.world = self.engine.open(0, list(range(placement.world_size)), timeout)
        # torch's default group, where that runs on another backend.
        self.adopted_group: dist.ProcessGroup | None = None
        # Python's hook, and the one that torch wrapped around it.
        self.excepthooks: tuple[Any, Any] | None = None
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._foreign_groups: Counter[tuple[object, ...]] = Counter()
        self._communicators: dict[dist.ProcessGroup, C.Communicator] = {}
        self._orphans: list[C.Communicator] = []
        C.set_world(self.world, self.communicator)

    @property
    def is_launched_world(self) -> bool:
        """False once elastic() has formed the world anew."""
        return not isinstance(self.store, NoStore)

    def set_timeout(self, seconds: float) -> None:
        """For the world, and for the groups that are made from now on."""
        self.timeout = self.world.timeout = seconds

    def is_own_process(self) -> bool:
        return self._pid == os.getpid()

    def require_own_process(self) -> None:
        if not self.is_own_process():
            raise MeshError(
                "a forked child cannot join or use the world of its parent, which has called "
                "init(). Start processes with mesh.spawn or multiprocessing's 'spawn' method"
            )

    def is_stale(self) -> bool:
        """Whether the torch world that this one was built on has been destroyed."""
        return self.adopted_group is not None and self.adopted_group is not dist.group.WORLD

    def peek_context(self, ranks: Sequence[int], name: object) -> int:
        """The identity of the next group of these ranks and this name."""
        return _hash(tuple(ranks), name, self.engine.count_name(_hash(tuple(ranks), name), False))

    def next_model(self, members: C.Communicator) -> int:
        """How many models have been distributed over this group, with the next one."""
        name = _hash(tuple(members.ranks), ("models", members.context))
        return self.engine.count_name(name, True) + 1

    def open(self, ranks: Sequence[int], name: object, timeout: float) -> C.Communicator:
        with self._lock:
            communicator = self._open_context(self.peek_context(ranks, name), ranks, timeout)
            self.engine.count_name(_hash(tuple(ranks), name), True)
        return communicator

    def _open_foreign(self, group: dist.ProcessGroup) -> C.Communicator:
        """Opens the communicator for a group of another backend, by torch's name for the group.

        Each member does this on its own first use, which need not be in the same actor call. So
        the count is not the engine's, which would level it among the members after a cancellation.
        """
        ranks = dist.get_process_group_ranks(group)
        name = (tuple(ranks), ("torch", group.group_name))
        context = _hash(*name, self._foreign_groups[name])
        communicator = self._open_context(context, ranks, self.timeout)
        self._foreign_groups[name] += 1
        return communicator

    def _open_context(self, context: int, ranks: Sequence[int], timeout: float) -> C.Communicator:
        while self._orphans:
            self._orphans.pop().close(0)
        return self.engine.open(context, list(ranks), timeout)

    def world_backend(self, on_shutdown: Callable[[bool], None]) -> C.Backend:
        return C.Backend(self.world, on_shutdown, self.group_backend)

    def is_backend(self, backend: object) -> bool:
        return isinstance(backend, C.Backend)

    def group_backend(self, ranks: list[int], name: str | None, timeout: float) -> C.Backend:
        communicator = self.open(ranks, name, timeout)
        on_shutdown = functools.partial(self.close, communicator)
        return C.Backend(communicator, on_shutdown, self.group_backend)

    def close_later(self, communicator: C.Communicator) -> None:
        """For finalizers, which may run in the middle of anything."""
        self._orphans.append(communicator)

    def close(self, communicator: C.Communicator, aborted: bool = False) -> None:
        with self._lock:
            self._communicators = {
                group: other
                for group, other in self._communicators.items()
                if other is not communicator
            }
        communicator.close(0 if aborted else self.settings.linger)

    def communicator(self, group: object) -> C.Communicator | None:
        """The communicator behind any `group=` argument; None if this rank is no member."""
        if group is None:
            return self.world
        if isinstance(group, C.Communicator):
            return group
        if not isinstance(group, dist.ProcessGroup):
            if type(group) is int and group == dist.GroupMember.NON_GROUP_MEMBER:
                warnings.warn(
                    f"mesh: rank {self.placement.rank} is not in this group; nothing was done",
                    stacklevel=2,
                )
                return None
            raise TypeError(f"'group' must be a ProcessGroup or None, not {type(group).__name__}")
        if not c10d.is_registered(group):
            raise ValueError("this group has been destroyed, or belongs to an earlier init()")
        return self._communicators.get(group) or self._attach(group)

    def _attach(self, group: dist.ProcessGroup) -> C.Communicator:
        with self._lock:
            for gone in [known for known in self._communicators if not c10d.is_registered(known)]:
                self.close(self._communicators[gone])  # Other backends do not tell us.
            if group not in self._communicators:
                backend = c10d.cpu_backend(group)
                if isinstance(backend, C.Backend):
                    found = backend.communicator
                elif group is dist.group.WORLD:
                    found = self.world
                else:
                    found = self._open_foreign(group)
                self._communicators[group] = found
            return self._communicators[group]

    def stop(self, crashed: bool, aborted: bool) -> list[str]:
        """Returns a warning for each kind of thing that had to be dropped."""
        C.set_world(None, None)
        self._communicators.clear()
        self.unsent_gpu_tensors.clear()
        if self.excepthooks is not None and sys.excepthook is self.excepthooks[1]:
            sys.excepthook = self.excepthooks[0]
        return self.engine.shutdown(0 if crashed or aborted else self.settings.linger, crashed)

    def destroy_torch_groups(self) -> None:
        if self.adopted_group is None:
            if dist.is_initialized():
                dist.destroy_process_group()
            return
        for group in c10d.registered_groups():
            if isinstance(c10d.cpu_backend(group), C.Backend):
                dist.destroy_process_group(group)


def _hash(*identity: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:8], "little")
