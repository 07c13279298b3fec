"""The variables that each rank of a job starts with."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Mapping
from contextlib import suppress

from mesh._bootstrap import sockets
from mesh._bootstrap.cores import usable_cores
from mesh._bootstrap.placement import JOB_VARIABLE, end_marker

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


class JobEnvironment:
    def __init__(self, size: int, overrides: Mapping[str, str] | None = None) -> None:
        self.size = size
        self._overrides = dict(overrides or {})
        for name, value in self._overrides.items():
            if not isinstance(name, str) or not isinstance(value, str):
                raise TypeError(f"'env' must map strings to strings, but has {name!r}: {value!r}")
        self._markers: list[socket.socket] = []
        self._job = secrets.token_hex(16)
        # mesh needs no port, but torch's other backends do. This socket is bound and does not
        # listen, so the kernel gives its port to no other job, while rank 0 can still take it.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))

    def of_rank(self, rank: int) -> dict[str, str]:
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("TORCHELASTIC_")
        }
        if not any(env.get(name) or self._overrides.get(name) for name in _THREAD_COUNTS):
            env["OMP_NUM_THREADS"] = str(max(1, usable_cores() // self.size))
        env.setdefault("PYTHONUNBUFFERED", "1")
        env |= dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
        env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(self.size))
        env |= {
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
            "ROLE_NAME": "default",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self._reservation.getsockname()[1]),
            "TORCHELASTIC_RUN_ID": self._job[:8],
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": "0",
            JOB_VARIABLE: self._job,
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
        for marker in self._markers:
            marker.close()
        self._reservation.close()
