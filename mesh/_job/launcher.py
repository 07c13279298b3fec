"""How a job's engine starts mesh's program on its hosts."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Protocol

import mesh
from mesh._bootstrap.memory_file import create_memory_file
from mesh._errors import MeshError
from mesh._launch.process import Process, describe_exit


class Launcher(Protocol):
    """The job's own thread calls all of these."""

    def listen_at(self) -> str:
        """The address at which the script awaits its hosts. An empty one means all."""

    def start(self, port: int, key: str) -> None:
        """Asks for the hosts, which get `key` as their MESH_SECRET. It does not wait for them."""

    def check(self) -> str | None:
        """Says what the hosts wait for, or None if they run. Raises if they never will."""

    def close(self) -> None:
        """Gives the hosts back."""


def host_command(
    address: str, port: int, number: int | str, python: str | None = None
) -> list[str]:
    """The script may have found mesh through a path of its own, so the hosts look there last."""
    home = os.path.dirname(os.path.dirname(os.path.abspath(mesh.__file__)))
    start = (
        f"import sys; sys.path = [*filter(None, sys.path), {home!r}]; "
        "from mesh._job.host_main import main; main()"
    )
    return [python or sys.executable, "-c", start, address, str(port), str(number)]


class Command:
    """A child that ends with this process. Its output is shown only if it fails."""

    def __init__(self, name: str, command: Sequence[str], env: Mapping[str, str]) -> None:
        self._name = name
        self._log = create_memory_file("mesh-job")
        try:
            self._process = Process(command, env, output=self._log)
        except OSError as error:
            os.close(self._log)
            raise MeshError(f"cannot run {command[0]}: {error.strerror}") from None

    @property
    def output(self) -> str:
        start = max(0, os.fstat(self._log).st_size - 8000)
        return os.pread(self._log, 8000, start).decode(errors="replace").strip()

    def poll(self) -> int | None:
        return self._process.poll()

    def require_running(self) -> None:
        if (status := self.poll()) is not None:
            raise MeshError(f"{self._name} {describe_exit(status)}:\n{self.output}".rstrip(":\n"))

    def close(self, patience: float = 0) -> None:
        self._process.wait(patience)
        self._process.close()
        os.close(self._log)
