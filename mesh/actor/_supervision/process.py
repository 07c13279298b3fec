"""The program of each process of a mesh."""

from __future__ import annotations

import io
import logging
import os
import queue
import socket
import sys
import threading
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

from mesh._bootstrap import sockets
from mesh._native import C
from mesh._runtime.state import process
from mesh.actor._diagnostics import debugger
from mesh.actor._rpc.address import AGENT
from mesh.actor._rpc.messages import CancelNotice
from mesh.actor._rpc.requests import ask
from mesh.actor._rpc.server import Server
from mesh.actor._shape import Point
from mesh.actor._state import state
from mesh.actor._supervision.cancellation import Cancellation
from mesh.actor._supervision.orders import (
    NO_ROOM_FOR_LISTENER,
    Order,
    Welcome,
    naming_descriptor_limit,
    receive_order,
    send_answer,
)
from mesh.actor._supervision.processes import Spawn

# What this process has sent to other hosts has this long to arrive before it exits.
_LAST_CALLS_SECONDS = 2.0


def main(orders_file: int) -> None:
    os.set_inheritable(orders_file, False)
    orders = socket.socket(fileno=orders_file)
    orders.settimeout(None)
    state.private_sockets.add(orders)
    order, listener = receive_order(orders)
    if order is not None and order.welcome is not None:
        _take_place(order.welcome, order.spawn)
        _ActorProcess(orders, order.welcome).run(order, listener)
    _deliver_last_calls()
    C.keep_heap_contents()


def _deliver_last_calls() -> None:
    """A call to this host outlives its caller, but one to another must have got there."""
    if (calls := state.client) is None:
        return
    calls.wait(lambda: not calls.rpc.list_undelivered(), _LAST_CALLS_SECONDS, nap=0.002)
    routes = set(calls.rpc.list_undelivered())
    for call in calls.pending_calls(lambda address: address.route in routes):
        print(
            f"mesh: rank {state.point.rank} was stopped, so its call of {call.method} may not "
            f"reach {call.addresses[0].name!r}, which is busy on another host",
            file=sys.stderr,
        )


def _take_place(welcome: Welcome, spawn: Spawn) -> None:
    state.plan, state.agent = welcome.plan, welcome.plan.address(welcome.rank, 0, AGENT)
    state.point = Point(welcome.rank, welcome.plan.shape)
    state.host, state.secret, state.root = state.agent.host, welcome.secret, welcome.root
    state.command, state.is_out_of_world = welcome.command, welcome.is_restart
    state.gateways |= welcome.gateways
    if "PYTHONBREAKPOINT" not in os.environ:
        sys.breakpointhook = debugger.set_trace
    if welcome.is_in_job:
        with suppress(OSError):  # This host need not have the script's folder.
            os.chdir(spawn.folder)
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(
                _NotingFile(old.fileno(), "w", closefd=False),
                old.encoding,
                old.errors,
                write_through=True,
            )
            for old in (sys.stdout, sys.stderr)
        )


class _NotingFile(io.FileIO):
    """Output and replies reach a job's script separately, so a reply says if there was any."""

    def write(self, data: Any, /) -> int:
        state.has_printed = True
        return super().write(data)


class _ActorProcess:
    """Starts and stops this process's actors. Once the agent exists, its loop takes the orders."""

    def __init__(self, orders: socket.socket, welcome: Welcome) -> None:
        self._orders = orders
        self._plan, self._rank = welcome.plan, welcome.rank
        self._has_more_orders = True
        self._is_main_thread_taken = False
        self._for_main_thread: queue.SimpleQueue[Server | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._cancellation = Cancellation(self._rank, self._may_bring, self._tell)
        state.cancellation = process.scopes = self._cancellation

    def run(self, agent_order: Order, listener: int | None) -> None:
        if not self._obey(agent_order.spawn, listener):
            return
        loop = self._cancellation.loop
        loop.call_soon_threadsafe(loop.add_reader, self._orders, self._take_orders)
        while server := self._for_main_thread.get():
            server.run()
            self._is_main_thread_taken = False
        for thread in self._threads:
            thread.join()

    def _take_orders(self) -> None:
        while self._has_more_orders and sockets.wait_readable(self._orders, 0):
            order, listener = receive_order(self._orders)
            if order is None:
                self._stop()
            else:
                self._obey(order.spawn, listener)

    def _obey(self, spawn: Spawn, listener: int | None) -> bool:
        # Another host may have its packages elsewhere, so this process's own folders stay.
        sys.path[:], sys.argv[:] = dict.fromkeys([*spawn.path, *sys.path]), spawn.argv
        if spawn.log_level is not None:
            logging.basicConfig(level=spawn.log_level)
        failure = NO_ROOM_FOR_LISTENER if listener is None else None
        try:
            if listener is not None:
                address = self._plan.address(self._rank, spawn.number, spawn.name)
                with naming_descriptor_limit("create an event loop"):
                    self._start(Server(address, listener, self._on_end))
        except (OSError, RuntimeError) as error:  # That covers a lack of threads, and MeshError.
            failure = str(error)
        if failure is None:
            send_answer(self._orders, spawn.number, None)
        else:
            self._note_end(spawn.number, f"its process {failure}", False)
        return failure is None

    def _start(self, server: Server) -> None:
        number = server.address.number
        if number == 0:
            self._cancellation.loop = server.loop
        state.servers[server.address.actor] = server
        # The first actor gets the main thread, which some libraries insist on.
        if number != 0 and not self._is_main_thread_taken:
            self._is_main_thread_taken = True
            return self._for_main_thread.put(server)
        thread = threading.Thread(target=server.run, name=server.address.name, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            del state.servers[server.address.actor]
            raise
        if number != 0:
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _on_end(self, server: Server, why: str, has_failed: bool) -> None:
        self._note_end(server.address.number, why, has_failed)

    def _note_end(self, number: int, why: str, has_failed: bool) -> None:
        state.ended_actors[number] = why
        send_answer(self._orders, number, why, has_failed)

    def _stop(self) -> None:
        self._has_more_orders = False
        self._cancellation.loop.remove_reader(self._orders)
        for (mesh, number), server in list(state.servers.items()):
            if number != 0 and mesh == self._plan.id:
                server.stop()
        self._for_main_thread.put(None)

    def _may_bring(self, call: CancelNotice) -> bool:
        # An actor's order is sent before any call of it, so an actor that is unknown after this
        # will never exist here.
        self._take_orders()
        server = state.servers.get((self._plan.id, call.actor))
        return server is not None and server.may_bring(call.token, call.number)

    def _tell(self, rank: int, notice: CancelNotice) -> Awaitable[int | None]:
        return ask("cancel", self._plan.address(rank, 0, AGENT), notice)
