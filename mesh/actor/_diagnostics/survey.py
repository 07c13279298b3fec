"""What the actors and ranks on all hosts of a job are doing, for `mesh status`."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from mesh._errors import MeshError
from mesh.actor._future import Future
from mesh.actor._rpc.address import AGENT, Address
from mesh.actor._rpc.requests import ask, run_in_thread
from mesh.actor._state import state

Report = dict[str, Any]  # Agent.status() makes one for its process.


def survey(local_agents: list[Address]) -> tuple[list[Report], list[Report]]:
    """Returns the processes that answered, and those of jobs that did not."""
    own = [ask("status", agent) for agent in local_agents]
    # Only the process that has a job, and those that run its hosts, have anything to add.
    wider = [run_in_thread(agent, _survey_job, True) for agent in local_agents if agent.rank == 0]
    reports = {_key(report): report for report in _collect(own, 2) if report}
    silent: dict[tuple[str, int], Report] = {}
    for answered, missing in filter(None, _collect(wider, 4)):
        reports = {_key(report): report | {"local": False} for report in answered} | reports
        silent |= {_key(report): report for report in missing}
    return list(reports.values()), [r for key, r in sorted(silent.items()) if key not in reports]


def _key(report: Report) -> tuple[str, int]:
    return report["mesh"], report["rank"]


def _collect(replies: Iterable[Future[Any]], seconds: float) -> list[Any]:
    """A process that is stopped, or belongs to another user, has None."""
    deadline = time.monotonic() + seconds
    results: list[Any] = []
    for reply in list(replies):
        results.append(None)
        with suppress(MeshError):
            results[-1] = reply.get(max(0, deadline - time.monotonic()))
    return results


def _survey_job(may_ask_script: bool) -> tuple[list[Report], list[Report]]:
    if state.is_host_of_job and may_ask_script:
        assert state.root is not None
        return _collect([run_in_thread(state.root, _survey_job, False)], 3)[0] or ([], [])
    agents = [
        manager.plan.address(rank, 0, AGENT)
        for manager in state.managers.copy()
        for rank in (manager.living.copy() if state.jobs else ())
    ]
    reports = _collect((ask("status", agent) for agent in agents), 2)
    missing = [
        {"mesh": agent.mesh[:8], "rank": agent.rank, "host": agent.gateway.name}
        for agent, report in zip(agents, reports, strict=True)
        if report is None and agent.gateway
    ]
    return list(filter(None, reports)), missing
