"""Authenticated TCP connections between a job's launchers, or its script and hosts, for JSON.

    listener: the greeting, and a random challenge
    caller:   a random challenge; its proof, an HMAC of both challenges under the job's secret; and
              its first message
    listener: zeros if that proof was wrong, and otherwise its own, once it has the message

The caller proves first, so a stranger gets nothing from which to guess the secret. A listener may
drop a caller to make room until it has answered, so a caller without an answer dials again.

Each message ends in an HMAC of its contents, direction and number, and is decoded only if that is
right. Nothing here knows what the messages mean, or which launchers are linked.
"""

from __future__ import annotations

import errno
import hmac
import json
import math
import os
import secrets
import select
import socket
import time
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from mesh._bootstrap import network, secret
from mesh._errors import MeshError

Message = dict[str, Any]

_GREETING = b"mesh-launcher-1\n"
_TOKEN_BYTES = 32  # This is the size of a challenge, and of an HMAC.
_LENGTH_BYTES = 4
LONGEST_MESSAGE = 256 << 10
# Past this many callers that have not yet sent a valid message, the oldest is dropped.
_MOST_STRANGERS = 128
_ACCEPTS_PER_ROUND = 16
_REDIAL_SECONDS = 0.1
_SILENCE_SECONDS = 10


@dataclass
class LinkEnded(Exception):
    reason: str
    is_wrong_secret: bool = False
    is_wrong_protocol: bool = False


