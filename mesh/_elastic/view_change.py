"""The members agree on who is in the next world. docs/architecture.md has the protocol.

call    leader to all: "report to me". It also wakes those that have noticed nothing.
report  to the leader: the views that the sender has accepted, and its offer for the new world.
here    to whoever has called or reported, so that a rank which waits is not taken for stopped.
view    leader to the new members: who they are, with all their offers.
stop    leader to those that reported: there is no quorum, or there are too few.
join    from a replacement to any member, which passes it on to the leader.
"""

from __future__ import annotations

import math
import sys
import time

from mesh._bootstrap.contact import Contact
from mesh._bootstrap.deadline import name_ranks
from mesh._bootstrap.job_log import Stage
from mesh._bootstrap.offer import Offer
from mesh._elastic.mailbox import Message, Reach
from mesh._elastic.member import Member, NoWayOn, Proposal, failure_of_another
from mesh._elastic.views import View
from mesh._errors import MeshError, MeshTimeoutError

_TICK_SECONDS = 0.05
# Ranks notice a fault at slightly different times, so none is late any sooner than this.
_GRACE_SECONDS = 1.0
# Until the others have had their grace, a rank may wrongly find itself in a minority.
_MINORITY_SECONDS = 2 * _GRACE_SECONDS
_JOINER_SECONDS = 1.0  # The members wait this long for a replacement that has asked to join.
# If a candidate's host does not answer in this time, the next candidates' may not either.
_DIAL_ALL_SECONDS = 0.2


