"""The TCP connections between ranks of different hosts."""

from __future__ import annotations

import hmac
import ipaddress
import os
import selectors
import socket
import struct
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress

import torch.distributed as dist

from mesh._bootstrap.deadline import StartupDeadline
from mesh._errors import MeshError, PeerDiedError

_GREETING = struct.Struct("<I32s")  # The caller's rank, and its proof of the secret.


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
        raise MeshError(
            f"cannot listen at {address} ({error}); set MESH_ADDRESS to an address of this host"
        ) from None
    listener.setblocking(False)
    return listener


def dial(
    rank: int, other: int, address: tuple[str, int], secret: str, deadline: StartupDeadline
) -> socket.socket:
    try:
        connection = socket.create_connection(address, timeout=min(60, deadline.remaining() + 1))
        connection.sendall(_GREETING.pack(rank, _proof(secret, rank)))
    except OSError as error:
        text = (
            f"rank {rank} cannot reach rank {other} at {address[0]} port {address[1]} "
            f"({error}). It has died, a firewall is in the way, or it needs MESH_ADDRESS set to "
            "another of its addresses"
        )
        raise (
            PeerDiedError(text, other) if isinstance(error, ConnectionError) else MeshError(text)
        ) from None
    return connection


def answer(
    listener: socket.socket,
    expected: set[int],
    secret: str,
    deadline: StartupDeadline,
    stack: ExitStack,
) -> Mapping[int, socket.socket]:
    """Accepts the expected ranks. Whoever lacks the secret is hung up on, and holds up nobody."""
    accepted: dict[int, socket.socket] = {}
    with selectors.DefaultSelector() as waiting, ExitStack() as strangers:
        waiting.register(listener, selectors.EVENT_READ)
        while missing := expected - accepted.keys():
            deadline.check(missing)
            for key, _ in waiting.select(deadline.nap()):
                if key.data is None:
                    with suppress(BlockingIOError, ConnectionError):
                        caller = strangers.enter_context(listener.accept()[0])
                        waiting.register(caller, selectors.EVENT_READ, (caller, bytearray()))
                    continue
                connection, greeting = key.data
                data = b""
                with suppress(OSError):
                    data = connection.recv(_GREETING.size - len(greeting))
                greeting += data
                if data and len(greeting) < _GREETING.size:
                    continue
                waiting.unregister(connection)
                rank, proof = _GREETING.unpack(greeting.ljust(_GREETING.size))
                if rank in missing and hmac.compare_digest(proof, _proof(secret, rank)):
                    accepted[rank] = stack.enter_context(connection.dup())
                connection.close()
    return accepted


def _proof(secret: str, rank: int) -> bytes:
    return hmac.digest(secret.encode(), str(rank).encode(), "sha256")
