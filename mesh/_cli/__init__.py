"""The `mesh` command."""

from __future__ import annotations

import argparse
import sys

import mesh
from mesh._cli import bench, debug, doctor, run, status


def main() -> int:
    parser = argparse.ArgumentParser(prog="mesh", description="Move tensors between processes.")
    parser.add_argument("--version", action="version", version=f"mesh {mesh.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for command in (run, status, debug, doctor, bench):
        command.add_parser(commands)
    arguments = parser.parse_args()
    try:
        code: int = arguments.execute(arguments)
    except mesh.MeshError as error:
        print(f"mesh: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return code