class ViewChange:
    """The leader is the first member that is neither dead, nor unreachable, nor late."""

    def __init__(self, member: Member, held_since: float, has_finished: bool) -> None:
        """A rank is late once the timeout has passed after `held_since`, on the monotonic clock."""
        self._member = member
        self._mailbox = member.mailbox
        self._rules = member.rules
        self._has_finished = has_finished
        self._start = time.monotonic()
        self._held_since = held_since
        self._heard: dict[Contact, float] = {}
        self._listeners: set[Contact] = set()  # These get heartbeats.
        self._next_heartbeat = 0.0
        self._leader: Contact | None = None
        self._offer: Offer | None = None
        self._joins: dict[Contact, Message] = {}
        # The rest is for the leader.
        self._reports: dict[Contact, Message] = {}
        self._called: dict[Contact, float] = {}
        self._stuck_since: dict[str, float] = {}
        self._has_decided = False

    def run(self) -> Proposal:
        """Raises NoWayOn if this rank is in no next view."""
        try:
            seconds = 0.0
            while (proposal := self._read(self._member.receive(seconds))) is None:
                if (leader := self._choose_leader()) != self._leader:
                    self._follow(leader)
                if leader == self._member.contact and not self._has_decided:
                    self._lead()
                self._send_heartbeats()
                seconds = _TICK_SECONDS
        except BaseException:
            if self._offer is not None:
                self._offer.close()
            raise
        return proposal

    def _read(self, messages: list[Message]) -> Proposal | None:
        now = time.monotonic()
        for index, message in enumerate(messages):
            kind, sender = message["kind"], message["sender"]
            self._heard[sender] = now
            if kind == "failed":
                raise failure_of_another(message)
            if kind == "join":
                self._note_joiner(message)
            elif kind in ("call", "report"):
                self._note_call_or_report(message, now)
            elif kind == "stop" and sender == self._leader:
                if message["is_timeout"]:  # This was the quorum, so the job is over.
                    raise NoWayOn(MeshTimeoutError(message["reason"]), Stage.OUTSIDE)
                raise NoWayOn(MeshError(message["reason"]))
            elif kind == "view" and (proposal := accept(self._member, self._offer, message)):
                # A member that never got this view has reported already, and does so only once.
                self._member.keep([*self._reports.values(), *messages[index + 1 :]])
                return proposal
        return None

    def _note_joiner(self, message: Message) -> None:
        joiner = Contact(*message["joiner"])
        if self._joins.setdefault(joiner, message) is message:
            self._pass_on(message)

    def _pass_on(self, join: Message) -> None:
        if self._leader not in (None, self._member.contact):
            self._member.send(self._leader, "join", joiner=join["joiner"], terms=join["terms"])

    def _note_call_or_report(self, message: Message, now: float) -> None:
        sender = message["sender"]
        if message["kind"] == "report":
            self._reports[sender] = message
        if message["views"] is not None:
            self._held_since = min(self._held_since, now - message["held_for"])
            for view in message.get("accepted", ()):
                self._member.views.accept(View.from_json(view))
            if sender not in self._listeners:
                self._listeners.add(sender)
                self._next_heartbeat = now

    def _send_heartbeats(self) -> None:
        now, timeout = time.monotonic(), self._rules.timeout
        if timeout < math.inf and now >= self._next_heartbeat:
            self._next_heartbeat = now + max(timeout, _GRACE_SECONDS) / 4
            for listener in self._listeners:
                self._member.send(listener, "here")

    def _is_lost(self, contact: Contact) -> bool:
        if self._mailbox.reach(contact) in (Reach.DEAD, Reach.UNREACHABLE):
            return True
        since = self._heard.get(contact, self._held_since)
        earliest = self._heard.get(contact, self._start) + _GRACE_SECONDS
        return time.monotonic() >= max(since + self._rules.timeout, earliest)

    def _choose_leader(self) -> Contact:
        members, own = self._member.views.members(), self._member.contact
        seniors = members[: members.index(own)]
        leader = next((member for member in seniors if not self._is_lost(member)), own)
        is_slow = time.monotonic() - self._start > _DIAL_ALL_SECONDS
        if is_slow and self._mailbox.reach(leader) is Reach.DIALLING:
            for member in seniors:
                self._mailbox.reach(member)
        return leader

    def _follow(self, leader: Contact) -> None:
        """A new offer makes void what was reported to an earlier leader."""
        if self._offer is not None:
            self._offer.close()
        self._leader, self._offer, self._has_decided = leader, self._member.make_offer(), False
        self._reports.pop(self._member.contact, None)
        self._stuck_since.clear()
        self._member.send(
            leader,
            "report",
            offer=self._offer.description,
            accepted=[view.to_json() for view in self._member.views.accepted],
            has_finished=self._has_finished,
            held_for=time.monotonic() - self._held_since,
        )
        for join in self._joins.values():
            self._pass_on(join)

    def _lead(self) -> None:
        now, views = time.monotonic(), self._member.views
        members = views.members()
        joiners = [joiner for joiner in self._joins if joiner not in members]
        for contact in (*members, *joiners):
            if contact not in self._called:
                self._called[contact] = now
                self._member.send(contact, "call", held_for=now - self._held_since)
        present, joining = (list(filter(self._is_present, some)) for some in (members, joiners))
        absent = set(members).difference(present)
        if self._member.contact in absent or not all(map(self._is_lost, absent)):
            return self._stuck_since.clear()
        if any(self._is_awaited(joiner, now) for joiner in joiners):
            return None
        dead = set(filter(self._mailbox.is_known_dead, absent))
        if not views.has_quorum(set(present), dead):
            if self._has_been_stuck("quorum", _MINORITY_SECONDS):
                self._stop(present, self._explain_minority(absent - dead), is_timeout=False)
        elif all(self._reports[member].get("has_finished") for member in present):
            self._propose(present)
        elif len(present + joining) >= self._rules.min_ranks:
            self._propose(present + joining)
        else:
            self._await_replacements(present, len(present + joining))
        return None

    def _is_present(self, contact: Contact) -> bool:
        return contact in self._reports and self._mailbox.reach(contact) is Reach.OPEN

    def _is_awaited(self, joiner: Contact, now: float) -> bool:
        is_over = now - self._called[joiner] >= _JOINER_SECONDS or self._is_present(joiner)
        return not is_over and self._mailbox.reach(joiner) is not Reach.DEAD

    def _has_been_stuck(self, lack: str, seconds: float) -> bool:
        return time.monotonic() - self._stuck_since.setdefault(lack, time.monotonic()) >= seconds

    def _await_replacements(self, present: list[Contact], count: int) -> None:
        rules = self._rules
        lack = f"only {count} rank(s) are left, and min_ranks is {rules.min_ranks}"
        if "ranks" not in self._stuck_since:
            print(f"mesh: {lack}; waiting {rules.patience:g} s for more", file=sys.stderr)
        if self._has_been_stuck("ranks", rules.patience):
            reason = (
                f"{lack}. No replacement came in {rules.patience:g} s; `mesh run` starts one with "
                "--max-restarts, and the timeout of elastic() must allow for its start-up"
            )
            self._stop(present, reason, is_timeout=True)

    def _explain_minority(self, silent: set[Contact]) -> str:
        members = self._member.views.members()
        return (
            f"{name_ranks(map(members.index, silent))} did not answer, and may be alive behind a "
            "cut in the network, stopped, or busy for longer than the timeout of elastic(). The "
            "ranks on this side are no majority, so they stop in case the others go on"
        )

    def _stop(self, present: list[Contact], reason: str, is_timeout: bool) -> None:
        self._decide(present, "stop", reason=reason, is_timeout=is_timeout)

    def _propose(self, members: list[Contact]) -> None:
        views = self._member.views
        if silent := [
            rank
            for rank, member in enumerate(views.established.members)
            if member not in members and not self._mailbox.is_known_dead(member)
        ]:
            print(
                f"mesh: going on without {name_ranks(silent)}, for lack of an answer",
                file=sys.stderr,
            )
        view = View(views.newest_number + 1, tuple(members))
        offers = [self._reports.pop(member)["offer"] for member in members]
        self._decide(members, "view", view=view.to_json(), offers=offers)

    def _decide(self, receivers: list[Contact], kind: str, **fields: object) -> None:
        self._has_decided = True
        for receiver in receivers:
            self._member.send(receiver, kind, **fields)
        self._mailbox.flush(receivers, max(self._rules.timeout, _GRACE_SECONDS))


def accept(member: Member, offer: Offer | None, message: Message) -> Proposal | None:
    """Accepts a proposed view, unless it was made with an earlier offer of this process."""
    if offer is None or offer.rank_in(message["offers"]) is None:
        return None
    member.views.accept(view := View.from_json(message["view"]))
    return Proposal(view, offer, message["offers"])
