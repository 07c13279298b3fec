"""Where a rank listens for the ranks of other hosts."""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
from collections.abc import Iterable
from contextlib import suppress

import torch.distributed as dist

from mesh._errors import MeshError


def guess_address(store: dist.Store) -> str | None:
    """This host's address as other hosts see it, unless only loopback can be found."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    master = (
        store.host
        if isinstance(store, dist.TCPStore)
        else os.environ.get("MASTER_ADDR", "").strip()
    )
    return address_towards([master]) if master else None


def address_towards(hosts: Iterable[str]) -> str | None:
    """The address of ours that the route to one of these hosts starts from. Sends nothing."""
    for host in hosts:
        with suppress(OSError):
            family, _, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)
                own: str = probe.getsockname()[0]
            if not ipaddress.ip_address(own).is_loopback:
                return own
    return None


def listen(address: str) -> socket.socket:
    try:
        family = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((address, 0), family=family, backlog=4096)
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise
        raise MeshError(
            f"cannot listen at {address} ({error}); set MESH_ADDRESS to an address of this host"
        ) from None
    listener.setblocking(False)
    return listener
