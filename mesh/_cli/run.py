"""`mesh run`: starts this host's ranks of a job."""

from __future__ import annotations

import argparse
import importlib
import os
import re
import secrets
import socket
import sys
from contextlib import ExitStack, closing
from typing import Any

from mesh import _portable
from mesh._bootstrap import network
from mesh._bootstrap.job_log import Stage
from mesh._cli.options import positive_integer
from mesh._errors import MeshError
from mesh._integrations import drop_in
from mesh._launch.environment import NodePlace, reserve_port
from mesh._launch.link import Links
from mesh._launch.losses import Restarts
from mesh._launch.meeting import Meeting, NodeFlags, meet
from mesh._launch.node import Node
from mesh._launch.process import CommandStarter
from mesh._launch.report import Outcome
from mesh._launch.supervisor import Supervisor
from mesh._settings import read_settings

_DEFAULT_PORT = 29500  # This is torchrun's too.


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="start N ranks of a script on this host",
        usage="mesh run -n N [options] (script.py | -m module) [args ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n",
        "--nprocs",
        *_spellings("nproc-per-node"),
        type=positive_integer,
        required=True,
        metavar="N",
        help="how many ranks on this host",
    )
    parser.add_argument(
        "--nnodes",
        type=_node_counts,
        default=1,
        metavar="N",
        help="how many hosts; with MIN:MAX they may come and go inside mesh.elastic()",
    )
    parser.add_argument(
        *_spellings("node-rank"), type=int, metavar="I", help="which this is, from 0 (default: 0)"
    )
    parser.add_argument(*_spellings("master-addr"), metavar="HOST", help="the host of node 0")
    parser.add_argument(
        *_spellings("master-port"),
        type=positive_integer,
        metavar="PORT",
        help=f"where the launchers meet on that host (default: {_DEFAULT_PORT})",
    )
    parser.add_argument(
        *_spellings("max-restarts"),
        type=_count,
        default=0,
        metavar="N",
        help="replace up to N ranks that die inside mesh.elastic(); outside it, restart the job",
    )
    parser.add_argument(
        "--drop-in", action="store_true", help="use mesh where the program asks torch for Gloo"
    )
    parser.add_argument(
        "--tag-output", action="store_true", help="start each line of output with its rank"
    )
    parser.add_argument(
        "--keep-going", action="store_true", help="leave the other ranks running when one fails"
    )
    parser.add_argument(
        "-m", "--module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    parser.set_defaults(execute=lambda arguments: _execute(parser, arguments))


def _spellings(name: str) -> tuple[str, str]:
    return f"--{name}", f"--{name.replace('-', '_')}"


def _node_counts(text: str) -> int | range:
    if ":" not in text:
        return positive_integer(text)
    least, most = map(positive_integer, text.split(":", 1))
    if least > most:
        raise argparse.ArgumentTypeError(f"in MIN:MAX, {least} is more than {most}")
    return range(least, most + 1)


def _count(text: str) -> int:
    return 0 if text == "0" else positive_integer(text)


def _execute(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    script = arguments.script
    if arguments.module:
        target = ["-m", *arguments.module, *script]
    elif target := script[script[:1] == ["--"] :]:
        if not os.path.exists(target[0]):
            parser.error(f"there is no file {target[0]!r}")
    else:
        parser.error("name a script, or a module with -m")
    flags = _read_node_flags(parser, arguments)

    command = [sys.executable, *target]
    if not _portable.is_linux():
        if (size := flags.nprocs * flags.most_nodes) > 1:
            raise _portable.refusal(f"a world of {size} ranks")
        os.execv(sys.executable, command)
    importlib.import_module("mesh._native")  # This compiles once, where N ranks would all wait.
    restarts = Restarts(arguments.max_restarts)
    while (outcome := _run(arguments, flags, command, restarts)).report is not None:
        print(f"\nmesh run: {outcome.report.text}", file=sys.stderr, flush=True)
        if not outcome.restarts:
            return outcome.report.code
        restarts.used += 1
        print(
            f"mesh run: restarting the job (restart {restarts.used})", file=sys.stderr, flush=True
        )
    return 0


def _read_node_flags(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> NodeFlags:
    is_range, node_rank = isinstance(arguments.nnodes, range), arguments.node_rank
    least, most = (
        (arguments.nnodes[0], arguments.nnodes[-1]) if is_range else [arguments.nnodes] * 2
    )
    if most == 1 and (node_rank or 0) > 0:
        parser.error(f"--node-rank {node_rank} needs --nnodes, the number of hosts")
    # A host that comes later may count on from those that have gone.
    if (node_rank or 0) < 0 or ((node_rank or 0) >= most and not is_range):
        parser.error(
            f"--node-rank must be from 0 to {most - 1} with --nnodes {most}, not {node_rank}"
        )
    if (arguments.master_port or 0) > 65535:
        parser.error(f"--master-port must be from 1 to 65535, not {arguments.master_port}")
    if most > 1 and not arguments.master_addr:
        parser.error("--nnodes needs --master-addr, the name or address of node 0's host")
    if re.fullmatch(r"([^:]+|\[.*\]):\d+", arguments.master_addr or ""):
        parser.error("--master-addr takes only a host; give the port with --master-port")
    try:
        (arguments.master_addr or "").encode("idna")
    except UnicodeError:
        parser.error(f"--master-addr {arguments.master_addr!r} is no host name or address")
    return NodeFlags(
        arguments.nprocs,
        least,
        most,
        node_rank if is_range else node_rank or 0,
        network.with_scope((arguments.master_addr or "127.0.0.1").strip("[]")),
        arguments.master_port or _DEFAULT_PORT,
        arguments.keep_going,
        is_range and most > 1,
    )


def _run(
    arguments: argparse.Namespace, flags: NodeFlags, command: list[str], restarts: Restarts
) -> Outcome:
    with ExitStack() as stack:
        links = stack.enter_context(closing(Links()))
        free_port = stack.enter_context(reserve_port()).getsockname()[1]
        if flags.most_nodes == 1:
            meeting = _meet_alone(flags, arguments.master_port or free_port)
        else:
            meeting = _meet(links, flags, free_port)
        supervisor = Supervisor(
            flags.nprocs,
            lambda _: CommandStarter(command),
            drop_in.variables() if arguments.drop_in else None,
            tag_output=arguments.tag_output,
            place=meeting.place,
        )
        stack.callback(supervisor.close)
        if flags.is_range:
            supervisor.log.note_that_hosts_may_come()
        if meeting.contacts:
            supervisor.log.note_members(meeting.contacts)
        for rank in supervisor.ranks:
            if meeting.contacts:
                supervisor.log.note_stage(rank, Stage.REPLACEMENT)
            supervisor.start(rank, env=restarts.variables())
        return Node(supervisor, links, meeting, flags, restarts).run()


def _meet_alone(flags: NodeFlags, port: int) -> Meeting:
    place = NodePlace(secrets.token_hex(16), 0, 1, 0, flags.nprocs, flags.master_addr, port)
    return Meeting(place, socket.gethostname(), {})


def _meet(links: Links, flags: NodeFlags, free_port: int) -> Meeting:
    try:
        settings = read_settings()
    except ValueError as error:
        raise MeshError(str(error)) from None
    return meet(links, flags, free_port, settings.startup_timeout, settings.warn_after)