class Link:
    """One connection. receive() never blocks, and send() only if the peer has long not read."""

    def __init__(
        self, connection: socket.socket, peer: str, hello: Message | None, key: bytes | None
    ) -> None:
        """A caller gives the `hello` that is its first message."""
        self.peer = peer
        self.is_proven = False
        self._socket = connection
        self._hello = hello
        self._key = key
        self._challenge = secrets.token_bytes(_TOKEN_BYTES)
        self._challenges = b""  # These are the listener's and the caller's.
        self._roles = ("listener", "caller") if hello is None else ("caller", "listener")
        self._sent = self._received = 0
        self._buffer = bytearray()
        network.notice_silence(connection, _SILENCE_SECONDS)
        connection.setblocking(False)
        if hello is None:
            self._write(_GREETING + self._challenge)
            self._needed, self._next_step = 2 * _TOKEN_BYTES, self._check_caller
        else:
            self._needed, self._next_step = len(_GREETING) + _TOKEN_BYTES, self._answer_greeting

    def fileno(self) -> int:
        return self._socket.fileno()

    def local_address(self) -> str:
        return network.local_address(self._socket).removeprefix("::ffff:")

    def send(self, message: Message) -> None:
        """A failure shows in receive(), after the messages that had arrived before it."""
        self._write(self._encode(message))

    def receive(self) -> Message | None:
        """Returns the next message if all of it has come. Raises LinkEnded."""
        while True:
            try:
                data = self._socket.recv(self._needed - len(self._buffer))
            except BlockingIOError:
                return None
            except ConnectionResetError:
                data = b""
            except OSError as error:
                raise LinkEnded(os.strerror(error.errno or errno.EIO)) from None
            if not data:
                raise LinkEnded("Connection closed")
            self._buffer += data
            if len(self._buffer) == self._needed:
                whole, self._buffer = bytes(self._buffer), bytearray()
                if (message := self._next_step(whole)) is not None:
                    return message

    def close(self) -> None:
        # Closing with unread bytes would reset the connection, and drop what is still unsent.
        with suppress(OSError):
            self._socket.recv(LONGEST_MESSAGE)
        self._socket.close()

    def _encode(self, message: Message) -> bytes:
        body = json.dumps(message).encode()
        signature = self._sign(self._roles[0], self._sent, body)
        self._sent += 1
        return len(body).to_bytes(_LENGTH_BYTES, "big") + body + signature

    def _answer_greeting(self, data: bytes) -> Message | None:
        if not data.startswith(_GREETING):
            raise LinkEnded("What listens there is no launcher of this version", False, True)
        self._challenges = data[len(_GREETING) :] + self._challenge
        self._write(self._challenge + self._proof("caller") + self._encode(self._hello or {}))
        self._needed, self._next_step = _TOKEN_BYTES, self._check_listener
        return None

    def _check_caller(self, data: bytes) -> Message | None:
        self._challenges = self._challenge + data[:_TOKEN_BYTES]
        is_right = hmac.compare_digest(data[_TOKEN_BYTES:], self._proof("caller"))
        if not is_right:
            self._write(bytes(_TOKEN_BYTES))
        self._finish_handshake(is_right)
        return None

    def _check_listener(self, data: bytes) -> Message | None:
        self._finish_handshake(hmac.compare_digest(data, self._proof("listener")))
        return None

    def _finish_handshake(self, is_right: bool) -> None:
        if not is_right:
            raise LinkEnded("Wrong proof of the secret", is_wrong_secret=True)
        self.is_proven = True
        self._needed, self._next_step = _LENGTH_BYTES, self._read_length

    def _read_length(self, data: bytes) -> Message | None:
        if (length := int.from_bytes(data, "big")) > LONGEST_MESSAGE:
            raise LinkEnded("A message was too long")
        self._needed, self._next_step = length + _TOKEN_BYTES, self._read_message
        return None

    def _read_message(self, data: bytes) -> Message | None:
        body, signature = data[:-_TOKEN_BYTES], data[-_TOKEN_BYTES:]
        if not hmac.compare_digest(signature, self._sign(self._roles[1], self._received, body)):
            raise LinkEnded("A message had a wrong signature")
        if self._hello is None and self._received == 0:
            self._write(self._proof("listener"))
        self._received += 1
        self._needed, self._next_step = _LENGTH_BYTES, self._read_length
        with suppress(ValueError, RecursionError):
            if isinstance(message := json.loads(body), dict):
                return message
        raise LinkEnded("A message was no JSON object")

    def _proof(self, role: str) -> bytes:
        return secret.derive("launcher's proof", role.encode(), self._challenges, key=self._key)

    def _sign(self, role: str, number: int, body: bytes) -> bytes:
        parts = (role.encode(), self._challenges, str(number).encode(), body)
        return secret.derive("launcher's message", *parts, key=self._key)

    def _write(self, data: bytes) -> None:
        if self.fileno() < 0:  # The link has ended, and its owner has yet to handle that event.
            return
        self._socket.settimeout(_SILENCE_SECONDS)
        try:
            self._socket.sendall(data)
        except OSError:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        finally:
            self._socket.setblocking(False)


