"""All that mesh remembers in this process, in the one object `process`."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import socket

    import torch
    import torch.distributed as dist

    from mesh._runtime.replacement import Replacement
    from mesh._runtime.session import Session
    from mesh._train.sync import Sync
    from mesh._train.watch import Watcher


class CancelScopes(Protocol):
    """What a start-up needs to know about the actor call in which it runs."""

    process_key: int  # The scopes name this process by it.

    def check(self) -> None:
        """Raises if another rank has cancelled the running call."""

    def await_wind_down(self) -> None:
        """Waits until no rank is still inside a cancelled call."""


class BatchObserver(Protocol):
    """elastic() learns from the loaders where one step ends and the next begins."""

    def before_batch(self, loader: Any, starts_pass: bool) -> None:
        """The loop asks for a batch, though the epoch may have none left."""

    def after_batch(self, loader: Any) -> None:
        """The loop is about to get a batch."""

    def after_leaving(self, loader: Any) -> None:
        """The loop has left the pass before its end."""


class TrainingState:
    """The distributed models of this process. None of them is kept alive from here."""

    def __init__(self) -> None:
        # A model that has a group to itself has nothing to sync, and so maps to None.
        self.models: weakref.WeakKeyDictionary[torch.nn.Module, Sync | None]
        self.models = weakref.WeakKeyDictionary()
        self.models_on_groups: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self.syncs: weakref.WeakSet[Sync] = weakref.WeakSet()
        self.serials = itertools.count()
        self.watchers: list[weakref.ref[Watcher]] = []
        self.watchers_by_module: weakref.WeakKeyDictionary[torch.nn.Module, set[Watcher]]
        self.watchers_by_module = weakref.WeakKeyDictionary()
        self.global_hooks: list[object] = []
        # Gradient sync compares the epoch of the shuffled batch that was handed out last.
        self.shuffled_epoch: int | None = None
        self.batch_observer: BatchObserver | None = None
        self.elastic_calls = 0  # This many have returned.
        self.changes_of_ranks = 0  # This counts the worlds that elastic() has left.


class ScriptState:
    """The classes and functions of the user's script. mesh/_launch/script.py explains them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.rank_pid: int | None = None
        self.listener: socket.socket | None = None
        # This gets each class and top-level function that is unpickled here, and its name.
        self.on_arrival: Callable[[Any, str], None] | None = None
        self.definitions: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.versions: Counter[str] = Counter()
        # A child may ask for a function after the call that brought it has returned.
        self.recently_pickled: dict[str, deque[Any]] = {}
        self.fetched: list[Any] = []  # A descendant keeps these, as it keeps what it has imported.
        self.namespaces: dict[str, dict[str, Any]] = {}  # These are the fetched functions' globals.


class ProcessState:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # This is held while a session starts or ends.
        self.session: Session | None = None
        self.replacement: Replacement | None = None  # Such a process has no session of its own.
        self.scopes: CancelScopes | None = None  # Only the process of an actor has these.
        self.has_announced_drop_in = False
        self.has_joined = False  # Whether it has had a session.
        # While this is set, shutdown() only hides the session, and init() brings it back.
        self.keeps_session = False
        self.hidden_session: Session | None = None
        self.device: torch.device | None = None  # This is the one that init() was given.

        # Off Linux there is no session, and init() makes a Gloo world of one if torch has none.
        self.is_alone_on_gloo = False
        self.own_gloo_world: dist.ProcessGroup | None = None

        # get_rank() and get_world_size() note here what they said while it could still change.
        self.early_answers: set[tuple[str, int]] = set()
        # Stores outlive their sessions. Otherwise a rank that is ahead could reach the old store
        # in its next init(), just before a lagging rank 0 closes it.
        self.stores: dict[tuple[object, ...], dist.Store] = {}
        self.groups_lock = threading.RLock()  # torch's tables of groups are not thread-safe.
        self.object_numbers = itertools.count()  # A number pairs an object with its GPU tensors.
        self.private_descriptors: set[int] = set()  # A forked child closes these.
        self._private_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self.training = TrainingState()
        self.script = ScriptState()

    def close_in_forks(self, connection: socket.socket) -> socket.socket:
        self._private_sockets.add(connection)
        return connection

    def check_cancelled(self) -> None:
        if self.scopes is not None:
            self.scopes.check()

    def await_wind_down(self) -> None:
        """Once there is a session, its engine does the waiting."""
        if self.scopes is not None and self.session is None:
            self.scopes.await_wind_down()

    def reset_in_child(self) -> None:
        """The child keeps the session, so that a DataLoader worker still knows its rank."""
        self.lock = threading.RLock()
        self.groups_lock = threading.RLock()
        self.script.lock = threading.RLock()
        if self.script.listener is not None:
            self.script.listener.close()
        self.scopes = self.training.batch_observer = None
        for connection in list(self._private_sockets):
            connection.close()
        while self.private_descriptors:
            os.close(self.private_descriptors.pop())


process = ProcessState()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=process.reset_in_child)
