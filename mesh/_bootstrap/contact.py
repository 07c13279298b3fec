"""Where a process inside elastic() can be reached, whichever world it is in."""

from __future__ import annotations

import socket
from contextlib import suppress
from typing import Any, NamedTuple

from mesh._bootstrap import network

_PROBE_SECONDS = 1.0


class Contact(NamedTuple):
    id: str  # This is random, and new for each call of elastic().
    host: str
    ip: str  # This is empty in a job that cannot have other hosts.
    port: int
    launcher: str

    @property
    def socket_name(self) -> str:
        return f"mesh-elastic-{self.id}"

    def address(self, own_host: str) -> tuple[socket.AddressFamily, Any]:
        """The address that a process of `own_host` dials."""
        if self.host == own_host:
            return socket.AF_UNIX, "\0" + self.socket_name
        if not self.ip:
            raise OSError("that process listens only on its own host")
        found = socket.getaddrinfo(network.with_scope(self.ip), self.port, type=socket.SOCK_STREAM)
        return found[0][0], found[0][4]

    def is_listening(self, own_host: str) -> bool:
        with suppress(OSError):
            family, address = self.address(own_host)
            with socket.socket(family) as probe:
                probe.settimeout(_PROBE_SECONDS)
                probe.connect(address)
            return True
        return False
