"""The launchers of `mesh run --nnodes` meet at node 0, compare their flags and number the ranks."""

from __future__ import annotations

import dataclasses
import errno
import itertools
import secrets
import socket
import sys
import time
from dataclasses import dataclass
from typing import Any

import mesh
from mesh._bootstrap import network, secret
from mesh._build import source_hash
from mesh._errors import MeshError, MeshTimeoutError
from mesh._launch.environment import NodePlace
from mesh._launch.link import Link, LinkEnded, Links, Message

# After a failed meeting, node 0 stays this long to tell the launchers that are still dialling.
_LINGER_SECONDS = 2.0
# A launcher that has reached node 0 waits this much longer, since node 0 knows who is missing.
_ANSWER_SECONDS = 5.0


@dataclass(frozen=True)
class NodeFlags:
    nprocs: int
    nnodes: int
    node_rank: int
    master_addr: str
    master_port: int
    keep_going: bool


@dataclass(frozen=True)
class Hello:
    """What a launcher says of itself."""

    launcher: str  # This is random, so that node 0 can recognise its own call.
    node: int
    host: str
    nprocs: int
    seconds: float  # It will wait this long.
    terms: dict[str, Any]  # These must be equal. Each is named as a user would know it.

    @property
    def name(self) -> str:
        return name_node(self.node, self.host)


@dataclass(frozen=True)
class Meeting:
    place: NodePlace
    name: str  # This node goes by this name.
    peers: dict[Link, str]  # Node 0 has a link to each other node, and they have one to node 0.


def name_node(node: int, host: str) -> str:
    return f"node {node} ({host})"


def meet(
    links: Links, flags: NodeFlags, store_port: int, seconds: float, warn_after: float
) -> Meeting:
    """Waits for all launchers. Node 0's `store_port` becomes the ranks' MASTER_PORT."""
    terms = {
        "the version of mesh": f"{mesh.__version__} ({source_hash()})",
        "--nnodes": flags.nnodes,
        "--keep-going": flags.keep_going,
    }
    own = Hello(
        secrets.token_hex(16), flags.node_rank, socket.gethostname(), flags.nprocs, seconds, terms
    )
    wait = _Wait(own, warn_after)
    if flags.node_rank == 0:
        return _gather(links, flags, own, store_port, wait)
    return _join(links, flags, own, wait)


def refuse(links: Links, link: Link, reason: str) -> None:
    link.send({"type": "refusal", "reason": reason})
    links.drop(link)


def refuse_latecomer(links: Links, link: Link, message: Message, nnodes: int) -> None:
    refuse(
        links,
        link,
        f"the job at this address and port has already started with all of its {nnodes} nodes, so "
        f"there is no place for another --node-rank {message.get('node')}",
    )


