"""Reads, from outside, what a rank is doing, and has it ask the other hosts of its job."""

from __future__ import annotations

import os
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from mesh._native import C

Status = dict[str, Any]

# A rank gives the other hosts 3 s, and may first have to finish the same for another reader.
_ANSWER_SECONDS = 7


def find_ranks() -> Iterator[Status]:
    """All of this user's on this host."""
    for process in Path("/proc").glob("[0-9]*"):
        if status := read_rank(int(process.name)):
            yield status


def read_rank(pid: int) -> Status | None:
    with suppress(OSError), closing(_open_arenas(pid)) as arenas:  # It may end at any moment.
        for _, status in arenas:
            state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
            return {"pid": pid, "state": _state(state in "Tt", status), **status, "local": True}
    return None


def add_other_hosts(local_ranks: list[Status]) -> tuple[list[Status], list[Status]]:
    """Returns all ranks of these ranks' jobs, in order: those that answer, and the others."""
    jobs: dict[str, list[Status]] = {}
    for rank in local_ranks:
        jobs.setdefault(rank["job"], []).append(rank)
    ranks, missing = list(local_ranks), []
    with ThreadPoolExecutor(len(jobs) or 1) as pool:
        for answered, absent in pool.map(_ask_job, jobs.values()):
            ranks += answered
            missing += absent
    for part in (ranks, missing):
        part.sort(key=lambda rank: (rank["job"], rank["rank"]))
    return ranks, missing


def _ask_job(local_ranks: list[Status]) -> tuple[list[Status], list[Status]]:
    job = {key: local_ranks[0][key] for key in ("job", "world_size")}
    others = set(range(job["world_size"])) - {rank["rank"] for rank in local_ranks}
    if not others or not local_ranks[0]["spans_hosts"]:
        return [], []
    deadline = time.monotonic() + _ANSWER_SECONDS
    answers = (_ask(rank["pid"], deadline) for rank in local_ranks if rank["state"] != "stopped")
    unasked = [{"rank": rank, "host": "", "reason": "not_asked"} for rank in others]
    answered, absent = next(filter(None, answers), ([], unasked))
    for rank in answered:
        rank |= {"state": _state(rank.pop("is_stopped"), rank), "spans_hosts": True, "local": False}
    return (
        [job | rank for rank in answered if rank["rank"] in others],
        [job | rank for rank in absent if rank["rank"] in others],
    )


def _ask(pid: int, deadline: float) -> tuple[list[Status], list[Status]] | None:
    with suppress(OSError), closing(_open_arenas(pid)) as arenas:
        for arena, _ in arenas:
            ticket = C.request_job_status(arena)
            while time.monotonic() < deadline and read_rank(pid):
                if answer := C.read_job_status(arena, ticket):
                    return answer
                time.sleep(0.01)
    return None


def _open_arenas(pid: int) -> Generator[tuple[int, Status], None, None]:
    """A rank's status starts its own segment. The kernel lets only its user open that."""
    process = Path(f"/proc/{pid}")
    if process.stat().st_uid != os.geteuid():
        return
    for link in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(link) != f"/memfd:mesh-rank-{pid} (deleted)":
                continue
            with link.open("r+b") as segment:
                if status := C.read_status(segment.fileno()):
                    yield segment.fileno(), status


def _state(is_stopped: bool, status: Status) -> str:
    return "stopped" if is_stopped else "waiting" if status["waits"] else "running"
