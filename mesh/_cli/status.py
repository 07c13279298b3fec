"""`mesh status`: what the ranks are doing, in this user's jobs that have one on this host."""

from __future__ import annotations

import argparse
import itertools
import json
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from mesh._bench.report import format_size
from mesh._errors import MeshError

_REASONS = {
    "shut_down": "has shut down",
    "gone": "has died, or was cut off",
    "silent": "does not answer, and may be stopped",
    "host_silent": "its host does not answer: the ranks there may be stopped, or the link is down",
    "not_asked": "could not be asked, since no rank on this host answers",
}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "status", help="show what each rank of your running jobs waits for"
    )
    parser.add_argument("--json", action="store_true", help="print a list of ranks as JSON")
    parser.set_defaults(execute=_execute)


def _execute(arguments: argparse.Namespace) -> int:
    from mesh._runtime.status import add_other_hosts, find_ranks

    ranks, missing = add_other_hosts(list(find_ranks()))
    actors = _find_actors()
    if arguments.json:
        report = {"format_version": 1, "ranks": ranks, "missing": missing, "actors": actors}
        print(json.dumps(report, indent=1))
        return 0
    if not ranks and not actors:
        print("no mesh job of yours is running on this host")
    everybody = sorted(ranks + missing, key=lambda rank: (rank["job"], rank["rank"]))
    for job, members in itertools.groupby(everybody, lambda rank: rank["job"]):
        _print_job(job, list(members))
    for mesh, members in itertools.groupby(actors, lambda actor: actor["mesh"]):
        print(f"actors {mesh}\n{'rank':>6}{'pid':>9}  {'name':<24} call")
        for actor in members:
            parts = [
                f"{call['endpoint']}, since {call['seconds']:.1f} s" for call in actor["calls"]
            ]
            parts += [f"at {actor['place']}"] if actor["place"] else []
            parts += [f"waits in {wait['description']}" for wait in actor["waits"]]
            text = "; ".join(parts) or f"idle, last: {actor['last_call']}"
            print(f"{actor['rank']:>6}{actor['pid']:>9}  {actor['name']:<24} {text}")
    return 0


def _print_job(job: str, ranks: list[dict[str, Any]]) -> None:
    width = max(len("host"), *(len(rank["host"]) for rank in ranks))
    print(f"job {job}\n{'rank':>6}{'pid':>9}  {'host':<{width}}  {'state':<10}{'moved':>13}  call")
    for rank in ranks:
        start = f"{rank['rank']:>6}{rank.get('pid', '-'):>9}  {rank['host']:<{width}}"
        if "reason" in rank:
            print(f"{start}  {_REASONS[rank['reason']]}")
            continue
        waits = [f"{wait['description']}, since {wait['seconds']:.1f} s" for wait in rank["waits"]]
        doing = "; ".join(waits) or f"last: {rank['last_call']}"
        print(f"{start}  {rank['state']:<10}{format_size(rank['bytes_moved']):>13}  {doing}")


def _find_actors() -> list[dict[str, Any]]:
    """Asks each process's agent. Another user's refuses, and a stopped one is left out."""
    from mesh.actor._rpc.address import AGENT, SOCKET_PREFIX, Address
    from mesh.actor._supervision.agent import ask

    sockets = Path("/proc/net/unix").read_text(errors="replace")
    places = set(re.findall(rf"@{SOCKET_PREFIX}([0-9a-f]+)-(\d+)-0$", sockets, re.MULTILINE))
    replies = [ask("status", Address(mesh, int(rank), 0, AGENT)) for mesh, rank in places]
    deadline, actors = time.monotonic() + 2, []
    for reply in replies:
        with suppress(MeshError):
            actors += reply.get(max(0, deadline - time.monotonic()))
    return sorted(actors, key=lambda actor: (actor["mesh"], actor["rank"]))
