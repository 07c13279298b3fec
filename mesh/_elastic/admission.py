"""A replacement asks the running job to take it in. view_change.py has the members' side."""

from __future__ import annotations

import itertools
import time

from mesh._bootstrap.contact import Contact
from mesh._bootstrap.job_log import JobLog
from mesh._bootstrap.offer import Offer
from mesh._elastic.mailbox import Reach
from mesh._elastic.member import Member, NoWayOn, Proposal
from mesh._elastic.view_change import accept
from mesh._errors import MeshError, MeshTimeoutError

# The member that was asked may be stopped, or may die, so the next one is asked after this long.
_ASK_SECONDS = 1.0
_TICK_SECONDS = 0.05


class TooLate(MeshError):
    """The job has finished without this process."""


def seek_admission(member: Member, log: JobLog) -> Proposal:
    """Waits for as long as a member can be reached, since a step may take any time."""
    offer = member.make_offer()
    try:
        return _await_view(member, offer, log)
    except BaseException:
        offer.close()
        raise


def _await_view(member: Member, offer: Offer, log: JobLog) -> Proposal:
    turns, terms = itertools.count(), member.rules.terms()
    asked: Contact | None = None
    asked_at = reached_at = time.monotonic()
    while True:
        now = time.monotonic()
        if (
            asked is None
            or member.mailbox.reach(asked) is Reach.DEAD
            or now - asked_at > _ASK_SECONDS
        ):
            living = _living_members(member, log)
            if any(member.mailbox.reach(contact) is Reach.OPEN for contact in living):
                reached_at = now
            elif now - reached_at > member.rules.settings.startup_timeout:
                raise NoWayOn(
                    MeshTimeoutError(
                        f"this replacement could not reach any rank of the job in "
                        f"{now - reached_at:.0f} s, such as the one at {living[0].ip}"
                    )
                )
            asked, asked_at = living[next(turns) % len(living)], now
            member.send(asked, "join", joiner=member.contact, terms=terms)
        for message in member.receive(_TICK_SECONDS):
            if message["kind"] == "call":
                member.send(message["sender"], "report", offer=offer.description)
            elif message["kind"] == "refusal":
                reason = f"the job does not take this replacement in, because {message['reason']}"
                raise NoWayOn(MeshError(reason))
            elif message["kind"] == "view" and (proposal := accept(member, offer, message)):
                return proposal


def _living_members(member: Member, log: JobLog) -> list[Contact]:
    reach = member.mailbox.reach
    living = [contact for contact in log.refresh().contacts if reach(contact) is not Reach.DEAD]
    # The members note their completion before they end, so the log is read once more.
    if log.refresh().is_completed:
        raise NoWayOn(TooLate("the job has finished before this replacement could join it"))
    if not living:
        raise NoWayOn(MeshError("no rank is left that could give this replacement the job's state"))
    return living
