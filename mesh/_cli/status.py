"""`mesh status`: what the ranks are doing, in this user's jobs that have one on this host."""

from __future__ import annotations

import argparse
import itertools
import json
import re
from pathlib import Path
from typing import Any

from mesh._bench.report import format_size
from mesh._bootstrap.procfs import read_command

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
    parser.add_argument("--json", action="store_true", help="print the status as JSON")
    parser.set_defaults(execute=_execute)


def _execute(arguments: argparse.Namespace) -> int:
    from mesh._runtime.status import add_other_hosts, find_ranks

    ranks, missing = add_other_hosts(list(find_ranks()))
    processes, silent = _find_processes()
    _add_commands_and_ranks(ranks, processes)
    actors = [
        {key: process[key] for key in ("mesh", "rank", "host", "command", "local")} | actor
        for process in processes
        for actor in process["actors"]
    ]
    actors.sort(key=lambda actor: (actor["mesh"], actor["rank"]))
    if arguments.json:
        report = {"format_version": 1, "ranks": ranks, "missing": missing, "actors": actors}
        print(json.dumps(report | {"silent_processes": silent}, indent=1))
        return 0
    if not ranks and not actors and not silent:
        print("no mesh job of yours is running on this host")
    everybody = sorted(ranks + missing, key=lambda rank: (rank["job"], rank["rank"]))
    for job, members in itertools.groupby(everybody, lambda rank: rank["job"]):
        _print_job(job, list(members))
    for mesh, members in itertools.groupby(actors, lambda actor: actor["mesh"]):
        _print_actors(mesh, list(members))
    for process in silent:
        print("rank {rank} of the actors {mesh}, on {host}, does not answer".format(**process))
    return 0


def _add_commands_and_ranks(ranks: list[dict[str, Any]], processes: list[dict[str, Any]]) -> None:
    """The ranks that are actors go by their script's command, and may all be on other hosts."""
    known = {(rank["job"], rank["rank"]) for rank in ranks}
    commands = {}
    for process in processes:
        if world := process["world"]:
            commands[world["job"]] = process["command"]
            if (world["job"], world["rank"]) not in known:
                ranks.append(world | {"local": process["local"]})
    for rank in ranks:
        if rank["local"] and rank["job"] not in commands:
            commands[rank["job"]] = read_command(rank["pid"])
    for rank in ranks:
        rank["command"] = commands.get(rank["job"], "")
    ranks.sort(key=lambda rank: (rank["job"], rank["rank"]))


def _print_actors(mesh: str, actors: list[dict[str, Any]]) -> None:
    width = max(len("host"), *(len(actor["host"]) for actor in actors))
    print(f"actors {mesh}: {actors[0]['command']}")
    print(f"{'rank':>6}{'pid':>9}  {'host':<{width}}  {'name':<24} call")
    for actor in actors:
        parts = [f"{call['endpoint']}, since {call['seconds']:.1f} s" for call in actor["calls"]]
        parts += [f"at {actor['place']}"] if actor["place"] else []
        parts += [f"waits in {wait['description']}" for wait in actor["waits"]]
        text = "; ".join(parts) or f"idle, last: {actor['last_call']}"
        start = f"{actor['rank']:>6}{actor['pid']:>9}  {actor['host']:<{width}}"
        print(f"{start}  {actor['name']:<24} {text}")


def _print_job(job: str, ranks: list[dict[str, Any]]) -> None:
    width = max(len("host"), *(len(rank["host"]) for rank in ranks))
    command = next(filter(None, (rank.get("command") for rank in ranks)), "")
    print(f"job {job}: {command}")
    print(f"{'rank':>6}{'pid':>9}  {'host':<{width}}  {'state':<10}{'moved':>13}  call")
    for rank in ranks:
        start = f"{rank['rank']:>6}{rank.get('pid', '-'):>9}  {rank['host']:<{width}}"
        if "reason" in rank:
            print(f"{start}  {_REASONS[rank['reason']]}")
            continue
        waits = [f"{wait['description']}, since {wait['seconds']:.1f} s" for wait in rank["waits"]]
        doing = "; ".join(waits) or f"last: {rank['last_call']}"
        print(f"{start}  {rank['state']:<10}{format_size(rank['bytes_moved']):>13}  {doing}")


def _find_processes() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Returns the processes with actors that answer, and those of jobs that do not."""
    from mesh.actor._diagnostics.survey import survey
    from mesh.actor._rpc.address import AGENT, SOCKET_PREFIX, Address

    sockets = Path("/proc/net/unix").read_text(errors="replace")
    places = set(re.findall(rf"@{SOCKET_PREFIX}([0-9a-f]+)-(\d+)-0$", sockets, re.MULTILINE))
    return survey([Address(mesh, int(rank), 0, AGENT) for mesh, rank in places])
