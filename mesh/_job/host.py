"""One host of a job: it starts and watches the processes that the script asks for."""

from __future__ import annotations

import base64
import io
import math
import os
import queue
import socket
import sys
import threading
import traceback
from contextlib import ExitStack
from typing import Any

from mesh._bootstrap import network
from mesh._errors import MeshError
from mesh._job.gateway import as_seen_here, open_gateway
from mesh._job.protocol import OUTPUT_WINDOW, Exchange
from mesh._launch.environment import NodePlace, reserve_port
from mesh._launch.link import Link, LinkEnded, Message
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.staging import discard_for
from mesh.actor._shape import Shape
from mesh.actor._state import Gateway, state
from mesh.actor._supervision.local import LocalProcesses
from mesh.actor._supervision.processes import Event, MeshPlan, Spawn

_REQUESTS = ("start", "reserve", "start_mesh", "serve", "tell", "relay")


def serve(exchange: Exchange, link: Link, accept: Message) -> None:
    """Returns when the link has ended."""
    state.host, state.command, state.is_host_of_job = accept["host"], accept["command"], True
    state.root = Address(*accept["root"])
    choice = network.configured_address(state.settings.address)
    choice = choice or network.Choice(link.local_address(), "the route to the script")
    gateway, found = open_gateway(network.listen(choice, accept["port"]))
    exchange.send(link, {"type": "ready", "gateway": found})
    server = _Host(exchange, link)
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.BufferedWriter(_Stream(server, stream)), errors="replace")
        for stream in range(2)
    )
    # Requests may wait for the script to print, so another thread than this one carries them out.
    threading.Thread(target=server.obey, name="mesh-requests", daemon=True).start()
    while True:
        for _, message in exchange.turn(None):
            if isinstance(message, LinkEnded):
                return gateway.close()
            server.take(message)


class _Host:
    def __init__(self, exchange: Exchange, link: Link) -> None:
        self._send = lambda message: exchange.send(link, message)
        self._requests: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._meshes: dict[str, LocalProcesses] = {}
        self._ports: dict[str, socket.socket] = {}  # Each is kept for its mesh's rank 0.
        self._room = threading.Condition()  # It guards the next.
        self._unprinted = 0

    def take(self, message: Message) -> None:
        if message["type"] != "printed":
            return self._requests.put(message)
        with self._room:
            self._unprinted -= message["bytes"]
            self._room.notify_all()

    def obey(self) -> None:
        while True:
            request = self._requests.get()
            kind, number = request.pop("type"), request.pop("id", None)
            assert kind in _REQUESTS
            try:
                reply = {"result": getattr(self, f"_{kind}")(**request)}
            except Exception as error:
                is_known = isinstance(error, MeshError | OSError)
                reply = {"error": str(error) if is_known else traceback.format_exc()}
            if number is not None:
                self._send({"type": "reply", "id": number, **reply})

    def send_output(self, stream: int, data: bytes) -> None:
        for start in range(0, len(data), OUTPUT_WINDOW):
            piece = data[start : start + OUTPUT_WINDOW]
            with self._room:
                self._room.wait_for(lambda: self._unprinted < OUTPUT_WINDOW)
                # Each message counts for more than its bytes, since it takes more in the buffers.
                self._unprinted += (size := len(piece) + 512)
                text = base64.b64encode(piece).decode()
                self._send({"type": "output", "stream": stream, "data": text, "bytes": size})

    def _start(self, gateways: dict[str, list[Any]]) -> None:
        state.gateways |= {host: as_seen_here(Gateway(*one)) for host, one in gateways.items()}

    def _reserve(self, mesh: str) -> int:
        self._ports[mesh] = reserve_port()
        return int(self._ports[mesh].getsockname()[1])

    def _start_mesh(
        self, mesh: str, shape: Any, hosts: list[str], env: dict[str, str], job: str, port: int
    ) -> None:
        plan = MeshPlan(mesh, Shape(*map(tuple, shape)), hosts)
        node, master = hosts.index(state.host), state.gateways[hosts[0]].ip
        first = plan.ranks_on(node).start
        place = NodePlace(job, node, len(hosts), first, plan.shape.size(), master, port)

        def on_event(event: Event) -> None:
            kind = type(event).__name__
            self._send({"type": "event", "mesh": mesh, "kind": kind, "fields": event})

        with ExitStack() as stack:
            stack.callback(self._forget, mesh)
            processes = self._meshes[mesh] = LocalProcesses(plan, env, on_event, place)
            stack.callback(processes.close)
            watch = threading.Thread(target=self._watch, args=(processes, stack.pop_all()))
            watch.start()

    def _watch(self, processes: LocalProcesses, resources: ExitStack) -> None:
        try:
            with resources:
                while processes.is_running:
                    processes.wait(math.inf)
        except BaseException:  # Nobody would report these processes' ends, so the host is lost.
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)

    def _forget(self, mesh: str) -> None:
        self._meshes.pop(mesh, None)
        discard_for(mesh)
        if reservation := self._ports.pop(mesh, None):
            reservation.close()

    def _serve(self, mesh: str, spawn: list[Any]) -> None:
        if processes := self._meshes.get(mesh):
            processes.serve(Spawn(*spawn))

    def _tell(self, mesh: str, method: str, arguments: list[Any]) -> None:
        if processes := self._meshes.get(mesh):
            getattr(processes, method)(*arguments)
        elif method == "end" and (reservation := self._ports.pop(mesh, None)):
            reservation.close()

    def _relay(self) -> None:
        for processes in self._meshes.copy().values():
            processes.relay_output()


class _Stream(io.RawIOBase):
    """This process's standard output or error, to which those of its children are relayed."""

    def __init__(self, host: _Host, number: int) -> None:
        self._host = host
        self._number = number

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._host.send_output(self._number, bytes(data))
        return len(data)
