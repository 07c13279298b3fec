"""This host's network interfaces, and the choice among them in the syntax of NCCL_SOCKET_IFNAME."""

from __future__ import annotations

import ipaddress
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_SIOCGIFFLAGS, _SIOCGIFADDR = 0x8913, 0x8915
_IFF_RUNNING = 0x40
_BRIDGES = ("docker", "virbr")  # These lead only to this host's containers and virtual machines.

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass(frozen=True)
class Interface:
    name: str
    addresses: tuple[Address, ...]  # IPv4 comes first, and link-local addresses come last.


def list_interfaces() -> list[Interface]:
    """Those that are running and have an address."""
    import fcntl  # Not on every platform that may import this file.

    ipv6 = _ipv6_addresses()
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("40s", name.encode())
            flags, addresses = 0, [address for owner, address in ipv6 if owner == name]
            with suppress(OSError):  # The second request fails if there is no IPv4 address.
                flags = struct.unpack_from("H", fcntl.ioctl(probe, _SIOCGIFFLAGS, request), 16)[0]
                ipv4 = fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24]
                addresses.insert(0, ipaddress.ip_address(ipv4))
            if addresses and flags & _IFF_RUNNING:
                addresses.sort(key=lambda address: address.is_link_local)
                found.append(Interface(name, tuple(addresses)))
    return found


def select_interface(patterns: str, interfaces: Sequence[Interface]) -> Interface | None:
    """Takes a list of prefixes. A leading `=` asks for whole names, and `^` for all but these."""
    excludes = patterns.startswith("^")
    patterns = patterns.removeprefix("^")
    is_exact = patterns.startswith("=")
    names = [name.strip() for name in patterns.removeprefix("=").split(",") if name.strip()]

    def position(interface: Interface) -> int | None:
        for index, name in enumerate(names):
            if interface.name == name or (not is_exact and interface.name.startswith(name)):
                return index
        return None

    def preference(interface: Interface) -> tuple[object, ...]:
        return (
            position(interface) or 0,
            interface.name not in names,  # Gloo's users mean whole names, so eth1 beats eth10.
            interface.addresses[0].is_loopback,
            interface.name.startswith(_BRIDGES),
            interface.addresses[0].is_link_local,
        )

    allowed = [interface for interface in interfaces if (position(interface) is None) == excludes]
    return min(allowed, key=preference, default=None)


def _ipv6_addresses() -> list[tuple[str, Address]]:
    try:
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
    except OSError:
        return []
    return [(row[-1], ipaddress.ip_address(bytes.fromhex(row[0]))) for row in rows]
