"""This process's services for one-sided access. Each has one transport and one thread."""

from __future__ import annotations

import atexit
import dataclasses
import os
import secrets
import threading

from mesh._bootstrap import network, sockets
from mesh._native import C
from mesh._rdma.address import Address, choose_ip, own_name
from mesh._rdma.completions import Completions
from mesh.actor._state import state

# Links to processes that have ended are forgotten when there are twice as many as last time.
_LEAST_PRUNED_LINKS = 16


class Service:
    def __init__(self, transport: str) -> None:
        key = secrets.token_bytes(32)
        self.native = C.RdmaService(key, transport == "ucx")
        self.completions = Completions(self.native)
        socket_name = f"mesh-rdma-{secrets.token_hex(16)}"
        self._address = Address(own_name(), state.machine, socket_name, transport, key)
        self._is_listening = False
        self._lock = threading.RLock()
        self._links: dict[str, C.RdmaLink] = {}
        self._prune_at = _LEAST_PRUNED_LINKS

    def address(self, towards: str = "") -> Address:
        """Starts to listen, and also opens a port once this process knows of other hosts."""
        with self._lock:
            if not self._is_listening:
                self.native.listen(sockets.listen(self._address.socket_name).detach())
                self._is_listening = True
            if not self._address.port and (choice := choose_ip(towards)):
                listener = network.listen(choice)
                ip = network.without_scope(network.local_address(listener))
                port = listener.getsockname()[1]
                self.native.listen(listener.detach())
                self._address = dataclasses.replace(self._address, ip=ip, port=port)
            return self._address

    def is_own(self, address: Address) -> bool:
        return address.socket_name == self._address.socket_name

    def connect(self, address: Address) -> C.RdmaLink:
        """A new connection, which ends when the link and its transfers are dropped."""
        if address.route == "shm":
            return self.native.connect(address.socket_name, "", 0, address.key)
        return self.native.connect("", network.with_scope(address.ip), address.port, address.key)

    def link(self, address: Address) -> C.RdmaLink:
        """The connection that all accesses to that process share."""
        with self._lock:
            link = self._links.get(address.socket_name)
            if link is None or link.has_ended():
                if len(self._links) >= self._prune_at:
                    self._links = {k: v for k, v in self._links.items() if not v.has_ended()}
                    self._prune_at = max(_LEAST_PRUNED_LINKS, 2 * len(self._links))
                link = self._links[address.socket_name] = self.connect(address)
            return link


class _Services:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: dict[tuple[str, int], Service] = {}

    def own(self) -> Service:
        """The one at which this process exposes its memory."""
        return self._of(state.settings.transport, 0)

    def towards(self, address: Address, thread: int = 0) -> Service:
        """One that can reach that address. Those with different `thread` work side by side."""
        transport = state.settings.transport if address.route == "shm" else address.transport
        return self._of(transport, thread)

    def _of(self, transport: str, thread: int) -> Service:
        with self._lock:
            if (transport, thread) not in self._running:
                self._running[transport, thread] = Service(transport)
            return self._running[transport, thread]

    def stop(self) -> None:
        """Their threads must not touch the tensors that the interpreter is about to free."""
        for service in list(self._running.values()):
            service.native.stop()
            service.completions.stop()

    def reset_in_child(self) -> None:
        vars(self).update(vars(_Services()))


def new_id() -> int:
    """For a window or a transfer. It is never 0."""
    return secrets.randbits(62) + 1


services = _Services()
atexit.register(services.stop)
os.register_at_fork(after_in_child=services.reset_in_child)