class Links:
    """A launcher's listener and links, behind one descriptor."""

    def __init__(self, key: bytes | None = None) -> None:
        """By default the key is MESH_SECRET."""
        self._key = key
        self.port = 0  # This is that of the listener.
        self.dial_error = "No answer"  # This says why the last attempt failed.
        self.refused_peer: str | None = None  # This was the last caller with a wrong proof.
        self._events = select.epoll()
        self._listener: socket.socket | None = None
        self._links: dict[int, Link] = {}
        self._strangers: dict[Link, None] = {}  # The oldest comes first.
        self._arrived: deque[tuple[Link, Message | LinkEnded]] = deque()
        self._target: tuple[str, int, Message] | None = None
        self._attempts = 0
        self._redial_at = math.inf
        self.dialled: Link | None = None

    def fileno(self) -> int:
        return self._events.fileno()

    @property
    def is_listening(self) -> bool:
        return self._listener is not None

    def listen(self, host: str, port: int) -> None:
        """Listens where the others may mean by `host`, which need not be an address of this one."""
        if network.is_loopback(host):
            family, _, _, _, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._listener = socket.create_server(where, family=family, backlog=4096)
        else:
            with ExitStack() as stack:
                stack.enter_context(bound := network.bind_everywhere(port)).listen(4096)
                stack.pop_all()
            self._listener = bound
        self.port = self._listener.getsockname()[1]
        self._listener.setblocking(False)
        self._events.register(self._listener, select.EPOLLIN)

    def stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()
            self._listener = None

    def dial(self, host: str, port: int, hello: Message) -> None:
        """Tries until a listener has answered, or stop_dialling(). next_event() drives it."""
        self._target, self._redial_at = (host, port, hello), 0

    def stop_dialling(self) -> None:
        self._target, self._redial_at = None, math.inf
        if self.dialled is not None:
            self.drop(self.dialled)

    def next_event(self, timeout: float = 0) -> tuple[Link, Message | LinkEnded] | None:
        """Returns a message, or the end of a link. It may return None before the timeout.

        Strangers and failed attempts to dial make no event.
        """
        if not self._arrived:
            if time.monotonic() >= self._redial_at:
                self._attempt()
            for file, _ in self._events.poll(min(timeout, _REDIAL_SECONDS)):
                if file in self._links:
                    self._read(self._links[file])
                elif self._listener is not None and file == self._listener.fileno():
                    self._accept(self._listener)
        return self._arrived.popleft() if self._arrived else None

    def drop(self, link: Link) -> None:
        self._strangers.pop(link, None)
        if self._links.pop(link.fileno(), None):
            self._events.unregister(link)
            link.close()

    def close(self) -> None:
        self.stop_listening()
        for link in list(self._links.values()):
            self.drop(link)
        self._events.close()

    def _add(self, link: Link) -> Link:
        self._links[link.fileno()] = link
        self._events.register(link, select.EPOLLIN)
        return link

    def _attempt(self) -> None:
        assert self._target is not None
        host, port, hello = self._target
        self._attempts += 1
        self._redial_at = time.monotonic() + _REDIAL_SECONDS
        try:
            # A scheduler may give the host its name only once it has started.
            targets = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, _, _, _, target = targets[self._attempts % len(targets)]
            self.dialled = self._add(
                Link(_start_connecting(family, target), host, hello, self._key)
            )
            self._redial_at = math.inf
        except OSError as error:
            self.dial_error = error.strerror or str(error)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_PER_ROUND):
            try:
                connection, address = listener.accept()
            except OSError as error:
                if error.errno == errno.EMFILE and not self._drop_oldest_stranger():
                    raise MeshError(
                        "the launcher has run out of file descriptors, and needs one for each "
                        "node. Raise the limit on open files (ulimit -n)"
                    ) from None
                return
            if len(self._strangers) >= _MOST_STRANGERS:
                self._drop_oldest_stranger()
            peer = address[0].removeprefix("::ffff:")
            self._strangers[self._add(Link(connection, peer, None, self._key))] = None

    def _drop_oldest_stranger(self) -> bool:
        if oldest := next(iter(self._strangers), None):
            self.drop(oldest)
        return oldest is not None

    def _read(self, link: Link) -> None:
        try:
            if (message := link.receive()) is not None:
                self._strangers.pop(link, None)
                self._arrived.append((link, message))
        except LinkEnded as end:
            is_stranger = link in self._strangers
            self.drop(link)
            if is_stranger:
                self.refused_peer = link.peer if end.is_wrong_secret else self.refused_peer
            elif link.is_proven or end.is_wrong_secret or end.is_wrong_protocol:
                self._arrived.append((link, end))
            else:  # Nobody listens yet, or the listener had too many strangers.
                self.dial_error = end.reason
                self._redial_at = time.monotonic() + _REDIAL_SECONDS


def _start_connecting(family: int, target: Any) -> socket.socket:
    connection = socket.socket(family, socket.SOCK_STREAM)
    connection.setblocking(False)
    code = connection.connect_ex(target)
    # While nobody listens on this host, the kernel may connect that very port to itself.
    if code in (0, errno.EINPROGRESS) and connection.getsockname() == target:
        code = errno.ECONNREFUSED
    if code not in (0, errno.EINPROGRESS):
        connection.close()
        raise OSError(code, os.strerror(code))
    return connection
