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
from mesh._cli.options import positive_integer
from mesh._errors import MeshError
from mesh._launch.environment import NodePlace, reserve_port
from mesh._launch.link import Links
from mesh._launch.meeting import Meeting, NodeFlags, meet
from mesh._launch.node import Node, Report
from mesh._launch.process import CommandStarter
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
        "--nnodes", type=positive_integer, default=1, metavar="N", help="how many hosts"
    )
    parser.add_argument(
        *_spellings("node-rank"), type=int, default=0, metavar="I", help="which this is, from 0"
    )
    parser.add_argument(*_spellings("master-addr"), metavar="HOST", help="the host of node 0")
    parser.add_argument(
        *_spellings("master-port"),
        type=positive_integer,
        metavar="PORT",
        help=f"where the launchers meet on that host (default: {_DEFAULT_PORT})",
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


def _execute(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    script = arguments.script
    if arguments.module:
        target = ["-m", *arguments.module, *script]
    elif target := script[script[:1] == ["--"] :]:
        if not os.path.exists(target[0]):
            parser.error(f"there is no file {target[0]!r}")
    else:
        parser.error("name a script, or a module with -m")
    _check_node_flags(parser, arguments)

    command = [sys.executable, *target]
    if not _portable.is_linux():
        if (size := arguments.nprocs * arguments.nnodes) > 1:
            raise _portable.refusal(f"a world of {size} ranks")
        os.execv(sys.executable, command)
    importlib.import_module("mesh._native")  # This compiles once, where N ranks would all wait.
    if (report := _run(arguments, command)) is None:
        return 0
    print(f"\nmesh run: {report.text}", file=sys.stderr)
    return report.code


def _check_node_flags(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if arguments.nnodes == 1 and arguments.node_rank > 0:
        parser.error(f"--node-rank {arguments.node_rank} needs --nnodes, the number of hosts")
    if not 0 <= arguments.node_rank < arguments.nnodes:
        parser.error(
            f"--node-rank must be from 0 to {arguments.nnodes - 1} with --nnodes "
            f"{arguments.nnodes}, not {arguments.node_rank}"
        )
    if (arguments.master_port or 0) > 65535:
        parser.error(f"--master-port must be from 1 to 65535, not {arguments.master_port}")
    if arguments.nnodes > 1 and not arguments.master_addr:
        parser.error("--nnodes needs --master-addr, the name or address of node 0's host")
    if re.fullmatch(r"([^:]+|\[.*\]):\d+", arguments.master_addr or ""):
        parser.error("--master-addr takes only a host; give the port with --master-port")
    try:
        (arguments.master_addr or "").encode("idna")
    except UnicodeError:
        parser.error(f"--master-addr {arguments.master_addr!r} is no host name or address")


def _run(arguments: argparse.Namespace, command: list[str]) -> Report | None:
    with ExitStack() as stack:
        links = stack.enter_context(closing(Links()))
        free_port = stack.enter_context(reserve_port()).getsockname()[1]
        meeting = _meet(arguments, links, free_port)
        supervisor = Supervisor(
            arguments.nprocs,
            lambda _: CommandStarter(command),
            tag_output=arguments.tag_output,
            place=meeting.place,
        )
        stack.callback(supervisor.close)
        for rank in supervisor.ranks:
            supervisor.start(rank)
        return Node(supervisor, links, meeting, arguments.keep_going).run()


def _meet(arguments: argparse.Namespace, links: Links, free_port: int) -> Meeting:
    host = network.with_scope((arguments.master_addr or "127.0.0.1").strip("[]"))
    if arguments.nnodes == 1:
        port = arguments.master_port or free_port
        place = NodePlace(secrets.token_hex(16), 0, 1, 0, arguments.nprocs, host, port)
        return Meeting(place, socket.gethostname(), {})
    try:
        settings = read_settings()
    except ValueError as error:
        raise MeshError(str(error)) from None
    flags = NodeFlags(
        arguments.nprocs,
        arguments.nnodes,
        arguments.node_rank,
        host,
        arguments.master_port or _DEFAULT_PORT,
        arguments.keep_going,
    )
    return meet(links, flags, free_port, settings.startup_timeout, settings.warn_after)
