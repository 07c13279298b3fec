"""The program of each process of a mesh."""

from __future__ import annotations

import logging
import os
import pickle
import queue
import socket
import sys
import threading
from typing import Any

from mesh._native import C
from mesh.actor import _definition
from mesh.actor._rpc.connection import Address
from mesh.actor._rpc.server import Server
from mesh.actor._shape import Point
from mesh.actor._supervision import agent as _agent
from mesh.actor._supervision.setbacks import Notice, Setbacks


def main(orders_file: int) -> None:
    """Its first actor gets the main thread, which some libraries insist on."""
    os.set_inheritable(orders_file, False)
    first: queue.SimpleQueue[Server | None] = queue.SimpleQueue()
    orders = socket.socket(fileno=orders_file)
    threading.Thread(
        target=_take_orders, args=(orders, first), name="mesh-orders", daemon=True
    ).start()
    os.register_at_fork(after_in_child=_close_listeners)
    if server := first.get():
        server.run()
    for number, server in list(_agent.servers.items()):
        if number != 0:
            server.finished.wait()
    C.keep_heap_contents()


def _take_orders(orders: socket.socket, first: queue.SimpleQueue[Server | None]) -> None:
    """Each is for a new actor. Their end means stop."""
    servers = _agent.servers
    while True:
        try:
            order, files, _, _ = socket.recv_fds(orders, 1 << 18, 1)
        except ConnectionError:
            break
        if not order:
            break
        address, shape, sys.path[:], sys.argv[:], log_level = pickle.loads(order)
        os.set_inheritable(files[0], False)
        if address.number == 0:
            _agent.Agent.setbacks = _make_setbacks(address)
            _definition.point_of_process = Point(address.rank, shape)
        if log_level is not None:
            logging.basicConfig(level=log_level)
        server = servers[address.number] = Server(address, files[0], _agent.Agent.setbacks)
        if address.number == 0:
            _agent.Agent.setbacks.loop = server.loop
        if len(servers) == 2:
            first.put(server)
        else:
            threading.Thread(target=server.run, name=address.name, daemon=True).start()
    for number, server in servers.items():
        if number != 0:
            server.stop()
    first.put(None)


def _make_setbacks(agent: Address) -> Setbacks:
    def ask(rank: int, notice: Notice) -> Any:
        return _agent.ask("report", agent._replace(rank=rank), notice)

    return Setbacks(agent.rank, ask)


def _close_listeners() -> None:
    for server in _agent.servers.values():
        server.close_in_child()
