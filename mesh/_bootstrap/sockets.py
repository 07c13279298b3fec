"""Unix sockets between the processes of one user. Their abstract names leave no file."""

from __future__ import annotations

import errno
import os
import select
import socket
import struct


def listen(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        listener.bind("\0" + name)
        listener.listen(4096)
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return listener


def accept(listener: socket.socket) -> socket.socket | None:
    """The next waiting connection of this user's, if there is one."""
    while True:
        try:
            connection, _ = listener.accept()
        except BlockingIOError:
            return None
        if _is_own_user(connection):
            return connection
        connection.close()


def connect(name: str) -> socket.socket | None:
    """None if no process of this user listens there."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(None)
    if connection.connect_ex("\0" + name) == 0 and _is_own_user(connection):
        return connection
    connection.close()
    return None


def exists(name: str) -> bool:
    """Whether anything listens there, even with a full queue."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
        probe.setblocking(False)
        return probe.connect_ex("\0" + name) in (0, errno.EAGAIN)


def wait_readable(connection: socket.socket | int, seconds: float) -> bool:
    """Uses poll(), because select() refuses descriptors from 1,024 up."""
    events = select.poll()
    events.register(connection, select.POLLIN)
    return bool(events.poll(seconds * 1000))


def has_hung_up(connection: socket.socket) -> bool:
    """Whether the other end has been closed. Unread messages may remain."""
    events = select.poll()
    events.register(connection, select.POLLRDHUP)
    return bool(events.poll(0))


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())
