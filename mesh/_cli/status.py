"""`mesh status`: what the ranks of this user's jobs on this host are doing."""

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


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "status", help="show what each rank of your running jobs waits for"
    )
    parser.add_argument("--json", action="store_true", help="print a list of ranks as JSON")
    parser.set_defaults(execute=_execute)


def _execute(arguments: argparse.Namespace) -> int:
    from mesh._runtime.status import find_ranks

    ranks = sorted(find_ranks(), key=lambda rank: (rank["job"], rank["rank"]))
    actors = _find_actors()
    if arguments.json:
        print(json.dumps({"format_version": 1, "ranks": ranks, "actors": actors}, indent=1))
        return 0
    if not ranks and not actors:
        print("no mesh job of yours is running on this host")
    for job, members in itertools.groupby(ranks, lambda rank: rank["job"]):
        print(f"job {job}\n{'rank':>6}{'pid':>9}  {'state':<10}{'moved':>13}  call")
        for rank in members:
            waits = [
                f"{wait['description']}, since {wait['seconds']:.1f} s" for wait in rank["waits"]
            ]
            doing = "; ".join(waits) or f"last: {rank['last_call']}"
            print(
                f"{rank['rank']:>6}{rank['pid']:>9}  {rank['state']:<10}"
                f"{format_size(rank['bytes_moved']):>13}  {doing}"
            )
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
