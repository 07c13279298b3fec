"""The socket between a mesh's manager and one of its processes.

An order tells the process to serve a new actor, and brings that actor's listener. The process
answers whether it could, and again if that actor ends alone. The end of the orders tells it to
exit.
"""

from __future__ import annotations

import errno
import os
import pickle
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from mesh._errors import MeshError
from mesh.actor._rpc.address import Address
from mesh.actor._state import Gateway, state
from mesh.actor._supervision.processes import MeshPlan, Spawn

_LONGEST_ORDER = 1 << 18
_LONGEST_ANSWER = 4096
_ADVICE = "raise the limit on open files (ulimit -n)"

NO_ROOM_FOR_LISTENER = f"could not receive a socket: too many open files; {_ADVICE}"


class Welcome(NamedTuple):
    """This comes with the first order, which is the agent's."""

    plan: MeshPlan
    rank: int
    is_in_job: bool
    is_restart: bool
    secret: bytes
    gateways: dict[str, Gateway]
    root: Address | None
    command: str

    @staticmethod
    def here(plan: MeshPlan, rank: int, is_in_job: bool, is_restart: bool) -> Welcome:
        gateways = {h: state.gateways[h] for h in plan.hosts if h in state.gateways}
        shared = (state.secret, gateways, state.root, state.command)
        return Welcome(plan, rank, is_in_job, is_restart, *shared)


class Order(NamedTuple):
    spawn: Spawn
    welcome: Welcome | None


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
    orders: socket.socket, spawn: Spawn, welcome: Welcome | None, listener: socket.socket
) -> None:
    order = Order(spawn, welcome)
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


def send_answer(
    orders: socket.socket, number: int, end: str | None, has_failed: bool = False
) -> None:
    with suppress(ConnectionError):
        orders.send(pickle.dumps((number, end and end[:900], has_failed)), socket.MSG_NOSIGNAL)


def receive_answers(orders: socket.socket) -> Iterator[tuple[int, str | None, bool]]:
    """Yields the arguments of each send_answer(). It never waits."""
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
