"""Describes the flags of `mesh` and of the training benchmark, from the parsers that they run."""

import argparse
import json
import runpy
import shlex
from contextlib import suppress
from unittest import mock

from released.records import TRAINING_BENCHMARK

# These show the values that a flag's own parsing function accepts, which argparse cannot list.
EXAMPLES = [
    "mesh run -n 4 train.py --lr 0.1",
    "mesh run --nprocs=2 --keep-going -- train.py -n 1",
    "mesh run -n 4 --tag-output -m package.module --lr 0.1",
    "mesh status --json",
    "mesh doctor",
    "mesh bench --ops all --contenders all",
    "mesh bench --ops message,all_reduce,broadcast,all_gather,reduce_scatter,all_to_all,barrier",
    "mesh bench --contenders mesh,mesh-empty,dist-mesh,openmpi,gloo",
    "mesh bench --sizes 0,4,100B,4K,4k,64KiB,1M,1MB,1G",
    "mesh bench -n 4 --hosts 2 --rounds 1 --compute-us 100 --no-direct-copy --buffers cold",
    "mesh bench --json out.json --plot out.png",
    "training_step.py --json out.json",
]


def describe_commands():
    """Maps each command to its flags and its positional arguments."""
    found = {}
    for name, parser in _parsers().items():
        found |= describe_parser(name, parser)
    return found


def describe_parser(command, parser):
    arguments, found, positionals = {}, {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                found |= describe_parser(f"{command} {name}", subparser)
            continue
        positionals += not action.option_strings
        for name in action.option_strings or [f"argument {positionals}"]:
            arguments[name] = {
                "spellings": action.option_strings,
                "arity": 1 if action.nargs is None else action.nargs,
                "required": action.required,
                "choices": action.choices and list(action.choices),
                "default": _default(action),
            }
    return {command: arguments} | found


def accepted(lines):
    """Those of the command lines that parse. None of them is run."""
    parsers, good = _parsers(), []
    for line in lines:
        program, *arguments = shlex.split(line)
        with suppress(SystemExit):
            parsers[program].parse_args(arguments)
            good.append(line)
    return good


def _default(action):
    if action.default is argparse.SUPPRESS:
        return None
    is_parsed = isinstance(action.default, str) and action.type
    default = action.type(action.default) if is_parsed else action.default
    return json.loads(json.dumps(default, default=str))


def _parsers():
    return {
        "mesh": _parser_of(runpy.run_module, "mesh"),
        "training_step.py": _parser_of(runpy.run_path, str(TRAINING_BENCHMARK)),
    }


class _Parsing(BaseException):
    pass


def _parser_of(run, program):
    """Runs a program until it starts to parse its arguments, so no private name is needed."""

    def stop(parser, *_args, **_kwargs):
        raise _Parsing(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
        try:
            run(program, run_name="__main__")
        except _Parsing as parsing:
            return parsing.args[0]
    raise AssertionError(f"{program} ended without using argparse")
