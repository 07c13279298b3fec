"""Reads, from outside, what a rank is doing."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mesh._native import C


def find_ranks() -> Iterator[dict[str, Any]]:
    """All of this user's on this host."""
    for process in Path("/proc").glob("[0-9]*"):
        if status := read_rank(int(process.name)):
            yield status


def read_rank(pid: int) -> dict[str, Any] | None:
    """A rank's status starts its own segment. The kernel lets only its user open that."""
    process = Path(f"/proc/{pid}")
    with suppress(OSError):  # It may end at any moment.
        if process.stat().st_uid != os.geteuid():
            return None
        for link in (process / "fd").iterdir():
            with suppress(FileNotFoundError):
                if os.readlink(link) != f"/memfd:mesh-rank-{pid} (deleted)":
                    continue
                with link.open("r+b") as segment:
                    if status := C.read_status(segment.fileno()):
                        return {"pid": pid, "state": _state(process, status), **status}
    return None


def _state(process: Path, status: dict[str, Any]) -> str:
    if (process / "stat").read_text().rpartition(")")[2].split()[0] in "Tt":
        return "stopped"
    return "waiting" if status["waits"] else "running"