class _Wait:
    def __init__(self, own: Hello, warn_after: float) -> None:
        self._name = own.name
        self._start = time.monotonic()
        self._warn_at: float | None = self._start + warn_after
        self._deadline = self._start + own.seconds

    def shorten(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def check(self, problem: str, extra: float = 0) -> None:
        now = time.monotonic()
        if now >= self._deadline + extra:
            raise MeshTimeoutError(
                f"{self._name} gave up after {now - self._start:.0f} s: {problem}. Start `mesh "
                "run` on every host, with the same --master-addr and --master-port and its own "
                "--node-rank; or raise MESH_STARTUP_TIMEOUT"
            )
        if self._warn_at is not None and now >= self._warn_at:
            self._warn_at = None
            print(f"mesh run: still waiting, since so far {problem}", file=sys.stderr, flush=True)


def _join(links: Links, flags: NodeFlags, own: Hello, wait: _Wait) -> Meeting:
    where = f"node 0 at {flags.master_addr} port {flags.master_port}"
    links.dial(flags.master_addr, flags.master_port, dataclasses.asdict(own))
    while (event := links.next_event(1)) is None:
        if links.dialled is not None and links.dialled.is_proven:
            wait.check(f"{where} has not started the job", _ANSWER_SECONDS)
        else:
            wait.check(f"{where} never came ({links.dial_error})")
    link, answer = event
    if isinstance(answer, LinkEnded):
        if answer.is_wrong_secret:
            raise MeshError(secret.describe_mismatch(own.name, where))
        problem = "cannot join" if answer.is_wrong_protocol else "lost"
        raise MeshError(f"{own.name} {problem} {where} before the job started: {answer.reason}")
    if answer["type"] == "refusal":
        raise MeshError(answer["reason"])
    place = NodePlace(**answer["place"] | {"master_addr": flags.master_addr})
    return Meeting(place, own.name, {link: answer["name"]})


def _gather(links: Links, flags: NodeFlags, own: Hello, store_port: int, wait: _Wait) -> Meeting:
    _listen(links, flags)
    if not network.is_own(flags.master_addr):
        # Either the address is forwarded to this host, or its owner is node 0 too and will say so.
        links.dial(flags.master_addr, flags.master_port, dataclasses.asdict(own))
    callers: dict[Link, Hello] = {}
    nodes = {0: own}
    try:
        while len(nodes) < flags.nnodes:
            if event := links.next_event(1):
                if hello := _read_hello(links, own, callers, *event):
                    callers[event[0]] = hello
                    _require_agreement(hello, nodes)
                    nodes[hello.node] = hello
                    wait.shorten(hello.seconds)
            else:
                wait.check(_describe_missing(links, nodes, flags))
    except MeshError as error:
        links.stop_dialling()
        _call_off(links, list(callers), str(error), flags.nnodes - 1)
        raise
    links.stop_dialling()
    firsts = [0, *itertools.accumulate(nodes[node].nprocs for node in range(flags.nnodes))]
    place = NodePlace(own.launcher, 0, flags.nnodes, 0, firsts[-1], flags.master_addr, store_port)
    for link, hello in callers.items():
        theirs = dataclasses.replace(place, node=hello.node, first_rank=firsts[hello.node])
        link.send({"type": "start", "name": own.name, "place": dataclasses.asdict(theirs)})
    return Meeting(place, own.name, {link: hello.name for link, hello in callers.items()})


def _listen(links: Links, flags: NodeFlags) -> None:
    try:
        links.listen(flags.master_addr, flags.master_port)
    except OSError as error:
        hint = (
            "; another job, or another launcher with --node-rank 0, may be using it. Give each "
            "job its own --master-port"
            if error.errno == errno.EADDRINUSE
            else ""
        )
        reason = f"node 0 cannot listen on port {flags.master_port} ({error.strerror}){hint}"
        raise MeshError(reason) from None


def _read_hello(
    links: Links, own: Hello, callers: dict[Link, Hello], link: Link, event: Message | LinkEnded
) -> Hello | None:
    """Returns the hello if the event is that of a new launcher, and raises if it ends the job."""
    if isinstance(event, LinkEnded):
        if link in callers:
            raise MeshError(f"lost {callers[link].name} before the job started: {event.reason}")
    elif link is links.dialled:
        raise MeshError(event["reason"])
    elif event.get("launcher") == own.launcher:
        links.stop_dialling()
        links.drop(link)
    elif event.keys() == {field.name for field in dataclasses.fields(Hello)}:
        return Hello(**event)
    else:
        refuse(links, link, f"this launcher and {own.name} have different versions of mesh")
    return None


def _require_agreement(hello: Hello, nodes: dict[int, Hello]) -> None:
    for name, value in nodes[0].terms.items():
        if hello.terms.get(name) != value:
            raise MeshError(
                f"{nodes[0].name} and {hello.name} cannot work together, because {name} differs: "
                f"{value} against {hello.terms.get(name)}"
            )
    if hello.node in nodes:
        raise MeshError(
            f"two launchers have --node-rank {hello.node}, on {nodes[hello.node].host} and "
            f"{hello.host}; give each its own, from 0 to {hello.terms['--nnodes'] - 1}"
        )


def _describe_missing(links: Links, nodes: dict[int, Hello], flags: NodeFlags) -> str:
    count = flags.nnodes - len(nodes)
    missing = itertools.islice((node for node in range(flags.nnodes) if node not in nodes), 20)
    listed = ", ".join(map(str, missing)) + (f" and {count - 20} more" if count > 20 else "")
    hint = _suspect(links, flags.master_addr)
    return f"node{'s' * (count != 1)} {listed} never came{f' ({hint})' if hint else ''}"


def _suspect(links: Links, master_addr: str) -> str | None:
    """The likely reason why launchers have not reached node 0, if node 0 can see one."""
    if links.refused_peer:
        return secret.describe_mismatch("node 0", f"a caller at {links.refused_peer}")
    if network.is_loopback(master_addr):
        return (
            f"with --master-addr {master_addr}, node 0 listens only for launchers of its own host"
        )
    if not network.is_own(master_addr):
        return f"--master-addr {master_addr} is no address of node 0's host"
    return None


def _call_off(links: Links, callers: list[Link], reason: str, expected: int) -> None:
    for link in callers:
        refuse(links, link, reason)
    told, deadline = len(callers), time.monotonic() + _LINGER_SECONDS
    while told < expected and time.monotonic() < deadline:
        if (event := links.next_event(1)) and not isinstance(event[1], LinkEnded):
            refuse(links, event[0], reason)
            told += 1
