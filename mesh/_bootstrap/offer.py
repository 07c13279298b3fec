"""Forms a world without a store, among processes that can already pass each other some text."""

from __future__ import annotations

import dataclasses
import socket
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from mesh._bootstrap import network, sockets
from mesh._bootstrap.placement import master_host
from mesh._bootstrap.rendezvous import Bootstrap, PeerInfo, own_info, require_same_terms
from mesh._settings import Settings


def choose_address(settings: Settings, peers: Iterable[str] = ()) -> network.Choice:
    """Where to listen for other hosts, of which only the addresses `peers` are known yet."""
    known = [host for host in (*peers, master_host()) if host]
    is_local = bool(known) and all(map(network.is_loopback, known))
    return (
        network.configured_address(settings.address)
        or network.address_towards([] if is_local else [*known, socket.gethostname()])
        or network.Choice("127.0.0.1", "no other host being known")
    )


class Offer:
    """A process's listeners for one attempt at a world. Its peers need the `description`."""

    def __init__(
        self, address: network.Choice | None, process: int | None, settings: Settings
    ) -> None:
        """Without an `address`, all peers must be on this host."""
        self.settings = settings
        self._own = own_info(None, process, settings)
        ip, port, self._scope = "", 0, ""
        with ExitStack() as stack:
            self._listeners = [stack.enter_context(sockets.listen(self._own.socket_name))]
            if address is not None:
                self._listeners.append(stack.enter_context(network.listen(address)))
                ip, _, self._scope = network.local_address(self._listeners[1]).partition("%")
                port = self._listeners[1].getsockname()[1]
            stack.pop_all()
        self.name = self._own.socket_name
        self.description = {"info": dataclasses.asdict(self._own), "ip": ip, "port": port}

    def rank_in(self, descriptions: list[Any]) -> int | None:
        names = [description["info"]["socket_name"] for description in descriptions]
        return names.index(self.name) if self.name in names else None

    def bootstrap(self, descriptions: list[Any]) -> Bootstrap:
        """The descriptions are by rank, and this offer's is among them."""
        peers = [PeerInfo(**description["info"]) for description in descriptions]
        for other, peer in enumerate(peers):
            require_same_terms(self.rank_in(descriptions) or 0, self._own, other, peer.terms)
        has_network = any(peer.host != self._own.host for peer in peers)
        addresses = [(network.with_scope(d["ip"], self._scope), d["port"]) for d in descriptions]
        return Bootstrap.of(self._own, peers, addresses, self._listeners[: 1 + has_network])

    def close(self) -> None:
        """Whoever dials a listener that no engine has taken over learns that the attempt is off."""
        for listener in self._listeners:
            listener.close()
