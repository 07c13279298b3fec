"""A job whose hosts are the ranks of a launcher, with one process on each."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from mesh._bootstrap import network, secret
from mesh._bootstrap.deadline import StartupDeadline
from mesh._bootstrap.placement import master_host, read_placement
from mesh._bootstrap.store import open_store
from mesh._bootstrap.store_exchange import exchange_peer_info
from mesh._errors import MeshError
from mesh._job.base import Job
from mesh._job.process_job import LocalLauncher
from mesh.actor._state import state

_POLL_SECONDS = 0.1


class TorchrunJob(Job):
    """For a script that torchrun, srun, mpirun or a Kubernetes operator starts once on each host.

    state() returns on rank 0. The other ranks serve in it, and exit when the job ends.
    """

    def __init__(self, meshes: Mapping[str, int] | None = None) -> None:
        """The hosts go to the meshes in the order of their ranks. By default all are in `hosts`."""
        self._placement = read_placement()
        size = self._placement.world_size
        super().__init__({"hosts": size} if meshes is None else meshes)
        if self._count != size:
            raise ValueError(
                f"{self._meshes} needs {self._count} host(s), but the launcher has started {size} "
                "process(es). Start one on each host"
            )
        self._store: Any = None  # Rank 0 may serve it, and must until all have read it.

    def apply(self) -> None:
        if self._placement.rank != 0:
            self._serve(self._meet(None))
        super().apply()

    def _make_launcher(self) -> _FirstLauncher:
        if state.has_used_ranks and self._count > 1:
            raise MeshError(
                "a script can have only one TorchrunJob, since its ranks exit with that"
            )
        state.has_used_ranks = True
        return _FirstLauncher(self._master(), self._meet)

    def _master(self) -> str:
        is_local = self._placement.local_job is not None or self._count == 1
        return "127.0.0.1" if is_local else network.with_scope(master_host())

    def _meet(self, invitation: dict[str, Any] | None) -> Any:
        """Returns rank 0's invitation."""
        rank, size = self._placement.rank, self._count
        if size == 1:
            return invitation
        deadline = StartupDeadline(state.settings.startup_timeout, self._placement, lambda: None)
        self._store = self._store or open_store(self._placement, deadline)
        return exchange_peer_info(self._store, rank, size, invitation, deadline)[1][0]

    def _serve(self, invitation: dict[str, Any]) -> None:
        rank = self._placement.rank
        with closing(LocalLauncher(range(rank, rank + 1), "", self._master(), {})) as launcher:
            launcher.start(invitation["port"], invitation["secret"] or os.fsdecode(secret.read()))
            while (status := launcher.commands[0].poll()) is None:
                time.sleep(_POLL_SECONDS)
            if status != 0:
                launcher.check()
        sys.exit(0)


class _FirstLauncher(LocalLauncher):
    """Starts rank 0's own host, and says what the other ranks need to start theirs."""

    def __init__(self, master: str, invite: Callable[[dict[str, Any]], object]) -> None:
        super().__init__(range(1), master if network.is_loopback(master) else "", master, {})
        self._invite = invite
        self._invited: Future[None] = Future()

    def start(self, port: int, key: str) -> None:
        # Without MESH_SECRET, the launcher's store is the only way to the other hosts.
        invitation = {"port": port, "secret": "" if secret.is_set() else key}
        threading.Thread(target=self._send, args=(invitation,), daemon=True).start()
        super().start(port, key)

    def check(self) -> str | None:
        super().check()
        return self._invited.result() if self._invited.done() else "the other ranks to call state()"

    def _send(self, invitation: dict[str, Any]) -> None:
        try:
            self._invite(invitation)
            self._invited.set_result(None)
        except Exception as error:
            self._invited.set_exception(error)
