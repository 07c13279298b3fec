"""Finds out why a call takes long, for the warnings and timeouts of those who wait for it."""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from mesh._errors import MeshError
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.requests import ask
from mesh.actor._rpc.waits import MOST_NAMED, Wait
from mesh.actor._state import state

_FIRST_AFTER, _THEN_EVERY = 1.0, 3.0

Report = dict[str, Any]  # This is one process, as its agent describes it.


def look_into_long_waits() -> None:
    """Starts a thread for that, since the agents answer through the wait that calls this."""
    now, first = time.monotonic(), min(_FIRST_AFTER, state.settings.warn_after)
    due = [
        wait
        for wait in list(state.waits)
        if not wait.call.is_for_agents
        and now > max(wait.since + first, wait.looked_into + _THEN_EVERY)
    ]
    if due and not (state.inquiry and state.inquiry.is_alive()):
        state.inquiry = threading.Thread(
            target=_inquire, args=(due,), name="mesh-inquiry", daemon=True
        )
        state.inquiry.start()


def _inquire(due: list[Wait]) -> None:
    report_of = functools.cache(_ask_for_report)
    for wait in due:
        lines, idle = [], []
        for address in wait.call.awaited()[:MOST_NAMED]:
            line, ranks = _describe(address, report_of)
            lines.append(f"\n  {address} {line}")
            idle += ranks
        idle = sorted(set(idle))
        lines += [f"\n  rank {rank} is idle: none of its actors has a call" for rank in idle]
        wait.findings, wait.looked_into = "".join(lines), time.monotonic()
        # This is only a warning, since any holder of a handle could still call the idle rank.
        seems_stuck = bool(idle) and idle == wait.idle_ranks and wait.blocks_actor()
        wait.idle_ranks = idle
        seconds = wait.looked_into - wait.since
        is_long = seconds >= state.settings.warn_after
        if (seems_stuck or is_long) and not wait.warned and not wait.call.done:
            wait.warned = True
            advice = "\nUnless another caller reaches the idle ranks, this is a deadlock"
            print(
                f"mesh: has waited for {seconds:.0f} s in {wait.describe()}, and goes on waiting"
                f"{wait.findings}{advice if seems_stuck else ''}",
                file=sys.stderr,
            )


def _ask_for_report(agent: Address) -> Report:
    try:
        report: Report = ask("status", agent).get(0.5)
    except MeshError:
        return {"actors": [], "world": None}
    return report


def _describe(address: Address, report_of: Callable[[Address], Report]) -> tuple[str, list[int]]:
    """Returns what the actor does, and the idle ranks that its process waits for."""
    report = report_of(address.agent)
    actor = next((a for a in report["actors"] if a["number"] == address.number), None)
    if actor is None:
        return "does not answer: its process is starting, stopped, or holds the GIL", []
    if not actor["calls"] and actor["ports"]:
        return f"has returned from {actor['ports'][0]}, whose port has not answered", []
    if not actor["calls"]:
        return "has not begun the call", []
    text, world = f"is in {actor['calls'][0]['endpoint']}", report["world"]
    if world is None or not world["waits"]:
        return f"{text}, at {actor['place']}" if actor["place"] else text, []

    def is_idle(agent: Address) -> bool:
        other = report_of(agent)
        # The world may have other ranks than the mesh.
        place = other["world"] and (other["world"]["job"], other["world"]["rank"])
        return place == (world["job"], agent.rank) and not any(a["calls"] for a in other["actors"])

    idle = [agent.rank for agent in report["awaited"] if is_idle(agent)]
    return f"{text}, and waits in {world['waits'][0]['description']}", idle
