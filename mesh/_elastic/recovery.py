"""Takes this rank from one world to the next, and gives all ranks the same states."""

from __future__ import annotations

import math
import time
import warnings
from typing import NamedTuple

from mesh._bootstrap.contact import Contact
from mesh._bootstrap.job_log import JobLog
from mesh._elastic.admission import seek_admission
from mesh._elastic.commits import Commits, Progress
from mesh._elastic.member import Member, Proposal, Rules, first_difference
from mesh._elastic.states import States
from mesh._elastic.transfer import copy_states
from mesh._elastic.view_change import ViewChange
from mesh._elastic.views import View
from mesh._errors import (
    ActorError,
    DeadlockError,
    MeshError,
    MeshTimeoutError,
    MismatchError,
    PeerDiedError,
)
from mesh._runtime import collectives, object_collectives, world
from mesh._runtime.ranks import current_placement
from mesh._runtime.state import process
from mesh._train.api import attach

# If the same ranks meet this often in a row without a step, no change of ranks is the cause.
_MOST_MEETINGS = 4
_USERS_ERRORS = (ActorError, DeadlockError, MismatchError)


class ChangeIsDue(BaseException):
    """Leaves `train` between two steps. The user's `except Exception` must not catch it."""


class _Standing(NamedTuple):
    """What a rank says of itself in a new world."""

    progress: Progress | None  # A replacement has none.
    has_returned: bool
    has_reason: bool  # It was held up, had a replacement to take in, or has lost a new world.
    failed_first: bool  # It met an error while no rank was gone.


