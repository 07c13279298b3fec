"""The variables that each rank of a job starts with."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from mesh._bootstrap import network, sockets
from mesh._bootstrap.cores import usable_cores
from mesh._bootstrap.job_log import LAUNCHER_VARIABLE, JobLog
from mesh._bootstrap.memory_file import create_memory_file
from mesh._bootstrap.placement import JOB_VARIABLE, end_marker

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class NodePlace:
    """Where one host's ranks stand in their job."""

    job: str  # This is random, and the same on all nodes.
    node: int
    nnodes: int
    first_rank: int
    world_size: int
    master_addr: str
    master_port: int


def reserve_port() -> socket.socket:
    """The socket does not listen, so rank 0 can take its port, which no other job is given."""
    return network.bind_everywhere(0)


def check_variables(env: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (env := dict(env or {})).items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"'env' must map strings to strings, but has {name!r}: {value!r}")
    return env


class JobEnvironment:
    def __init__(
        self, size: int, overrides: Mapping[str, str] | None = None, place: NodePlace | None = None
    ) -> None:
        """Without a `place`, the job has only these `size` ranks."""
        self.size = size
        self._overrides = check_variables(overrides)
        self._markers: list[socket.socket] = []
        self._reservation: socket.socket | None = None
        if place is None:
            # mesh needs no port on one host, but torch's other backends do.
            self._reservation = reserve_port()
            port = self._reservation.getsockname()[1]
            place = NodePlace(secrets.token_hex(16), 0, 1, 0, size, "127.0.0.1", port)
        self._place = place
        self._log_file = create_memory_file("mesh-job-log")
        self.log = JobLog(f"/proc/{os.readlink('/proc/self')}/fd/{self._log_file}")
        self.ranks = range(place.first_rank, place.first_rank + size)

    def of_rank(self, rank: int) -> dict[str, str]:
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("TORCHELASTIC_")
        }
        if not any(env.get(name) or self._overrides.get(name) for name in _THREAD_COUNTS):
            env["OMP_NUM_THREADS"] = str(max(1, usable_cores() // self.size))
        env.setdefault("PYTHONUNBUFFERED", "1")
        place = self._place
        env |= dict.fromkeys(("RANK", "ROLE_RANK"), str(rank))
        env |= dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(place.world_size))
        env |= {
            "LOCAL_RANK": str(rank - place.first_rank),
            "LOCAL_WORLD_SIZE": str(self.size),
            "GROUP_RANK": str(place.node),
            "GROUP_WORLD_SIZE": str(place.nnodes),
            "ROLE_NAME": "default",
            "MASTER_ADDR": place.master_addr,
            "MASTER_PORT": str(place.master_port),
            "TORCHELASTIC_RUN_ID": place.job[:8],
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": "0",
            JOB_VARIABLE: place.job,
            LAUNCHER_VARIABLE: self.log.path,
        }
        return env | self._overrides

    def note_end(self, rank: int) -> None:
        """Opens the rank's end markers, sockets that the ranks which wait in init() look for."""
        env = self.of_rank(rank)
        job = f"{env[JOB_VARIABLE].strip()}:{env['MASTER_PORT'].strip()}"
        for name in (end_marker(job, rank), end_marker(job)):
            with suppress(OSError):  # The second is open already, unless this is the first end.
                self._markers.append(sockets.listen(name))

    def close(self) -> None:
        if self._log_file >= 0:
            os.close(self._log_file)
            self._log_file = -1
        for marker in self._markers:
            marker.close()
        if self._reservation is not None:
            self._reservation.close()
