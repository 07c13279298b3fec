"""One call of elastic(): it calls `train` in each new world, and keeps the launcher informed."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from mesh._bootstrap import network
from mesh._bootstrap.job_log import JobLog, Stage
from mesh._bootstrap.offer import choose_address
from mesh._bootstrap.rendezvous import shared_terms
from mesh._elastic.admission import TooLate
from mesh._elastic.member import NoWayOn, Rules
from mesh._elastic.recovery import ChangeIsDue, Recovery
from mesh._elastic.states import States
from mesh._errors import MeshError
from mesh._runtime import collectives, world
from mesh._runtime.ranks import launched_rank
from mesh._runtime.state import process
from mesh._settings import Settings, read_settings

Result = TypeVar("Result")


def run(train: Callable[[], Result], states: States, min_ranks: int, timeout: float) -> Result:
    session, rank = process.session, launched_rank()
    log = process.replacement.log if process.replacement else JobLog.of_this_process()
    if session is not None and session.adopted_group is not None:
        raise MeshError(
            "elastic() cannot form torch's default group anew on another backend. Start with "
            "mesh.init() alone"
        )
    settings = read_settings() if session is None else session.settings
    terms = shared_terms(settings) | {
        "the number of earlier calls of elastic()": process.training.elastic_calls,
        "min_ranks": min_ranks,
        "timeout": timeout,
    }
    address = _choose_address(settings, log)
    rules = Rules(min_ranks, timeout, settings, address, lambda: terms | states.describe())
    for loader in states.loaders:
        loader._leave_open_pass()

    def note(stage: Stage) -> None:
        if log is not None:
            log.note_stage(rank, stage)

    recovery = Recovery(states, rules, log)
    try:
        if session is not None:
            note(Stage.INSIDE)
        recovery.begin()
        note(Stage.INSIDE)
        result = _train_to_the_end(train, recovery)
        note(Stage.COMPLETED)
    except NoWayOn as stop:
        world.leave()
        if stop.stage is not Stage.INSIDE:
            note(stop.stage)
        if isinstance(stop.error, TooLate) and process.scopes is None:
            print(f"mesh: {stop.error}", file=sys.stderr)
            raise SystemExit(0) from None
        raise stop.error from None
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            world.leave()  # The rank wants to go, which is no reason for the others to.
        elif process.replacement is None and not recovery.member.is_left_out():
            note(Stage.FAILED if recovery.member.is_established else Stage.OUTSIDE)
            recovery.member.announce_failure(type(error).__name__)
        raise
    finally:
        recovery.end()
    process.training.elastic_calls += 1
    if log is not None:
        log.remove_if_temporary()
    return result


def _train_to_the_end(train: Callable[[], Result], recovery: Recovery) -> Result:
    while True:
        try:
            with recovery.commits.following():
                result = train()
            recovery.has_returned = True
            # Another rank may yet need this one's states. A rank that was left out while it
            # was slow passes the first barrier on what the others had posted, but not the second.
            collectives.barrier()
            collectives.barrier()
            return result
        except (Exception, ChangeIsDue) as error:
            if not recovery.is_change_of_ranks(error):
                raise
            cause: Any = None if isinstance(error, ChangeIsDue) else error
            # The frames hold the step's activations, and the loader's workers.
            traceback.clear_frames(error.__traceback__)
        recovery.recover(cause)
        if recovery.has_returned:
            return result


def _choose_address(settings: Settings, log: JobLog | None) -> network.Choice | None:
    """A job that cannot have other hosts opens no port."""
    session = process.session
    if session is not None and len(set(session.hosts)) > 1:
        return network.Choice(session.tcp_addresses[session.placement.rank][0], "init()")
    if log is None:
        return None
    others = [] if session is not None else [c for c in log.refresh().contacts if c.ip]
    if others or log.refresh().admits_hosts:
        return choose_address(settings, [contact.ip for contact in others])
    return None
