"""This process as a member of an elastic job: its mailbox, its views, and the mail that counts."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from mesh._bootstrap import network
from mesh._bootstrap.contact import Contact
from mesh._bootstrap.job_log import Stage
from mesh._bootstrap.offer import Offer
from mesh._bootstrap.rendezvous import own_host
from mesh._elastic.mailbox import Mailbox, Message
from mesh._elastic.views import View, Views
from mesh._errors import MeshError, PeerDiedError
from mesh._runtime.startup import own_process_key
from mesh._settings import Settings

# A notice to a process that answers at all is on its way within this time.
_NOTICE_SECONDS = 1.0


class NoWayOn(Exception):
    """This rank cannot go on. elastic() raises `error`, which is no fault of its own code."""

    def __init__(self, error: MeshError, stage: Stage = Stage.INSIDE) -> None:
        """The launcher takes this rank's exit for a mere loss, unless `stage` says otherwise."""
        self.error = error
        self.stage = stage


@dataclass(frozen=True)
class Rules:
    min_ranks: int
    timeout: float
    settings: Settings
    address: network.Choice | None  # This is None in a job that cannot have other hosts.
    # What this returns must be equal on all ranks. Each key is named as a user would know it.
    terms: Callable[[], dict[str, Any]]

    @property
    def patience(self) -> float:
        """How long too few ranks wait for more."""
        return self.settings.startup_timeout if self.timeout == math.inf else self.timeout


class Proposal(NamedTuple):
    view: View
    offer: Offer
    descriptions: list[Any]  # These are of all members' offers, by rank.


def first_difference(own: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    for name, value in own.items():
        if theirs.get(name) != value:
            return f"{name} differs: {value} against {theirs.get(name)}"
    return None


class Member:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.mailbox = Mailbox(own_host(rules.settings), rules.address)
        self.contact = self.mailbox.contact
        self.views = Views(View(-1, ()))
        self._left_out: set[Contact] = set()
        self._kept: list[Message] = []

    @property
    def is_established(self) -> bool:
        return bool(self.views.established.members)

    def make_offer(self) -> Offer:
        return Offer(self.rules.address, own_process_key(), self.rules.settings)

    def send(self, receiver: Contact, kind: str, **fields: Any) -> None:
        """Says with each message which views this process knows."""
        view = self.views.established
        known = {"number": view.number, "name": view.name, "newest": self.views.newest_number}
        self.mailbox.send(receiver, kind, views=known if self.is_established else None, **fields)

    def receive(self, seconds: float = 0) -> list[Message]:
        """Returns the messages about the next change of view. Raises if this rank is left out."""
        kept, self._kept = self._kept, []
        return list(filter(self._counts, kept + self.mailbox.receive(0 if kept else seconds)))

    def keep(self, messages: list[Message]) -> None:
        """The next receive() returns these again, if they still count."""
        self._kept += messages

    def is_change_due(self) -> bool:
        """Whether a process wants to join, or a member has left the world."""
        messages = [
            message
            for message in self.receive()
            if message["kind"] != "join"
            or Contact(*message["joiner"]).is_listening(self.contact.host)
        ]
        self.keep(messages)
        return any(message["kind"] in ("join", "call", "report") for message in messages)

    def is_left_out(self) -> bool:
        try:
            self.keep(self.receive())
        except NoWayOn:
            return True
        return False

    def close(self) -> None:
        self.mailbox.flush(self._left_out, _NOTICE_SECONDS)
        self.mailbox.close()

    def establish(self, view: View) -> None:
        self._left_out = set(self.views.members()).difference(view.members)
        self.views.establish(view)
        self.mailbox.hang_up()
        # A rank that is stopped must find this when it wakes, even if all others are gone by then.
        for member in self._left_out:
            self.send(member, "left out")

    def announce_failure(self, reason: str) -> None:
        """Keeps the others from taking this rank's end for a death, and going on."""
        members = self.views.established.members
        for member in members:
            self.send(member, "failed", rank=members.index(self.contact), reason=reason)
        self.mailbox.flush(members, _NOTICE_SECONDS)

    def _counts(self, message: Message) -> bool:
        if message["kind"] == "join":
            return self._may_join(Contact(*message["joiner"]), message["terms"])
        if (theirs := message["views"]) is None or not self.is_established:
            return True
        views = self.views
        if theirs["number"] > views.established.number:
            known = [view for view in views.accepted if view.name == theirs["name"]]
            if not known:
                raise NoWayOn(self._left_out_error())
            views.establish(known[0])
        if message["sender"] not in views.established.members:
            self.send(message["sender"], "left out")
            return False
        return bool(theirs["newest"] >= views.established.number)

    def _may_join(self, joiner: Contact, terms: dict[str, Any]) -> bool:
        if joiner in self.views.established.members:
            return False
        if difference := first_difference(self.rules.terms(), terms):
            self.send(joiner, "refusal", reason=difference)
        return difference is None

    def _left_out_error(self) -> MeshError:
        rank = self.views.established.members.index(self.contact)
        return MeshError(
            f"rank {rank} was left out, and the other ranks have gone on without it. It held them "
            "up for longer than the timeout of elastic(), or they could not reach it"
        )


def failure_of_another(message: Message) -> NoWayOn:
    error = PeerDiedError(
        f"rank {message['rank']} raised {message['reason']} inside elastic(). That is no change of "
        "ranks, so it ends the job; see that rank's output",
        message["rank"],
    )
    return NoWayOn(error, Stage.FAILED)
