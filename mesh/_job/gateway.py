"""Opens this host's gateway, through which other hosts call its actors."""

from __future__ import annotations

import socket

from mesh._bootstrap import network
from mesh._native import C
from mesh.actor._state import Gateway, state
from mesh.actor._supervision.own_process import own_process


def open_gateway(listener: socket.socket) -> tuple[C.Gateway, Gateway]:
    """Takes over the listener. Returns the gateway, and how other hosts find it."""
    ip, port = network.local_address(listener), listener.getsockname()[1]
    found = Gateway(ip, port, socket.gethostname(), state.machine, own_process().id)
    return C.Gateway(listener.detach(), state.key), found


def as_seen_here(gateway: Gateway) -> Gateway:
    """A link-local address needs this host's own scope."""
    return gateway._replace(ip=network.with_scope(network.without_scope(gateway.ip)))
