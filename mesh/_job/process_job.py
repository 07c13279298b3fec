"""A job whose hosts are pretended ones on this machine."""

from __future__ import annotations

import os
from collections.abc import Mapping

from mesh._bootstrap import secret
from mesh._job.base import Job
from mesh._job.launcher import Command, host_command
from mesh._launch.environment import check_variables


class ProcessJob(Job):
    """Splits this machine into hosts that reach each other only over the network, on loopback."""

    def __init__(self, meshes: Mapping[str, int], env: Mapping[str, str] | None = None) -> None:
        """`env` has further variables for the hosts."""
        super().__init__(meshes)
        self._env = check_variables(env)

    def _make_launcher(self) -> LocalLauncher:
        # The job stays on loopback, even if an interface has been chosen for a cluster.
        env = {"MESH_ADDRESS": "127.0.0.1"} | self._env
        return LocalLauncher(range(self._count), "127.0.0.1", "127.0.0.1", env)


class LocalLauncher:
    """Starts these hosts' programs as children of this process."""

    def __init__(self, numbers: range, listen_at: str, dial: str, env: Mapping[str, str]) -> None:
        self._numbers = numbers
        self._listen_at = listen_at
        self._dial = dial
        self._env = os.environ | dict(env)
        self.commands: list[Command] = []

    def listen_at(self) -> str:
        return self._listen_at

    def start(self, port: int, key: str) -> None:
        for number in self._numbers:
            command = host_command(self._dial, port, number)
            env = self._env | {secret.VARIABLE: key}
            self.commands.append(Command(f"the program of host {number}", command, env))

    def check(self) -> str | None:
        for command in self.commands:
            command.require_running()
        return None

    def close(self) -> None:
        while self.commands:
            self.commands.pop().close()
