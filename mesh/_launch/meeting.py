"""The launchers of `mesh run --nnodes` meet at node 0, compare their flags and number the ranks."""

from __future__ import annotations

import dataclasses
import errno
import itertools
import math
import secrets
import socket
import sys
import time
from dataclasses import dataclass
from typing import Any

import mesh
from mesh._bootstrap import network, secret
from mesh._bootstrap.contact import Contact
from mesh._build import source_hash
from mesh._errors import MeshError, MeshTimeoutError
from mesh._launch.environment import NodePlace
from mesh._launch.link import Link, LinkEnded, Links, Message

# After a failed meeting, node 0 stays this long to tell the launchers that are still dialling.
_LINGER_SECONDS = 2.0
# A launcher that has reached node 0 waits this much longer, since node 0 knows who is missing.
_ANSWER_SECONDS = 5.0
# With --nnodes MIN:MAX, node 0 waits this long for a further host once MIN have come.
_LAST_CALL_SECONDS = 5.0

# A launcher of a running job sends this in place of a hello. latecomers.py says when.
INVITATION: Message = {"type": "invitation"}


@dataclass(frozen=True)
class NodeFlags:
    nprocs: int
    least_nodes: int
    most_nodes: int
    node_rank: int | None  # With a range of nodes, none need be given.
    master_addr: str
    master_port: int
    keep_going: bool
    is_range: bool


@dataclass(frozen=True)
class Hello:
    """What a launcher says of itself."""

    launcher: str  # This is random, so that node 0 can recognise its own call.
    node: int | None
    host: str
    nprocs: int
    seconds: float  # It will wait this long.
    terms: dict[str, Any]  # These must be equal. Each is named as a user would know it.

    @property
    def name(self) -> str:
        return f"the launcher on {self.host}" if self.node is None else self.name_as(self.node)

    def name_as(self, node: int) -> str:
        return f"node {node} ({self.host})"


@dataclass(frozen=True)
class Meeting:
    place: NodePlace
    name: str  # This node goes by this name.
    peers: dict[Link, str]  # Node 0 has a link to each other node, and they have one to node 0.
    contacts: list[Contact] | None = None  # If the job is running already, these are ranks of it.


def terms_of(flags: NodeFlags) -> dict[str, Any]:
    nodes = f"{flags.least_nodes}:{flags.most_nodes}" if flags.is_range else flags.most_nodes
    return {
        "the version of mesh": f"{mesh.__version__} ({source_hash()})",
        "--nnodes": nodes,
        "--keep-going": flags.keep_going,
    }


def meet(
    links: Links, flags: NodeFlags, store_port: int, seconds: float, warn_after: float
) -> Meeting:
    """Waits for all launchers. Node 0's `store_port` becomes the ranks' MASTER_PORT."""
    host, node = socket.gethostname(), flags.node_rank
    own = Hello(secrets.token_hex(16), node, host, flags.nprocs, seconds, terms_of(flags))
    wait = _Wait(own, warn_after)
    # With a range, any launcher may find a running job, and may lose the one that it has found.
    while True:
        may_lead = node == 0 or (node is None and network.is_own(flags.master_addr))
        if may_lead and _listen(links, flags):
            meeting = _gather(links, flags, own, store_port, wait)
        else:
            meeting = _join(links, flags, own, wait, may_lead)
        if meeting is not None:
            return meeting
        links.stop_dialling()
        links.stop_listening()
        time.sleep(0.1)


def refuse(links: Links, link: Link, reason: str) -> None:
    link.send({"type": "refusal", "reason": reason})
    links.drop(link)


def read_hello(message: Message, own_name: str, own_terms: dict[str, Any]) -> Hello:
    """Raises if that launcher cannot work with this one."""
    if not _is_hello(message):
        raise MeshError(f"this launcher and {own_name} have different versions of mesh")
    hello = Hello(**message)
    for name, value in own_terms.items():
        if hello.terms.get(name) != value:
            raise MeshError(
                f"{own_name} and {hello.name} cannot work together, because {name} differs: "
                f"{value} against {hello.terms.get(name)}"
            )
    return hello


def _is_hello(message: Message) -> bool:
    return message.keys() == {field.name for field in dataclasses.fields(Hello)}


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


def _join(
    links: Links, flags: NodeFlags, own: Hello, wait: _Wait, may_lead: bool
) -> Meeting | None:
    where = f"node 0 at {flags.master_addr} port {flags.master_port}"
    links.dial(flags.master_addr, flags.master_port, dataclasses.asdict(own))
    lead_at = time.monotonic() + 1 if may_lead else math.inf
    while (event := links.next_event(1)) is None:
        if links.dialled is not None and links.dialled.is_proven:
            wait.check(_describe_silence(where, flags), _ANSWER_SECONDS)
        else:
            wait.check(f"{where} never came ({links.dial_error})")
            if time.monotonic() >= lead_at:
                return None
    return _read_answer(flags, own, where, *event)


def _describe_silence(where: str, flags: NodeFlags) -> str:
    other = ", or is not inside mesh.elastic(), or has all its nodes" * flags.is_range
    return f"{where} has not started the job{other}"


def _read_answer(
    flags: NodeFlags, own: Hello, where: str, link: Link, answer: Message | LinkEnded
) -> Meeting | None:
    if isinstance(answer, LinkEnded):
        if answer.is_wrong_secret:
            raise MeshError(secret.describe_mismatch(own.name, where))
        if flags.is_range and not answer.is_wrong_protocol:
            return None
        problem = "cannot join" if answer.is_wrong_protocol else "lost"
        raise MeshError(f"{own.name} {problem} {where} before the job started: {answer.reason}")
    if answer["type"] == "refusal":
        raise MeshError(answer["reason"])
    place = NodePlace(**answer["place"] | {"master_addr": flags.master_addr})
    contacts = answer.get("contacts") and [Contact(*fields) for fields in answer["contacts"]]
    return Meeting(place, own.name_as(place.node), {link: answer["name"]}, contacts)


