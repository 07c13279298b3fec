"""Takes further hosts into a running job of `mesh run --nnodes MIN:MAX`.

Any launcher can do that, so nothing depends on node 0. Each listens at --master-port on its own
host. One that has lost its way to node 0 also dials --master-addr, in case a new launcher has been
started there, and invites it.
"""

from __future__ import annotations

import dataclasses
import math
import time
from contextlib import suppress

from mesh._bootstrap import network
from mesh._bootstrap.job_log import JobLog
from mesh._errors import MeshError
from mesh._launch.link import Link, Links, Message
from mesh._launch.meeting import INVITATION, Hello, Meeting, NodeFlags, read_hello, refuse, terms_of

_TEND_SECONDS = 0.25


class Latecomers:
    def __init__(self, links: Links, flags: NodeFlags, meeting: Meeting, log: JobLog) -> None:
        self._links = links
        self._flags = flags
        self._name = meeting.name
        self._place = meeting.place
        self._log = log
        self._waiting: dict[Link, Hello] = {}
        self._is_dialling = False
        self._next_tending = 0.0

    def hear(self, link: Link, message: Message) -> None:
        """Takes the first message of a launcher that is no part of the job."""
        flags = self._flags
        if not flags.is_range:
            reason = (
                f"the job at this address and port has already started with all of its "
                f"{flags.most_nodes} nodes, so there is no place for another --node-rank "
                f"{message.get('node')}"
            )
            return refuse(self._links, link, reason)
        if message == INVITATION:
            return self._links.drop(link)
        try:
            self._waiting[link] = read_hello(message, self._name, terms_of(flags))
        except MeshError as error:
            refuse(self._links, link, str(error))
            self.forget(link)
        return None

    def forget(self, link: Link) -> None:
        self._waiting.pop(link, None)
        if link is self._links.dialled:
            self._is_dialling = False

    def tend(self, is_orphan: bool) -> float:
        """Returns the seconds until the next call is due."""
        flags, now = self._flags, time.monotonic()
        if not flags.is_range:
            return math.inf
        if now >= self._next_tending:
            self._next_tending = now + _TEND_SECONDS
            if not self._links.is_listening:
                with suppress(OSError):  # Another launcher of this host has the port.
                    self._links.listen(flags.master_addr, flags.master_port)
            if is_orphan and not self._is_dialling and not self._listens_at_master():
                self._links.dial(flags.master_addr, flags.master_port, INVITATION)
                self._is_dialling = True
        return self._next_tending - now

    def admit(self, linked: int) -> tuple[Link, str] | None:
        """Lets one launcher start its ranks, if elastic() is running and has room."""
        log = self._log
        if not self._waiting or not log.refresh().contacts or log.most_completions:
            return None
        if max(log.launchers, 1 + linked) >= self._flags.most_nodes:
            return None
        link, hello = next(iter(self._waiting.items()))
        del self._waiting[link]
        # These numbers only name the ranks until they have joined.
        place = self._place
        self._place = dataclasses.replace(
            place, nnodes=place.nnodes + 1, world_size=place.world_size + hello.nprocs
        )
        theirs = dataclasses.replace(self._place, node=place.nnodes, first_rank=place.world_size)
        start = {"name": self._name, "place": dataclasses.asdict(theirs), "contacts": log.contacts}
        link.send({"type": "start", **start})
        return link, hello.name_as(theirs.node)

    def refuse_all(self) -> None:
        while self._waiting:
            reason = "the job has ended, and never had room for this host inside mesh.elastic()"
            refuse(self._links, self._waiting.popitem()[0], reason)

    def _listens_at_master(self) -> bool:
        return self._links.is_listening and network.is_own(self._flags.master_addr)
