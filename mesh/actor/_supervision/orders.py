"""The socket between a mesh's manager and one of its processes.

An order tells the process to serve a new actor, and brings that actor's listener. The process
answers whether it could. The end of the orders tells it to exit.
"""

from __future__ import annotations

import errno
import logging
import os
import pickle
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from mesh._errors import MeshError
from mesh.actor._rpc.address import Address
from mesh.actor._shape import Shape

_LONGEST_ORDER = 1 << 18
_LONGEST_ANSWER = 4096
_ADVICE = "raise the limit on open files (ulimit -n)"

NO_ROOM_FOR_LISTENER = f"could not receive a socket: too many open files; {_ADVICE}"


class Order(NamedTuple):
    address: Address
    shape: Shape  # This is the shape of the whole mesh.
    path: list[str]
    argv: list[str]
    log_level: int | None


@contextmanager
def naming_descriptor_limit(doing: str) -> Iterator[None]:
    """Turns a lack of descriptors into a MeshError that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS):
            raise
        raise MeshError(f"could not {doing}: {error.strerror}; {_ADVICE}") from None


def send_order(
    orders: socket.socket, address: Address, shape: Shape, listener: socket.socket
) -> None:
    root = logging.getLogger()
    order = Order(address, shape, sys.path, sys.argv, root.level if root.handlers else None)
    with suppress(ConnectionError):  # The supervisor will report the process's exit.
        socket.send_fds(orders, [pickle.dumps(order)], [listener.fileno()], socket.MSG_NOSIGNAL)


def receive_order(orders: socket.socket) -> tuple[Order | None, int | None]:
    """The order is None at the end. The listener is None if this process has no room for it."""
    try:
        packed, files, _, _ = socket.recv_fds(orders, _LONGEST_ORDER, 1)
    except ConnectionError:
        return None, None
    for file in files:
        os.set_inheritable(file, False)
    return pickle.loads(packed) if packed else None, files[0] if files else None


def send_answer(orders: socket.socket, number: int, failure: str | None) -> None:
    with suppress(ConnectionError):
        orders.send(pickle.dumps((number, failure and failure[:512])), socket.MSG_NOSIGNAL)


def receive_answers(orders: socket.socket) -> Iterator[tuple[int, str | None]]:
    """Yields each actor's number and why it could not be served, if so. It never waits."""
    while True:
        try:
            answer = orders.recv(_LONGEST_ANSWER, socket.MSG_DONTWAIT | socket.MSG_PEEK)
        except ConnectionResetError:
            continue  # What was sent before the reset still follows.
        except BlockingIOError:
            return
        if not answer:
            return
        yield pickle.loads(answer)
        # The answer is removed only now, so that Ctrl-C cannot lose it.
        with suppress(ConnectionResetError):
            orders.recv(1, socket.MSG_DONTWAIT)
