"""How an actor is reached. All that knows about sockets and shared memory is here."""

from __future__ import annotations

import select
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Generic, NamedTuple, TypeVar

from mesh._bootstrap import sockets as _sockets
from mesh._errors import MeshError
from mesh._native import C
from mesh.actor._rpc.messages import Parcels, shelf

AGENT = "mesh.agent"
SOCKET_PREFIX = "mesh-actor-"
# Waking a sleeper takes longer than a whole call, so a wait spins for this long.
ALERT_SECONDS = 0.001


class Address(NamedTuple):
    mesh: str  # Names the mesh of processes, among all.
    rank: int  # The process, in that mesh.
    number: int  # The actor, in that mesh. Zero is each process's agent.
    name: str

    @property
    def socket_name(self) -> str:
        return f"{SOCKET_PREFIX}{self.mesh}-{self.rank}-{self.number}"

    @property
    def agent(self) -> Address:
        return Address(self.mesh, self.rank, 0, AGENT)

    def __str__(self) -> str:
        return f"{self.name!r} on rank {self.rank}"


def listen(address: Address) -> int:
    """Callers can connect and post from now on, though the actor's process may not exist yet."""
    return _sockets.listen(address.socket_name).detach()


def dial(address: Address, token: int) -> C.Channel | None:
    """None if the actor is gone. `token` tells the actor which process calls."""
    connection = _sockets.connect(address.socket_name)
    if connection is None:
        return None
    channel = C.Channel(connection.detach())
    with _borrowed(channel) as borrowed, suppress(ConnectionError):
        socket.send_fds(borrowed, [str(token).encode()], [channel.rings_file], socket.MSG_NOSIGNAL)
    return channel


def greet(connection: socket.socket) -> tuple[C.Channel, int] | None:
    """The actor's end of an accepted, readable connection, and its caller's token."""
    with connection, suppress(ConnectionError):
        token, files = _receive(connection)
        if files and token.isdigit():
            return C.Channel(connection.detach(), files[0]), int(token)
    return None


def _receive(connection: socket.socket) -> tuple[bytes, list[int]]:
    flags = socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
    data, rights, result, _ = connection.recvmsg(32, socket.CMSG_SPACE(4), flags)
    if result & socket.MSG_CTRUNC:
        raise MeshError(
            "could not receive shared memory; raise the limit on open files (ulimit -n)"
        )
    return data, list(memoryview(rights[0][2]).cast("i")) if rights else []


@contextmanager
def _borrowed(channel: C.Channel) -> Iterator[socket.socket]:
    borrowed = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, channel.fileno())
    try:
        borrowed.settimeout(None)
        yield borrowed
    finally:
        borrowed.detach()


class Connection:
    def __init__(self, channel: C.Channel) -> None:
        self.channel = channel
        self.backlog: deque[tuple[bytes, Parcels | None]] = deque()  # The ring has no room yet.
        self.unread: deque[tuple[int, Parcels]] = deque()  # By the number of their letter.
        self.unread_bytes = 0
        self.hung_up = False
        self._shared_heap = self._has_peer_heap = False

    def post(self, letter: bytes, parcels: Parcels | None) -> None:
        if parcels is not None or self.backlog or not self.channel.try_post(letter):
            self.backlog.append((letter, parcels))
            self.flush()

    def count_sent(self) -> int:
        return self.channel.letters_posted + len(self.backlog)

    def flush(self) -> None:
        """Posts what now has room, and lets go of the parcels that have been read."""
        while self.backlog:
            letter, parcels = self.backlog[0]
            if parcels is not None and not self._shared_heap:
                with _borrowed(self.channel) as borrowed, suppress(ConnectionError):
                    heap = shelf().anchor.heap_file
                    socket.send_fds(borrowed, [b"heap"], [heap], socket.MSG_NOSIGNAL)
                self._shared_heap = True
            if parcels is not None:
                # Before the letter is out, so that Ctrl-C cannot free what it points to.
                self.unread.append((self.channel.letters_posted + 1, parcels))
            posted = self.channel.letters_posted
            try:
                self.channel.try_post(letter)
            finally:
                if self.channel.letters_posted != posted:
                    self.backlog.popleft()
            if self.channel.letters_posted == posted:
                if parcels is not None:
                    self.unread.pop()
                break
            self.unread_bytes += parcels.bytes if parcels else 0
        while self.unread and self.unread[0][0] <= self.channel.letters_taken:
            self.unread_bytes -= self.unread.popleft()[1].bytes

    def in_peer_heap(self, offset: int, size: int) -> memoryview:
        if not self._has_peer_heap:
            self.read_socket()
        return self.channel.in_peer_heap(offset, size)

    def read_socket(self) -> None:
        with _borrowed(self.channel) as borrowed, suppress(BlockingIOError):
            while not self.hung_up:
                with suppress(ConnectionResetError):  # What was sent before it still follows.
                    data, files = _receive(borrowed)
                    self.hung_up = not data
                    if files:
                        self.channel.set_peer_heap(files[0])
                        self._has_peer_heap = True


Kind = TypeVar("Kind", bound=Connection)


class Switchboard(Generic[Kind]):
    """Connections that one thread at a time waits on. Any thread may add one."""

    def __init__(self) -> None:
        # Replaced, and never changed, so that a waiting thread can go on with the old ones.
        self.connections: list[Kind] = []
        self.channels = C.Channels([])
        self.events = select.epoll()
        self._by_socket: dict[int, Kind] = {}

    def add(self, connection: Kind) -> None:
        connection.channel.set_asleep(True)  # A sleeper has not seen it yet.
        self._by_socket[connection.channel.fileno()] = connection
        self._update()
        self.events.register(connection.channel.fileno(), select.EPOLLIN)

    def remove(self, connection: Kind) -> None:
        if self._by_socket.pop(connection.channel.fileno(), None):
            self._unwatch(connection.channel.fileno())
            self._update()

    def set_asleep(self, asleep: bool) -> list[Kind]:
        """Returns the connections that have letters. With those, there must be no sleep."""
        return [c for c in self.connections if c.channel.set_asleep(asleep)]

    def poll(self, timeout: float) -> list[int]:
        """Reads the sockets that are ready. Returns those that belong to no connection."""
        others = []
        for file, _ in self.events.poll(timeout):
            if connection := self._by_socket.get(file):
                connection.read_socket()
                if connection.hung_up:
                    self._unwatch(file)  # It would stay ready for ever.
            else:
                others.append(file)
        return others

    def _unwatch(self, file: int) -> None:
        with suppress(FileNotFoundError):
            self.events.unregister(file)

    def _update(self) -> None:
        self.connections = list(self._by_socket.values())
        self.channels = C.Channels([connection.channel for connection in self.connections])
