"""The script's side of a job: one thread that meets the hosts, and then stays linked to them."""

from __future__ import annotations

import base64
import itertools
import json
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from mesh._bootstrap import network, secret
from mesh._errors import MeshError, MeshTimeoutError
from mesh._job.gateway import as_seen_here, open_gateway
from mesh._job.launcher import Launcher
from mesh._job.protocol import Exchange, list_terms
from mesh._job.remote import RemoteProcesses
from mesh._launch.link import LONGEST_MESSAGE, Link, LinkEnded, Message
from mesh._launch.output import Console, Relay
from mesh.actor._future import Promise
from mesh.actor._rpc.client import client
from mesh.actor._state import Gateway, state
from mesh.actor._supervision.manager import StartProcesses
from mesh.actor._supervision.own_process import own_agent, own_process
from mesh.actor._supervision.spawning import stop_at_exit

_CHECK_SECONDS = 0.1
_EXPLAIN_AFTER = 3.0  # A wait for the scheduler that is longer than this is explained.


@dataclass
class _Host:
    id: str
    link: Link
    name: str
    relays: list[Relay]
    gateway: Gateway | None = None
    loss: str | None = None  # This says why its link has ended.
    requests: dict[int, Request] = field(default_factory=dict)


class Request(Promise):
    reply: Message | None = None  # It stays None if the host is lost.