class Recovery:
    def __init__(self, states: States, rules: Rules, log: JobLog | None) -> None:
        self.has_returned = False  # Whether `train` has, and nothing was rolled back since.
        self.member = Member(rules)
        self.commits = Commits(states, self._leave_if_due)
        self._states = states
        self._rules = rules
        self._log = log
        self._local_rank = current_placement().local_rank
        self._own_timeout = (process.replacement or world.current_session("elastic")).timeout
        self._last_meeting: tuple[object, ...] = ()
        self._meetings = 0

    def begin(self) -> None:
        """Returns when all ranks have the same states, in a world that is large enough."""
        if process.replacement is not None:
            return self._join()
        session, member = world.current_session("elastic"), self.member
        gathered: list[tuple[Contact, dict[str, object]]] = [(member.contact, {})] * len(
            session.hosts
        )
        object_collectives.all_gather_object(gathered, (member.contact, self._rules.terms()))
        for rank, (_, terms) in enumerate(gathered):
            if difference := first_difference(gathered[0][1], terms):
                raise MismatchError(f"ranks 0 and {rank} disagree in elastic(): {difference}")
        self._establish(View(0, tuple(contact for contact, _ in gathered)))
        session.set_timeout(min(self._own_timeout, self._rules.timeout))
        if len(gathered) < self._rules.min_ranks:
            return self.recover(None)
        try:
            self._share_states(0, self.commits.progress)
        except MeshError as error:
            self.recover(error)

    def is_change_of_ranks(self, error: BaseException | None) -> bool:
        """Whether the error may come from a rank that is gone or late, or has left the world."""
        # An error that passes through autograd, as DDP's does, loses its class.
        if type(error) is RuntimeError and _is_any_rank_gone():
            return True
        while error is not None and not isinstance(error, (MeshError, ChangeIsDue)):
            error = error.__cause__
        if isinstance(error, MeshTimeoutError):
            return self._rules.timeout < math.inf
        return error is not None and not isinstance(error, _USERS_ERRORS)

    def recover(self, cause: BaseException | None) -> None:
        """Returns once this rank is in a new world. Raises `cause` if no change explains it."""
        moved_at, before = self.commits.moved_at, self.member.views.established.members
        # Unless the others give a reason, this is a misuse, or a call's own timeout.
        failed_first = cause is not None and not _is_any_rank_gone()
        has_reason = cause is None
        self.commits.failed_at = getattr(cause, "_raised_at", 0.0)
        while True:
            if cause is not None and not self.is_change_of_ranks(cause):
                raise cause
            now = time.monotonic()
            held_since = moved_at if isinstance(cause, MeshTimeoutError) else now
            has_reason |= now - held_since >= self._rules.timeout
            self._leave_world()
            proposal = ViewChange(self.member, held_since, self.has_returned).run()
            moved_at = time.monotonic()
            try:
                standings = self._enter(proposal, self.commits.progress, has_reason, failed_first)
            except MeshError as error:
                cause, has_reason = error, True
                self._count_meeting(proposal.view, cause)
                continue
            is_same = before == proposal.view.members
            if cause is not None and is_same and not any(s.has_reason for s in standings):
                # A rank that made the same mistake a moment later found the first one gone.
                is_own = isinstance(cause, MeshError) and not isinstance(cause, PeerDiedError)
                if failed_first or (is_own and any(s.failed_first for s in standings)):
                    raise cause
            return self._count_meeting(proposal.view, cause)

    def end(self) -> None:
        self.member.close()
        if process.session is not None:
            process.session.set_timeout(self._own_timeout)

    def _join(self) -> None:
        assert self._log is not None
        while True:
            proposal = seek_admission(self.member, self._log)
            try:
                self._enter(proposal, None, has_reason=False, failed_first=False)
                return
            except MeshError as error:
                if not self.is_change_of_ranks(error):
                    raise
                self._count_meeting(View(0, proposal.view.members[:-1]), error)
            # Under a new name it counts as dead in that view, which it has no state to serve.
            self._leave_world()
            self.member.close()
            self.member = Member(self._rules)

    def _count_meeting(self, view: View, cause: BaseException | None) -> None:
        meeting = (view.members, self.commits.progress.steps)
        self._meetings = self._meetings + 1 if meeting == self._last_meeting else 1
        self._last_meeting = meeting
        if self._meetings >= _MOST_MEETINGS and cause is not None:
            raise cause

    def _leave_if_due(self) -> None:
        if self.member.is_change_due():
            raise ChangeIsDue

    def _leave_world(self) -> None:
        """The ranks that wait for this one then fail too, and come to the view change."""
        world.leave()
        process.training.shuffled_epoch = None
        process.training.changes_of_ranks += 1
        for sync in list(process.training.syncs):
            sync.forget_backward()

    def _enter(
        self, proposal: Proposal, own: Progress | None, has_reason: bool, failed_first: bool
    ) -> list[_Standing]:
        rules, view = self._rules, proposal.view
        timeout = min(self._own_timeout, rules.timeout)
        try:
            world.form(proposal.offer, proposal.descriptions, self._local_rank, timeout)
        finally:
            proposal.offer.close()
        standings = [_Standing(own, self.has_returned, has_reason, failed_first)] * len(
            view.members
        )
        object_collectives.all_gather_object(standings, standings[0])
        if all(standing.has_returned for standing in standings):
            for model in self._states.distributed:
                attach(model, 0)
        else:
            doubts = [] if own is None else self.commits.roll_back(self.has_returned)
            self.has_returned = False
            ranked = [
                (s.progress, s.has_returned, -r) for r, s in enumerate(standings) if s.progress
            ]
            progress, _, source = max(ranked)
            self._share_states(-source, progress)
            for doubt in doubts if view.members[-source] == self.member.contact else ():
                warnings.warn(f"mesh: {doubt}", RuntimeWarning, stacklevel=2)
        self._establish(view)
        return standings

    def _share_states(self, source: int, progress: Progress) -> None:
        copy_states(self._states.all, world.current_session("elastic").world, source)
        self.commits.restart(progress)
        for model in self._states.distributed:
            attach(model, source)
        collectives.barrier()  # After this, every member is known to have the states.

    def _establish(self, view: View) -> None:
        own = self.member.contact
        self.member.establish(view)
        process.replacement = None
        first_here = next(
            m for m in view.members if (m.host, m.launcher) == (own.host, own.launcher)
        )
        if self._log is not None and first_here == own:
            self._log.note_members(view.members)


def _is_any_rank_gone() -> bool:
    return process.session is not None and bool(process.session.engine.gone())
