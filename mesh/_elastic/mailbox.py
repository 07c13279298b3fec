"""One-way messages between the processes inside elastic(), which outlast any world.

A sender needs no answer from the receiver, unlike on the engine's connections. So a rank that is
stopped finds its messages when it wakes, even if their senders have ended by then. The kernels also
tell the three cases apart on which a quorum depends: a process that has died refuses a connection,
one that is stopped or busy accepts it, and a host that is cut off does neither.

A message is a line of JSON behind its HMAC, whose key is the receiver's own. No thread runs here.
"""

from __future__ import annotations

import enum
import errno
import hmac
import json
import math
import os
import secrets
import select
import socket
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

from mesh._bootstrap import network, secret
from mesh._bootstrap.contact import Contact
from mesh._bootstrap.job_log import LAUNCHER_VARIABLE
from mesh._errors import MeshError
from mesh._runtime.state import process

Message = dict[str, Any]

# A host is unreachable once its kernel has not answered for this long.
SILENCE_SECONDS = 4
_REDIAL_SECONDS = 0.01
_SIGNATURE_BYTES = 64
# A connection begins with an empty message, so a stranger can make us keep only this much.
_LONGEST_FIRST_LINE = 256
_MOST_STRANGERS = 128


class Reach(enum.Enum):
    DIALLING = enum.auto()
    OPEN = enum.auto()
    UNREACHABLE = enum.auto()
    DEAD = enum.auto()


def _sign(receiver: Contact, body: bytes) -> bytes:
    return secret.derive("mailbox", receiver.id.encode(), body).hex().encode()


def _encode(receiver: Contact, message: Message) -> bytes:
    body = json.dumps(message).encode()
    return _sign(receiver, body) + body + b"\n"


class _Outgoing:
    """The connection to one process. It dials again until that process is known to be dead."""

    def __init__(self, contact: Contact, own_host: str) -> None:
        self.reach = Reach.DIALLING
        self.was_unreachable = False
        self.socket: socket.socket | None = None
        self.unsent = bytearray()
        self._contact = contact
        self._own_host = own_host
        self._is_connected = False
        self._dialled_at = -math.inf
        self._silent_since = time.monotonic()
        # A new connection repeats these, since they may have been lost with the old one.
        self._lines = {_encode(contact, {}): None}

    @property
    def events(self) -> int:
        return select.POLLIN | select.POLLOUT * bool(self.unsent)

    def send(self, message: Message) -> None:
        line = _encode(self._contact, message)
        self._lines[line] = None
        self.unsent += line
        self.advance()

    def advance(self) -> None:
        now = time.monotonic()
        if self.reach is Reach.DEAD:
            return
        try:
            pause = 1 if self.reach is Reach.UNREACHABLE else _REDIAL_SECONDS
            if self.socket is None and now - self._dialled_at >= pause:
                self._dial(now)
            if self.socket is not None:
                self._exchange(self.socket)
        except ConnectionRefusedError:
            self.close()
            self.reach = Reach.DEAD
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            if self._is_connected:
                is_silent = not isinstance(error, ConnectionError)
                self.reach, self._silent_since = Reach.DIALLING, now - SILENCE_SECONDS * is_silent
            self.close()
        if self.reach is Reach.DIALLING and now - self._silent_since >= SILENCE_SECONDS:
            self.reach, self.was_unreachable = Reach.UNREACHABLE, True

    def close(self) -> None:
        if self.socket is not None:
            self.socket.close()
        self.socket, self._is_connected = None, False

    def _dial(self, now: float) -> None:
        self._dialled_at, self.unsent = now, bytearray(b"".join(self._lines))
        family, address = self._contact.address(self._own_host)
        self.socket = process.close_in_forks(socket.socket(family))
        self.socket.setblocking(False)
        if family != socket.AF_UNIX:
            network.notice_silence(self.socket, SILENCE_SECONDS)
        if (code := self.socket.connect_ex(address)) not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))
        # While nobody listens on this host, the kernel may connect that very port to itself.
        if self.socket.getsockname() == address:
            raise ConnectionRefusedError

    def _exchange(self, connection: socket.socket) -> None:
        with suppress(BlockingIOError):
            if self.unsent:
                del self.unsent[: connection.send(self.unsent, socket.MSG_NOSIGNAL)]
                self.reach, self._is_connected = Reach.OPEN, True
        with suppress(BlockingIOError):
            connection.recv(1)  # The receiver never writes, so this can only be the end.
            raise ConnectionResetError


class _Incoming:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.is_proven = False
        self._buffer = bytearray()

    def read(self, own: Contact, messages: list[Message]) -> bool:
        """Appends what has come, and returns False if the connection is of no further use."""
        while True:
            try:
                data = self.socket.recv(1 << 20 if self.is_proven else _LONGEST_FIRST_LINE)
            except BlockingIOError:
                return True
            except OSError:
                return False
            self._buffer += data
            if b"\n" in data:
                *lines, self._buffer = self._buffer.split(b"\n")
                for line in map(bytes, lines):
                    signature, body = line[:_SIGNATURE_BYTES], line[_SIGNATURE_BYTES:]
                    if not hmac.compare_digest(signature, _sign(own, body)):
                        return False
                    self.is_proven = True
                    messages += filter(None, [json.loads(body)])
            if not data or (not self.is_proven and len(self._buffer) >= _LONGEST_FIRST_LINE):
                return False


