"""Where a rank listens for the ranks of other hosts.

An IPv6 link-local address means nothing without a scope, as in fe80::1%eth0. The scope names an
interface of the host that uses the address, so ranks leave it out and each adds its own.
"""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import torch.distributed as dist

from mesh._bootstrap.interfaces import Interface, list_interfaces, select_interface
from mesh._errors import MeshError

# Gloo's comes first, since it is the one that sites set for CPU tensors.
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


@dataclass(frozen=True)
class Choice:
    """An address of this host, and why it was chosen."""

    address: str
    reason: str


def configured_address(mesh_address: str) -> Choice | None:
    """The address that MESH_ADDRESS, or else a variable that names an interface, asks for."""
    if mesh_address:
        return Choice(with_scope(mesh_address), f"MESH_ADDRESS={mesh_address}")
    if configured := _configured_interface():
        interface, reason = configured
        return Choice(with_scope(str(interface.addresses[0]), interface.name), reason)
    return None


def store_host(store: dist.Store) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return store.host
    return os.environ.get("MASTER_ADDR", "").strip()


def address_towards(hosts: Iterable[str]) -> Choice | None:
    """The address of ours that the route to one of these hosts starts from. Sends nothing."""
    for host in filter(None, hosts):
        with suppress(OSError, UnicodeError, MeshError):
            targets = socket.getaddrinfo(with_scope(host), 9, type=socket.SOCK_DGRAM)
            family, _, _, _, target = targets[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)
                own = local_address(probe)
            if not is_loopback(own):
                return Choice(own, f"the route to {host}")
    return None


def listen(choice: Choice, port: int = 0) -> socket.socket:
    try:
        family, _, _, _, where = socket.getaddrinfo(choice.address, port, type=socket.SOCK_STREAM)[
            0
        ]
        listener = socket.create_server(where, family=family, backlog=4096)
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise
        raise MeshError(
            f"cannot listen at {choice.address}, which comes from {choice.reason} ({error}); set "
            "MESH_ADDRESS to an address of this host"
        ) from None
    listener.setblocking(False)
    return listener


def bind_everywhere(port: int) -> socket.socket:
    """A socket at all of this host's addresses, which may share its port until it listens."""
    is_dual = socket.has_dualstack_ipv6()
    bound = socket.socket(socket.AF_INET6 if is_dual else socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if is_dual:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        bound.bind(("", port))
    except OSError:
        bound.close()
        raise
    return bound


def notice_silence(connection: socket.socket, seconds: int) -> None:
    """Makes a TCP connection fail once the peer's host has not answered for this long."""
    # The kernels exchange the heartbeats, so a process that is merely stopped still answers.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_NODELAY):
        connection.setsockopt(socket.IPPROTO_TCP, option, 1)
    with suppress(OSError):  # A sandbox may lack this option, and then counts the keepalives.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, seconds * 1000)


def is_own(host: str) -> bool:
    """Whether the name or address means this host."""
    with suppress(OSError):
        family, _, _, _, where = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind(where)
        return True
    return False


def local_address(bound: socket.socket) -> str:
    """The socket's own address, with its scope if it has one."""
    return socket.getnameinfo(bound.getsockname(), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0]


def without_scope(address: str) -> str:
    return address.partition("%")[0]


def with_scope(address: str, interface: str | None = None) -> str:
    """Gives a link-local address a scope that this host has. Any other address stays as it is."""
    bare, _, scope = address.partition("%")
    if not _needs_scope(bare):
        return address
    if interface:
        return f"{bare}%{interface}"
    if any(scope in (str(index), name) for index, name in socket.if_nameindex()):
        return address
    if owner := interface_of(bare):
        return f"{bare}%{owner}"
    if configured := _configured_interface():
        return f"{bare}%{configured[0].name}"
    names = [i.name for i in list_interfaces() if _needs_scope(str(i.addresses[-1]))]
    if len(names) != 1:
        raise MeshError(
            f"{address} is a link-local address, and this host cannot tell on which interface "
            f"({', '.join(names) or 'none has one'}); set GLOO_SOCKET_IFNAME"
        )
    return f"{bare}%{names[0]}"


def interface_of(address: str) -> str | None:
    """The name of the interface that has this numeric address."""
    bare, _, scope = address.partition("%")
    return scope or next((i.name for i in list_interfaces() if bare in map(str, i.addresses)), None)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _needs_scope(address: str) -> bool:
    try:
        return ipaddress.IPv6Address(address).is_link_local
    except ValueError:
        return False


def _configured_interface() -> tuple[Interface, str] | None:
    for variable in _INTERFACE_VARIABLES:
        if patterns := os.environ.get(variable, "").strip():
            interfaces = list_interfaces()
            if chosen := select_interface(patterns, interfaces):
                return chosen, f"{variable}={patterns}"
            raise MeshError(
                f"{variable}={patterns} matches no interface of {socket.gethostname()} that is "
                f"running and has an address; those are {', '.join(i.name for i in interfaces)}"
            )
    return None
