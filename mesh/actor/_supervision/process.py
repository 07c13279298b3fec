"""The program of each process of a mesh."""

from __future__ import annotations

import logging
import os
import queue
import socket
import sys
import threading
from collections.abc import Awaitable

from mesh._bootstrap import sockets
from mesh._native import C
from mesh._runtime.state import process
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.messages import CancelNotice
from mesh.actor._rpc.server import Server
from mesh.actor._shape import Point
from mesh.actor._state import state
from mesh.actor._supervision.agent import ask
from mesh.actor._supervision.cancellation import Cancellation
from mesh.actor._supervision.orders import (
    NO_ROOM_FOR_LISTENER,
    Order,
    naming_descriptor_limit,
    receive_order,
    send_answer,
)


def main(orders_file: int) -> None:
    os.set_inheritable(orders_file, False)
    orders = socket.socket(fileno=orders_file)
    orders.settimeout(None)
    state.private_sockets.add(orders)
    order, listener = receive_order(orders)
    if order is not None:
        _ActorProcess(orders, order).run(order, listener)
    C.keep_heap_contents()


class _ActorProcess:
    """Starts and stops this process's actors. Once the agent exists, its loop takes the orders."""

    def __init__(self, orders: socket.socket, agent_order: Order) -> None:
        self._orders = orders
        self._agent: Address = agent_order.address
        self._has_more_orders = True
        self._for_main_thread: queue.SimpleQueue[Server | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._cancellation = Cancellation(self._agent.rank, self._may_bring, self._tell)
        state.cancellation = process.scopes = self._cancellation
        state.point = Point(self._agent.rank, agent_order.shape)

    def run(self, agent_order: Order, listener: int | None) -> None:
        if not self._obey(agent_order, listener):
            return
        loop = state.servers[0].loop
        loop.call_soon_threadsafe(loop.add_reader, self._orders, self._take_orders)
        if server := self._for_main_thread.get():
            server.run()
            self._for_main_thread.get()
        for thread in self._threads:
            thread.join()

    def _take_orders(self) -> None:
        while self._has_more_orders and sockets.wait_readable(self._orders, 0):
            order, listener = receive_order(self._orders)
            if order is None:
                self._stop()
            else:
                self._obey(order, listener)

    def _obey(self, order: Order, listener: int | None) -> bool:
        sys.path[:], sys.argv[:] = order.path, order.argv
        if order.log_level is not None:
            logging.basicConfig(level=order.log_level)
        failure = NO_ROOM_FOR_LISTENER if listener is None else None
        try:
            if listener is not None:
                with naming_descriptor_limit("create an event loop"):
                    self._start(Server(order.address, listener, self._cancellation))
        except (OSError, RuntimeError) as error:  # That covers a lack of threads, and MeshError.
            failure = str(error)
        send_answer(self._orders, order.address.number, failure)
        return failure is None

    def _start(self, server: Server) -> None:
        number = server.address.number
        if number == 0:
            self._cancellation.loop = server.loop
        # The first actor gets the main thread, which some libraries insist on.
        if len(state.servers) == 1:
            self._for_main_thread.put(server)
        else:
            thread = threading.Thread(target=server.run, name=server.address.name, daemon=True)
            thread.start()
            if number != 0:
                self._threads.append(thread)
        state.servers[number] = server

    def _stop(self) -> None:
        self._has_more_orders = False
        self._cancellation.loop.remove_reader(self._orders)
        for number, server in state.servers.items():
            if number != 0:
                server.stop()
        self._for_main_thread.put(None)

    def _may_bring(self, call: CancelNotice) -> bool:
        # An actor's order is sent before any call of it, so an actor that is unknown after this
        # will never exist here.
        self._take_orders()
        server = state.servers.get(call.actor)
        return server is not None and server.may_bring(call.token, call.number)

    def _tell(self, rank: int, notice: CancelNotice) -> Awaitable[int | None]:
        return ask("cancel", self._agent._replace(rank=rank), notice)
