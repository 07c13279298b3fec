"""Which exits a job of `mesh run` or spawn() outlives, because its ranks are inside elastic()."""

from __future__ import annotations

import math
import time

from mesh._bootstrap.job_log import Stage
from mesh._launch.supervisor import Exit, Supervisor

# Once elastic() has returned on one rank, it does so on all its members well within this time.
_STRAGGLER_SECONDS = 5.0
_OTHER_NODES = -1  # In the log, this stands for a rank of another node.
_HAS_STATE = (Stage.INSIDE, Stage.COMPLETED)


class Restarts:
    """Replacements and restarts of the whole job both count against --max-restarts."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.used = 0

    @property
    def are_left(self) -> bool:
        return self.used < self.most

    def variables(self) -> dict[str, str]:
        return {
            "TORCHELASTIC_RESTART_COUNT": str(self.used),
            "TORCHELASTIC_MAX_RESTARTS": str(self.most),
        }


class Losses:
    """It reads the log that this node's ranks write."""

    def __init__(self, supervisor: Supervisor, restarts: Restarts, has_other_nodes: bool) -> None:
        self.completed_calls = 0  # This many calls of elastic() have returned, on any node.
        self._supervisor = supervisor
        self._log = supervisor.log
        self._restarts = restarts
        self._has_other_nodes = has_other_nodes
        self._running = set(supervisor.ranks)
        self._replaced: set[int] = set()
        self._never_joined = 0
        self._straggler_deadline = math.inf

    @property
    def has_been_elastic(self) -> bool:
        return any(stage is not Stage.OUTSIDE for stage in self._log.refresh().stages.values())

    @property
    def is_elastic(self) -> bool:
        return any(map(self.is_inside, self._running))

    def is_inside(self, rank: int) -> bool:
        return self._log.refresh().stages.get(rank) in (Stage.INSIDE, Stage.REPLACEMENT)

    def has_failed_inside(self, rank: int) -> bool:
        return self._log.stages.get(rank) is Stage.FAILED

    def calls_completed_by(self, rank: int) -> int:
        return self._log.completions[rank]

    def outlives(self, ended: Exit) -> bool:
        """Whether the job goes on as if nothing had happened. Every exit is passed here."""
        self._running.discard(ended.rank)
        if ended.rank in self._replaced:
            self._never_joined += self._log.refresh().stages[ended.rank] is Stage.REPLACEMENT
        if not self.is_inside(ended.rank) or ended.status == 0:
            return False
        return (
            self._has_other_nodes
            or self._log.completions[ended.rank] < self._log.most_completions
            or any(self._log.stages.get(rank) in _HAS_STATE for rank in self._running)
        )

    def replace(self, rank: int) -> bool:
        """A replacement runs the script from its beginning, so it can join only the first call."""
        if not self._restarts.are_left or self.completed_calls or self._log.most_completions:
            return False
        self._restarts.used += 1
        self._log.note_stage(rank, Stage.REPLACEMENT)
        self._supervisor.start(rank, env=self._restarts.variables())
        self._running.add(rank)
        self._replaced.add(rank)
        return True

    def refund_restarts(self) -> None:
        """When all ranks die together, the first exits start replacements that find nobody."""
        self._restarts.used -= self._never_joined
        self._never_joined = 0

    def note_completions(self, elsewhere: int = 0) -> bool:
        """Returns whether another call of elastic() is now known to have returned."""
        count = max(elsewhere, self._log.refresh().most_completions)
        if count <= self.completed_calls:
            return False
        self.completed_calls = count
        while self._log.refresh().most_completions < count:  # Replacements here must learn of it.
            self._log.note_stage(_OTHER_NODES, Stage.COMPLETED)
        self._straggler_deadline = time.monotonic() + _STRAGGLER_SECONDS
        return True

    def end_stragglers(self) -> float:
        """Kills the ranks that the job has finished without. Returns the seconds until that."""
        left = self._straggler_deadline - time.monotonic()
        if left > 0:
            return left
        self._straggler_deadline = math.inf
        behind = [r for r in self._running if self._log.completions[r] < self.completed_calls]
        for rank in filter(self.is_inside, behind):
            self._supervisor.kill(rank)
        return math.inf
