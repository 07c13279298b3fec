"""A process that was started to join a running job, from its init() until it reaches elastic().

The job's ranks are long past the script's beginning, so nothing there can communicate.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import torch.distributed as dist

from mesh._bootstrap.job_log import JobLog, Stage
from mesh._bootstrap.placement import Placement
from mesh._bootstrap.rendezvous import own_host
from mesh._errors import MeshError
from mesh._settings import read_settings


@dataclass(frozen=True)
class Replacement:
    placement: Placement  # This is the launcher's.
    timeout: float  # This is init()'s.
    log: JobLog


def find_running_job(rank: int) -> JobLog | None:
    """The log of this process's job, if the other ranks are inside elastic() already."""
    if (log := JobLog.of_this_process()) is None:
        return None
    if log.refresh().stages.get(rank) is Stage.REPLACEMENT:
        return log
    if log.is_completed or not log.contacts:
        return None
    host = own_host(read_settings())
    return log if any(contact.is_listening(host) for contact in log.contacts) else None


def refuse(call: str) -> NoReturn:
    raise MeshError(
        f"this process replaces a rank of a running job, and cannot communicate until it has "
        f"reached mesh.elastic(). Move the call of {call}() into the function 'train' that you "
        "pass to elastic()"
    )


def answer_without_world(call: str) -> None:
    """Is called in place of any of the extension's calls."""
    if call != "barrier":
        refuse(call)


class StandInGroup(dist.ProcessGroup):
    """torch's default group meanwhile, so that torch's getters and barrier work as mesh's do."""

    def getBackendName(self) -> str:
        return "mesh"

    def barrier(self, *_: Any, **__: Any) -> Any:
        return None


def _refusing(name: str) -> Any:
    return lambda *_, **__: refuse(f"torch.distributed's {name.strip('_')}")


for _name in vars(dist.ProcessGroup):
    if _name.strip("_").startswith(
        ("all", "broadcast", "gather", "scatter", "reduce", "send", "recv")
    ) and not _name.startswith("__"):
        setattr(StandInGroup, _name, _refusing(_name))
