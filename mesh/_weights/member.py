"""This process as one of a store's participants. All its handles of that store share the object."""

from __future__ import annotations

import copy
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

from mesh._errors import MeshError
from mesh._native import C
from mesh._rdma.address import own_name
from mesh._rdma.service import new_id, services
from mesh._weights import host_file
from mesh._weights.directory import Directory, Extent, Server
from mesh._weights.journal import Journal, encode
from mesh._weights.log import LocalLog, Log, RemoteLog, closed_error
from mesh._weights.waiting import PATIENCE, Wait
from mesh.actor._state import state

Result = TypeVar("Result")

# This often, a process looks for the dead and for memory to free, even if nobody calls the store.
_WATCH_SECONDS = 0.5


class Identity(NamedTuple):
    """What a pickled handle carries."""

    store: str
    home: str  # This is the machine of the creator, which has the log.
    log: Server | None = None  # The creator serves the log to other hosts.


class Member:
    def __init__(self, identity: Identity, wait: Wait, *, creates: bool = False) -> None:
        self.identity = identity
        self.is_creator = creates
        self.is_home = identity.home == state.machine
        self.token = new_id()
        self.name = own_name()
        self.on_free: Callable[[list[Extent], int], None] | None = None
        self.on_end: Callable[[], None] | None = None
        self._lock = threading.RLock()
        self._exposures: list[C.Exposure] = []
        self._log_window = 0
        self._file_server: Server | None = None
        self._frees = 0
        self._end: Exception | None = None
        self._has_ended = threading.Event()
        self._is_closing = False
        self._copying: set[int] = set()  # These threads are writing tensors.
        self.host, log = self._open(wait)
        self.journal = Journal(log)
        try:
            self.update(wait, lambda _: None, "join", self.name, self.host.name, self.is_home)
        except BaseException:
            self.leave()
            raise

    def _open(self, wait: Wait) -> tuple[host_file.HostFile, Log]:
        store = self.identity.store
        if not self.is_home:
            if self.identity.log is None:
                raise MeshError(
                    "this WeightStore was pickled by a forked child of its creator, so other hosts "
                    "cannot reach it; pickle it in the creator"
                )
            log = RemoteLog(self.identity.log, last_record=encode("leave", self.token))
            return host_file.join_elsewhere(store), log
        if self.is_creator:
            host = host_file.create_at_home(store)
        elif (host := host_file.join_at_home(store, wait)) is None:  # type: ignore[assignment]
            raise MeshError(
                "the WeightStore has been closed, or every process that had it on its creator's "
                "host has ended"
            )
        return host, LocalLog(host.log_file(), self.token)

    @classmethod
    def create(cls) -> Member:
        return cls(Identity(secrets.token_hex(12), state.machine), Wait(""), creates=True)

    def start_watching(self) -> None:
        threading.Thread(target=self._watch, name="mesh-weights", daemon=True).start()

    # These talk to the directory.

    def update(
        self, wait: Wait, look: Callable[[Directory], Result], event: str = "", *arguments: object
    ) -> Result:
        """Adds the event, if any, and looks at the directory afterwards.

        If this returns, the process has been a participant without a break, so all its leases have
        held until now.
        """
        return self._update(encode(event, self.token, *arguments) if event else b"", wait, look)

    def post(self, event: str, *arguments: object) -> None:
        """Adds an event without waiting, after a call has failed."""
        self.journal.log.post(encode(event, self.token, *arguments))

    def _update(self, records: bytes, wait: Wait, look: Callable[[Directory], Result]) -> Result:
        def check_and_look(directory: Directory) -> tuple[Result | None, _Live | None]:
            live = None
            if directory.frees != self._frees:
                live = _Live(directory.frees, directory.live_extents(), directory.end_of_file)
            if self.token not in directory.participants:
                self._end = self._end or closed_error()
                return None, live
            return look(directory), live

        self._require_open()
        try:
            result, live = self.journal.update(records, wait, check_and_look)
        except MeshError as error:
            if self.journal.log.is_lost:
                self.leave(error)
            self._require_open()
            raise
        if live is not None:
            self._free_all_but(live)
        if self._end is not None:
            self.leave()
            self._require_open()
        return result  # type: ignore[return-value]

    def _require_open(self) -> None:
        if self._end is not None:
            raise copy.copy(self._end)  # One exception for all calls would keep their frames alive.

    def _free_all_but(self, live: _Live) -> None:
        self.host.free_all_but(live.extents, live.end)
        if (on_free := self.on_free) is not None:
            on_free(live.extents, live.end)
        self._frees = live.frees

    def report_the_dead(self, wait: Wait) -> None:
        """The creator reports those of other hosts, when their connections end."""
        tokens = self.update(wait, lambda d: [t for t, p in d.participants.items() if p.is_home])
        if dead := self.journal.log.find_dead(tokens):
            self._update(b"".join(encode("leave", token) for token in dead), wait, lambda _: None)

    def _watch(self) -> None:
        while not self._has_ended.wait(_WATCH_SECONDS):
            with suppress(MeshError):  # The next call of the store raises it.
                self.report_the_dead(Wait("", warns=False))

    # These let other hosts in.

    def describe_for_others(self) -> Identity:
        """This is for the creator."""
        with self._lock:
            self._require_open()
            service = services.own()
            if not self._log_window:
                assert isinstance(self.journal.log, LocalLog)
                window = new_id()
                self._exposures.append(self.journal.log.shared.expose(service.native, window))
                self._log_window = window
            self.serve_file()
            return self.identity._replace(log=Server(service.address(), self._log_window))

    def serve_file(self) -> None:
        """Lets other hosts read this host's file from this process."""
        with self._lock:
            service, known = services.own(), self._file_server
            address = service.address(towards=self.home_ip)
            if known is not None and known.address == address:
                return
            self._require_open()
            window = new_id() if known is None else known.window
            if known is None:
                self._exposures.append(self.host.file.expose(service.native, window))
            self.post("serve", Server(address, window))
            self._file_server = Server(address, window)

    @property
    def home_ip(self) -> str:
        """This is empty on the home host itself."""
        return "" if self.is_home or self.identity.log is None else self.identity.log.address.ip

    # These end it.

    @contextmanager
    def copying(self) -> Iterator[None]:
        """close() would end the lease of a pull, and so waits for this block."""
        try:
            self._copying.add(threading.get_ident())
            if self._is_closing:
                raise closed_error()
            yield
        finally:
            self._copying.discard(threading.get_ident())

    def close(self) -> None:
        """The creator ends the store for everybody, and any other process only leaves it."""
        self._is_closing = True
        while self._copying - {threading.get_ident()}:
            time.sleep(0.001)
        if self.is_creator:
            with suppress(MeshError):
                self.update(Wait("close()"), lambda _: None, "close")
        elif self._end is None:
            # Readers must hear of it before this process frees what it holds on a GPU.
            with suppress(MeshError):
                self.update(Wait("close()", PATIENCE), lambda _: None, "leave", True)
        self.leave()

    def leave(self, why: Exception | None = None) -> None:
        with self._lock:
            self._end = self._end or copy.copy(why) or closed_error()
            self._has_ended.set()
            self.journal.log.close()
            while self._exposures:
                self._exposures.pop().withdraw()
            self.host.close()
            on_end, self.on_end, self.on_free = self.on_end, None, None
        if on_end is not None:
            on_end()


class _Live(NamedTuple):
    frees: int
    extents: list[Extent]
    end: int