def _accept_invitation(
    links: Links, flags: NodeFlags, own: Hello, wait: _Wait, inviter: Link
) -> Meeting | None:
    where = f"the running job's launcher at {inviter.peer}"
    links.stop_dialling()
    links.stop_listening()
    inviter.send(dataclasses.asdict(own))
    while True:
        if (event := links.next_event(1)) is None:
            wait.check(_describe_silence(where, flags))
        elif event[0] is inviter:
            return _read_answer(flags, own, where, *event)
        else:
            links.drop(event[0])


def _gather(
    links: Links, flags: NodeFlags, own: Hello, store_port: int, wait: _Wait
) -> Meeting | None:
    if not network.is_own(flags.master_addr):
        # Either the address is forwarded to this host, or its owner is node 0 too and will say so.
        links.dial(flags.master_addr, flags.master_port, dataclasses.asdict(own))
    callers: dict[Link, Hello] = {}
    last_call = time.monotonic() + _LAST_CALL_SECONDS
    try:
        while (count := 1 + len(callers)) < flags.most_nodes:
            if count >= flags.least_nodes and time.monotonic() >= last_call:
                break
            if (event := links.next_event(1)) is None:
                if count < flags.least_nodes:
                    wait.check(_describe_missing(links, [own, *callers.values()], flags))
            elif event[1] == INVITATION and flags.is_range:
                for link in callers:
                    links.drop(link)  # It dials again, and then finds the running job.
                callers.clear()
                return _accept_invitation(links, flags, own, wait, event[0])
            elif _note_caller(links, flags, own, callers, *event):
                wait.shorten(callers[event[0]].seconds)
                last_call = time.monotonic() + _LAST_CALL_SECONDS
    except MeshError as error:
        links.stop_dialling()
        _call_off(links, list(callers), str(error), flags.most_nodes - 1)
        raise
    links.stop_dialling()
    return _start(flags, own, callers, store_port)


def _start(flags: NodeFlags, own: Hello, callers: dict[Link, Hello], store_port: int) -> Meeting:
    ordered = sorted(callers.items(), key=lambda caller: caller[1].node or math.inf)
    sizes = [own.nprocs, *(hello.nprocs for _, hello in ordered)]
    firsts, name, peers = [0, *itertools.accumulate(sizes)], own.name_as(0), {}
    place = NodePlace(own.launcher, 0, len(sizes), 0, firsts[-1], flags.master_addr, store_port)
    for node, (link, hello) in enumerate(ordered, 1):
        theirs = dataclasses.replace(place, node=node, first_rank=firsts[node])
        link.send({"type": "start", "name": name, "place": dataclasses.asdict(theirs)})
        peers[link] = hello.name_as(node)
    return Meeting(place, name, peers)


def _listen(links: Links, flags: NodeFlags) -> bool:
    """Returns False if the port may be that of another launcher of this job."""
    try:
        links.listen(flags.master_addr, flags.master_port)
    except OSError as error:
        if flags.is_range and error.errno == errno.EADDRINUSE:
            return False
        hint = (
            "; another job, or another launcher with --node-rank 0, may be using it. Give each "
            "job its own --master-port"
            if error.errno == errno.EADDRINUSE
            else ""
        )
        reason = f"node 0 cannot listen on port {flags.master_port} ({error.strerror}){hint}"
        raise MeshError(reason) from None
    return True


def _note_caller(
    links: Links,
    flags: NodeFlags,
    own: Hello,
    callers: dict[Link, Hello],
    link: Link,
    event: Message | LinkEnded,
) -> bool:
    """Returns whether the event is the hello of a new launcher, and raises if it ends the job."""
    if isinstance(event, LinkEnded):
        if (lost := callers.pop(link, None)) and not flags.is_range:
            raise MeshError(f"lost {lost.name} before the job started: {event.reason}")
    elif link is links.dialled:
        raise MeshError(event.get("reason", "another launcher is node 0 at --master-addr"))
    elif event.get("launcher") == own.launcher:
        links.stop_dialling()
        links.drop(link)
    elif _is_hello(event):
        taken = {hello.node: hello for hello in (*callers.values(), own)}
        callers[link] = Hello(**event)  # It must hear of a disagreement too.
        hello = read_hello(event, own.name, own.terms)
        if hello.node is not None and hello.node in taken:
            raise MeshError(
                f"two launchers have --node-rank {hello.node}, on {taken[hello.node].host} and "
                f"{hello.host}; give each its own, from 0 to {flags.most_nodes - 1}"
            )
        return True
    elif event == INVITATION:
        links.drop(link)
    else:
        refuse(links, link, f"this launcher and {own.name} have different versions of mesh")
    return False


def _describe_missing(links: Links, came: list[Hello], flags: NodeFlags) -> str:
    count, nodes = flags.least_nodes - len(came), {hello.node for hello in came}
    missing = itertools.islice((node for node in range(flags.least_nodes) if node not in nodes), 20)
    listed = ", ".join(map(str, missing)) + (f" and {count - 20} more" if count > 20 else "")
    who = f"{count} more node(s)" if flags.is_range else f"node{'s' * (count != 1)} {listed}"
    hint = _suspect(links, flags.master_addr)
    return f"{who} never came{f' ({hint})' if hint else ''}"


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
