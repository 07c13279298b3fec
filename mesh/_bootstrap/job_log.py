"""A file in which the ranks inside elastic() say so, and where they can be reached.

A replacement finds the job there, and mesh's launcher learns whether a death ends the job. Each
line is a JSON object. mesh's launchers keep a nameless one for the ranks of their host.
"""

from __future__ import annotations

import enum
import errno
import hashlib
import json
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mesh._bootstrap.contact import Contact
from mesh._bootstrap.placement import slurm_step
from mesh._errors import MeshError

LAUNCHER_VARIABLE = "MESH_JOB_LOG"  # Set by mesh's own launcher.
USER_VARIABLE = "MESH_ELASTIC_FILE"
# A replacement needs only one living rank, so a line lists a sample of a large world.
_MOST_CONTACTS = 32


class Stage(enum.Enum):
    """What a launched rank is doing with regard to elastic()."""

    REPLACEMENT = "replacement"  # It was started to join, and has not yet done so.
    INSIDE = "inside"
    OUTSIDE = "outside"  # It called elastic(), but there were not enough ranks.
    COMPLETED = "completed"
    FAILED = "failed"  # The user's code has raised, on this rank or another.


class JobLog:
    """The attributes show the file as of the latest refresh()."""

    def __init__(self, path: str, admits_hosts: bool = False, is_temporary: bool = False) -> None:
        self.stages: dict[int, Stage] = {}  # These go by the ranks that the launcher gave out.
        self.contacts: list[Contact] = []
        self.launchers = 0  # The members of the latest world come from this many.
        self.is_completed = False  # Whether the latest call of elastic() has returned.
        self.completions: Counter[int] = Counter()
        self.admits_hosts = admits_hosts  # Whether a replacement may come from another host.
        self.path = path
        self._is_temporary = is_temporary
        self._offset = 0

    @staticmethod
    def of_this_process() -> JobLog | None:
        if path := os.environ.get(LAUNCHER_VARIABLE):
            return JobLog(path)
        if path := os.environ.get(USER_VARIABLE):
            return JobLog(os.path.abspath(path), admits_hosts=True)
        if step := slurm_step():
            name = f"mesh-{os.geteuid()}-{hashlib.sha256(step.encode()).hexdigest()[:32]}"
            return JobLog(os.path.join(tempfile.gettempdir(), name), is_temporary=True)
        return None

    @property
    def most_completions(self) -> int:
        return max(self.completions.values(), default=0)

    def note_stage(self, rank: int, stage: Stage) -> None:
        self._append({"rank": rank, "stage": stage.value})

    def note_members(self, members: Sequence[Contact]) -> None:
        sample = members[:: -(-len(members) // _MOST_CONTACTS)]
        launchers = len({(member.host, member.launcher) for member in members})
        self._append({"contacts": sample, "launchers": launchers})

    def note_that_hosts_may_come(self) -> None:
        self._append({"admits_hosts": True})

    def remove_if_temporary(self) -> None:
        if self._is_temporary:
            with suppress(FileNotFoundError):  # Another rank of this host has been quicker.
                os.unlink(self.path)

    def refresh(self) -> JobLog:
        if not os.path.exists(self.path):
            self.is_completed |= self._is_temporary and self._offset > 0  # The job has removed it.
            return self
        with open(self._open(os.O_RDONLY), "rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self._offset += len(line) + 1
            # On NFS, the lines of two hosts can overwrite each other.
            with suppress(ValueError, TypeError, KeyError):
                self._apply(json.loads(line))
        return self

    def _apply(self, record: dict[str, Any]) -> None:
        if "stage" in record:
            stage = self.stages[record["rank"]] = Stage(record["stage"])
            self.is_completed |= stage is Stage.COMPLETED
            self.completions[record["rank"]] += stage is Stage.COMPLETED
        elif "contacts" in record:
            self.contacts = [Contact(*fields) for fields in record["contacts"]]
            self.launchers, self.is_completed = record["launchers"], False
        elif "admits_hosts" in record:
            self.admits_hosts = True

    def _append(self, record: dict[str, Any]) -> None:
        with open(self._open(os.O_WRONLY | os.O_APPEND | os.O_CREAT), "wb", 0) as file:
            file.write(json.dumps(record).encode() + b"\n")

    def _open(self, flags: int) -> int:
        # Anybody can make a file or a link in the temporary folder.
        try:
            file = os.open(self.path, flags | os.O_NOFOLLOW * self._is_temporary, 0o600)
        except OSError as error:
            is_limit = error.errno == errno.EMFILE
            advice = "raise the limit (ulimit -n)" if is_limit else f"see {USER_VARIABLE}"
            raise MeshError(
                f"cannot open {self.path}, in which elastic() lists the job's ranks "
                f"({error.strerror}); {advice}"
            ) from None
        if os.fstat(file).st_uid != os.geteuid():
            os.close(file)
            raise MeshError(f"{self.path}, in which elastic() lists the ranks, is another user's")
        return file