class Mailbox:
    def __init__(self, host: str, address: network.Choice | None) -> None:
        """Without an `address`, only processes of this host can write to it."""
        self.contact = Contact(
            secrets.token_hex(16), host, "", 0, os.environ.get(LAUNCHER_VARIABLE, "")
        )
        with ExitStack() as stack:
            local = socket.create_server(
                "\0" + self.contact.socket_name, family=socket.AF_UNIX, backlog=4096
            )
            self._listeners = [stack.enter_context(local)]
            if address is not None:
                self._listeners.append(stack.enter_context(network.listen(address)))
                ip = network.without_scope(network.local_address(self._listeners[1]))
                self.contact = self.contact._replace(
                    ip=ip, port=self._listeners[1].getsockname()[1]
                )
            stack.pop_all()
        for listener in self._listeners:
            # A DataLoader worker that kept it open would hide its rank's death.
            process.close_in_forks(listener).setblocking(False)
        self._incoming: list[_Incoming] = []
        self._outgoing: dict[Contact, _Outgoing] = {}

    def send(self, receiver: Contact, kind: str, **fields: Any) -> None:
        """Never waits. The receiver may get the message twice."""
        self._dial(receiver).send({"kind": kind, "sender": self.contact, **fields})

    def reach(self, contact: Contact) -> Reach:
        """Starts to watch that process, if need be."""
        return self._dial(contact).reach

    def is_known_dead(self, contact: Contact) -> bool:
        """One that was cut off before it ended may have gone on with others in between."""
        outgoing = self._dial(contact)
        return outgoing.reach is Reach.DEAD and not outgoing.was_unreachable

    def receive(self, seconds: float = 0) -> list[Message]:
        """Returns early if a message comes or a connection changes.

        What a process sent before it ended is returned no later than its end shows in reach().
        """
        self._wait(seconds, [*self._listeners, *(one.socket for one in self._incoming)])
        for outgoing in self._outgoing.values():
            outgoing.advance()
        return self._read()

    def flush(self, receivers: Iterable[Contact], seconds: float) -> None:
        """Waits until the kernel has all that was sent to those that can be reached."""
        waiting, deadline = list(map(self._dial, receivers)), time.monotonic() + seconds
        while time.monotonic() < deadline and (
            waiting := [o for o in waiting if o.unsent and o.reach in (Reach.DIALLING, Reach.OPEN)]
        ):
            self._wait(_REDIAL_SECONDS, [])
            for outgoing in self._outgoing.values():
                outgoing.advance()

    def hang_up(self) -> None:
        """Closes the connections that this process has made, and forgets what they showed."""
        while self._outgoing:
            self._outgoing.popitem()[1].close()

    def close(self) -> None:
        self.hang_up()
        for connection in (*self._listeners, *(one.socket for one in self._incoming)):
            connection.close()

    def _dial(self, contact: Contact) -> _Outgoing:
        if contact not in self._outgoing:
            self._outgoing[contact] = _Outgoing(contact, self.contact.host)
            self._outgoing[contact].advance()
        return self._outgoing[contact]

    def _wait(self, seconds: float, readable: list[socket.socket]) -> None:
        events = select.poll()
        for connection in readable:
            events.register(connection, select.POLLIN)
        for outgoing in self._outgoing.values():
            if outgoing.socket is not None:
                events.register(outgoing.socket, outgoing.events)
            elif outgoing.reach is Reach.DIALLING:
                seconds = min(seconds, _REDIAL_SECONDS)
        events.poll(seconds * 1000)

    def _read(self) -> list[Message]:
        messages: list[Message] = []
        self._incoming = [one for one in self._incoming if self._keeps(one, messages)]
        for listener in self._listeners:
            while connection := self._accept(listener):
                if self._keeps(new := _Incoming(connection), messages):
                    self._incoming.append(new)
        for stranger in [one for one in self._incoming if not one.is_proven][:-_MOST_STRANGERS]:
            self._incoming.remove(stranger)
            stranger.socket.close()
        for message in messages:
            message["sender"] = Contact(*message["sender"])
        return messages

    def _keeps(self, incoming: _Incoming, messages: list[Message]) -> bool:
        if not (is_useful := incoming.read(self.contact, messages)):
            incoming.socket.close()
        return is_useful

    def _accept(self, listener: socket.socket) -> socket.socket | None:
        try:
            connection = process.close_in_forks(listener.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            return None
        except OSError as error:
            raise MeshError(
                f"elastic() cannot accept a connection ({error.strerror}). The first rank needs "
                "two descriptors for each rank; raise the limit on open files (ulimit -n)"
            ) from None
        connection.setblocking(False)
        return connection
