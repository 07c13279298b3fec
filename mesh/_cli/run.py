"""`mesh run`: starts the ranks of a job on this host."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from contextlib import closing
from typing import Any

from mesh import _portable
from mesh._cli.options import positive_integer
from mesh._launch.job import wait_for_job
from mesh._launch.process import CommandStarter, describe_exit, name_signal
from mesh._launch.supervisor import CLEANUP_SECONDS, Exit, Supervisor

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="start N ranks of a script on this host",
        usage="mesh run -n N [options] (script.py | -m module) [args ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n", "--nprocs", type=positive_integer, required=True, metavar="N", help="how many ranks"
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


def _execute(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    script = arguments.script
    if arguments.module:
        target = ["-m", *arguments.module, *script]
    elif target := script[script[:1] == ["--"] :]:
        if not os.path.exists(target[0]):
            parser.error(f"there is no file {target[0]!r}")
    else:
        parser.error("name a script, or a module with -m")

    if not _portable.is_linux():
        if arguments.nprocs > 1:
            raise _portable.refusal(f"a world of {arguments.nprocs} ranks")
        os.execv(sys.executable, [sys.executable, *target])
    importlib.import_module("mesh._native")  # This compiles once, where N ranks would all wait.
    command = [sys.executable, *target]
    supervisor = Supervisor(
        arguments.nprocs, lambda _: CommandStarter(command), tag_output=arguments.tag_output
    )
    with closing(supervisor):
        for rank in range(arguments.nprocs):
            supervisor.start(rank)
        _forward_signals(supervisor)
        failure = wait_for_job(supervisor, _follows_another, arguments.keep_going)
    if failure is None:
        return 0
    _report(failure)
    return failure.status if failure.status > 0 else 128 - failure.status


def _forward_signals(supervisor: Supervisor) -> None:
    seen = set()

    def end(number: int, _: object) -> None:
        supervisor.stop(number, patience=0 if number in seen else CLEANUP_SECONDS)
        seen.add(number)

    def suspend(*_: object) -> None:
        supervisor.signal(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)

    for number in _ENDING_SIGNALS:
        if (
            signal.getsignal(number) != signal.SIG_IGN
        ):  # An ignored signal stays so, as under nohup.
            signal.signal(number, end)
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT):
        signal.signal(number, lambda received, _: supervisor.signal(received))
    signal.signal(signal.SIGTSTP, suspend)


def _last_traceback(failure: Exit) -> list[str]:
    starts = [
        i for i, line in enumerate(failure.stderr) if "Traceback (most recent call last)" in line
    ]
    # A rank that was killed, or that chose its exit code, may have survived an earlier traceback.
    return failure.stderr[starts[-1] :] if starts and failure.status == 1 else []


def _follows_another(failure: Exit) -> bool:
    return any("mesh.PeerDiedError: " in line for line in _last_traceback(failure))


def _report(failure: Exit) -> None:
    if failure.by_supervisor:
        name = name_signal(-failure.status)
        how = (
            "was told to stop, and has killed the ranks that were still running"
            if -failure.status == signal.SIGKILL
            else f"received {name} and forwarded it, which ended the job"
        )
        print(f"\nmesh run: {how}", file=sys.stderr)
        return
    lines = _last_traceback(failure) or failure.stderr[-5:]
    ending = ". Its last output:" if lines else ""
    print(
        f"\nmesh run: rank {failure.rank} failed first: it {describe_exit(failure.status)}{ending}",
        file=sys.stderr,
    )
    for line in lines:
        print("  " + line.rstrip().encode(errors="replace").decode(), file=sys.stderr)
