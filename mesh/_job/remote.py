"""The processes of one mesh on a job's hosts, as the script sees them."""

from __future__ import annotations

import math
import queue
import secrets
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from mesh._errors import MeshError
from mesh.actor._rpc.client import client
from mesh.actor._supervision.processes import (
    ActorEnded,
    Event,
    MeshPlan,
    OnEvent,
    ProcessEnded,
    Spawn,
)

if TYPE_CHECKING:
    from mesh._job.hosts import JobHosts

# A result is held back for at most this long, for what its process had printed before it.
_OUTPUT_SECONDS = 1.0
# A host that has not reported the end of a process this long after the order is not waited for.
_END_SECONDS = 10.0


class RemoteProcesses:
    """It implements Processes, by requests to each host's LocalProcesses."""

    def __init__(
        self, job: JobHosts, plan: MeshPlan, env: Mapping[str, str], on_event: OnEvent
    ) -> None:
        self._job = job
        self._plan = plan
        self._on_event = on_event
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._held: set[int] = set()
        self._due: dict[int, float] = {}  # These have been told to end, and should have by then.
        self._ended: set[int] = set()
        job.meshes[plan.id] = self
        try:
            for host in plan.hosts:
                if loss := job.loss_of(host):
                    raise MeshError(
                        f"cannot start processes on {job.name_of(host)}, which is lost ({loss}). "
                        "Use a slice without it"
                    )
            (port,) = job.ask({plan.hosts[0]: self._message("reserve")})
            layout = {"shape": plan.shape, "hosts": plan.hosts, "job": secrets.token_hex(16)}
            message = self._message("start_mesh", env=env, port=port or 0, **layout)
            job.ask(dict.fromkeys(plan.hosts, message))
        except BaseException:
            self.close()
            raise

    def serve(self, spawn: Spawn) -> None:
        self._job.ask(
            {
                host: self._message("serve", spawn=spawn._replace(ranks=ranks))
                for host, ranks in self._by_host(spawn.ranks).items()
            }
        )

    def withdraw(self, number: int) -> None:
        self._job.tell(
            self._plan.hosts, self._message("tell", method="withdraw", arguments=[number])
        )

    def hold(self, ranks: Sequence[int]) -> None:
        self._held.update(ranks)
        self._tell_hosts_of(ranks, "hold")

    def end(self, ranks: Sequence[int], at_once: bool) -> None:
        self._tell_hosts_of(ranks, "end", at_once)
        self._due = dict.fromkeys(ranks, time.monotonic() + _END_SECONDS) | self._due
        self.wake()

    def wait(self, seconds: float) -> None:
        due = {rank: when for rank, when in self._due.items() if rank not in self._ended}
        seconds = max(0, min([seconds, *(when - time.monotonic() for when in due.values())]))
        try:
            self._report(self._events.get(timeout=None if seconds == math.inf else seconds))
        except queue.Empty:
            late = [rank for rank, when in due.items() if when <= time.monotonic()]
            for host in self._by_host(late):
                text = f"{self._job.name_of(host)} does not answer, so its processes are left to it"
                print(f"mesh: {text}", file=sys.stderr)
            for rank in late:
                self._report(ProcessEnded(rank, "was stopped", ()))

    def _report(self, event: Event | None) -> None:
        if isinstance(event, ProcessEnded) and not event.restarted:
            self._ended.add(event.rank)
        if event is not None:
            self._on_event(event)

    def wake(self) -> None:
        self._events.put(None)

    def relay_output(self) -> None:
        if marked := client().hosts_with_output:
            hosts = marked.intersection(self._plan.hosts)
            marked -= hosts
            with suppress(MeshError):
                self._job.ask({host: {"type": "relay"} for host in hosts}, _OUTPUT_SECONDS)

    def close(self) -> None:
        ranks = range(self._plan.shape.size())
        self.hold(ranks)
        self.end(ranks, True)
        self._job.meshes.pop(self._plan.id, None)

    def on_report(self, kind: str, fields: list[Any]) -> None:
        """This and the next are for the job's thread, which must not wait for the manager."""
        event = ProcessEnded(*fields) if kind == ProcessEnded.__name__ else ActorEnded(*fields)
        self._events.put(event)
        if isinstance(event, ProcessEnded) and not event.restarted:
            self._mark_ended([event.rank])

    def on_lost_host(self, host: str, is_killed: bool) -> None:
        if host in self._plan.hosts:
            ranks = self._plan.ranks_on(self._plan.hosts.index(host))
            how = f"was lost with {self._job.name_of(host)}: {self._job.loss_of(host)}"
            for rank in ranks:
                self._events.put(ProcessEnded(rank, "was stopped" if is_killed else how, ()))
            self._mark_ended(list(ranks))

    def _mark_ended(self, ranks: list[int]) -> None:
        """The ranks of the other hosts may be waiting for these in a start-up."""
        if len(self._held) < self._plan.shape.size():
            message = self._message("tell", method="mark_ended", arguments=[ranks])
            self._job.tell(self._plan.hosts, message)

    def _tell_hosts_of(self, ranks: Sequence[int], method: str, *more: object) -> None:
        for host, own in self._by_host(ranks).items():
            self._job.tell([host], self._message("tell", method=method, arguments=[own, *more]))

    def _by_host(self, ranks: Sequence[int]) -> dict[str, list[int]]:
        by_host: dict[str, list[int]] = {}
        for rank in ranks:
            by_host.setdefault(self._plan.address(rank, 0, "").host, []).append(rank)
        return by_host

    def _message(self, kind: str, **fields: object) -> dict[str, Any]:
        return {"type": kind, "mesh": self._plan.id, **fields}