class JobHosts:
    def __init__(self, count: int, launcher: Launcher, gateway_port: int = 0) -> None:
        self.id = secrets.token_hex(8)
        self.ids = [secrets.token_hex(12) for _ in range(count)]
        self.meshes: dict[str, RemoteProcesses] = {}
        self.ready = Promise("the job's hosts")  # It is also done after a failure.
        self.failure: MeshError | None = None
        self.waits_for = "the engine to start them"
        self.own_gateway: Gateway | None = None
        self._launcher = launcher
        self._gateway_port = gateway_port
        self._hosts: dict[str, _Host] = {}
        self._by_link: dict[Link, _Host] = {}
        self._numbers = itertools.count()
        self._is_closing = False
        self._closed = Promise("the job to end")
        self._pid = os.getpid()
        if secret.is_set() and not state.jobs:
            state.secret = secret.read()
            client().rpc.set_key(state.key)
        own_process()
        self._exchange = Exchange(state.secret)
        state.jobs.append(self)
        stop_at_exit()
        threading.Thread(target=self._run, name="mesh-job", daemon=True).start()

    def starter(self, env: Mapping[str, str]) -> StartProcesses:
        return lambda plan, on_event, _: RemoteProcesses(self, plan, env, on_event)

    def name_of(self, host: str) -> str:
        return self._hosts[host].name

    def loss_of(self, host: str) -> str | None:
        return self._hosts[host].loss

    def tell(self, hosts: Iterable[str], message: Message) -> None:
        for host in hosts:
            self._exchange.send(self._hosts[host].link, message)

    def ask(self, messages: Mapping[str, Message], timeout: float | None = None) -> list[Any]:
        """Returns the result of each host, or None for one that is lost."""
        if any(len(json.dumps(m)) > LONGEST_MESSAGE - 100 for m in messages.values()):
            raise ValueError(f"the variables and paths for a host exceed {LONGEST_MESSAGE} bytes")
        requests = []
        for name, message in messages.items():
            host = self._hosts[name]
            number, request = next(self._numbers), Request(f"the host {host.name}")
            host.requests[number] = request
            self._exchange.send(host.link, message | {"id": number})
            if host.loss is not None:
                request.complete()
            requests.append((host, request))
        results = []
        for host, request in requests:
            request.get(state.settings.startup_timeout if timeout is None else timeout)
            if "error" in (reply := request.reply or {}):
                raise MeshError(f"on {host.name}: {reply['error']}")
            results.append(reply.get("result"))
        return results

    def close(self) -> None:
        """Kills the processes on all hosts, and gives the hosts back."""
        if self._pid == os.getpid():
            self._is_closing = True
            self._exchange.wake()
            self._closed.get()

    def _run(self) -> None:
        try:
            with ExitStack() as stack:
                stack.enter_context(closing(self._launcher))
                stack.callback(self._leave)
                self._meet(stack)
                self.ready.complete()
                while not self._is_closing:
                    self._turn(None, self._on_message)
        except Exception as error:
            self.failure = error if isinstance(error, MeshError) else MeshError(repr(error))
            self.failure.__cause__ = None if error is self.failure else error
        finally:
            self.failure = self.failure or MeshError("the job has been killed")
            self.ready.complete()
            self._closed.complete()

    def _turn(self, seconds: float | None, handle: Callable[[Link, Message], None]) -> None:
        for link, message in self._exchange.turn(seconds):
            if not isinstance(message, LinkEnded):
                handle(link, message)
            elif host := self._by_link.get(link):
                self._lose(host, message.reason.lower())

    def _meet(self, stack: ExitStack) -> None:
        links = self._exchange.links
        links.listen(self._launcher.listen_at(), 0)
        self._launcher.start(links.port, os.fsdecode(state.secret))
        began = running_since = time.monotonic()
        explained = None
        while missing := [n for n, host in enumerate(self.ids) if not self._is_ready(host)]:
            if self._is_closing:
                raise MeshError("the job has been killed")
            self._turn(_CHECK_SECONDS, self._on_greeting)
            now, reason = time.monotonic(), self._check()
            self.waits_for = reason or f"the hosts {', '.join(map(str, missing[:20]))} to report"
            if reason is not None:
                running_since = now
                if reason != explained and now > began + _EXPLAIN_AFTER:
                    print(f"mesh: waiting for {(explained := reason)}", file=sys.stderr, flush=True)
            elif now > running_since + state.settings.startup_timeout:
                raise MeshTimeoutError(
                    f"gave up after {now - running_since:.0f} s of waiting for {self.waits_for}. "
                    "Check that they can reach this host, or raise MESH_STARTUP_TIMEOUT"
                )
        links.stop_listening()
        self._start(stack)

    def _is_ready(self, host: str) -> bool:
        return host in self._hosts and self._hosts[host].gateway is not None

    def _check(self) -> str | None:
        lost = next((host for host in self._hosts.values() if host.loss), None)
        if lost is None:
            return self._launcher.check()
        time.sleep(0.5)  # The engine may know why, once the host's program has exited.
        self._launcher.check()
        raise MeshError(f"lost the host {lost.name} before the job had started: {lost.loss}")

    def _on_greeting(self, link: Link, message: Message) -> None:
        if host := self._by_link.get(link):
            if message["type"] != "ready":
                return self._on_message(link, message)
            host.gateway = as_seen_here(Gateway(*message["gateway"]))
            return
        name, number = message["name"], message["number"]
        for term, value in list_terms().items():
            if (theirs := message.get("terms", {}).get(term)) != value:
                raise MeshError(
                    f"the host {name} cannot work with this script, because {term} differs: "
                    f"{theirs} there against {value} here"
                )
        if number not in range(len(self.ids)) or self.ids[number] in self._hosts:
            raise MeshError(f"the engine has given {name} the number {number}, which is not free")
        relays = [Relay(Console(stream), "") for stream in ("stdout", "stderr")]
        host = _Host(self.ids[number], link, f"{name} (host {number})", relays)
        self._hosts[host.id] = self._by_link[link] = host
        root = tuple(state.root or own_agent())
        accept = {"host": host.id, "root": root, "command": state.command}
        link.send({"type": "accept", "port": self._gateway_port, **accept})

    def _start(self, stack: ExitStack) -> None:
        gateways = {}
        for host in self._hosts.values():
            assert host.gateway is not None
            gateways[host.id] = host.gateway._replace(name=host.name)
            client().rpc.set_host_lost(host.gateway.route, False)
        address = self._hosts[self.ids[0]].link.local_address()
        gateway, self.own_gateway = open_gateway(
            network.listen(network.Choice(address, "the route from the job's first host"))
        )
        stack.callback(gateway.close)
        state.gateways |= gateways
        state.gateways.setdefault(state.host, self.own_gateway)
        entries = list((gateways | {state.host: self.own_gateway}).items())
        for start in range(0, len(entries), 500):  # A message has a limit.
            self.tell(self.ids, {"type": "start", "gateways": dict(entries[start : start + 500])})

    def _on_message(self, link: Link, message: Message) -> None:
        if (host := self._by_link.get(link)) is None:
            self._exchange.links.drop(link)
        elif message["type"] == "output":
            host.relays[message["stream"]].feed(base64.b64decode(message["data"]))
            link.send({"type": "printed", "bytes": message["bytes"]})
        elif message["type"] == "event":
            if processes := self.meshes.get(message["mesh"]):
                processes.on_report(message["kind"], message["fields"])
        elif request := host.requests.pop(message["id"], None):
            request.reply = message
            request.complete()

    def _lose(self, host: _Host, why: str) -> None:
        if host.loss is not None:
            return
        host.loss = why
        for relay in host.relays:
            relay.close()
        for processes in list(self.meshes.values()):
            processes.on_lost_host(host.id, self._is_closing)
        if host.gateway is not None:
            client().rpc.set_host_lost(host.gateway.route, True)
        while host.requests:
            host.requests.popitem()[1].complete()

    def _leave(self) -> None:
        self._is_closing = True
        state.jobs.remove(self)
        for host in self._hosts.values():
            self._lose(host, "the job has ended")
        self._exchange.close()
        if self.own_gateway is not None and state.gateways.get(state.host) is self.own_gateway:
            del state.gateways[state.host]
            for other in filter(None, (job.own_gateway for job in state.jobs)):
                state.gateways[state.host] = other
