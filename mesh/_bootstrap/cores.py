"""How many cores this process may really use."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping, Sequence

from mesh._bootstrap.cgroups import cpu_quotas


def usable_cores() -> int:
    """Of this process's affinity, as many as the quotas of its cgroups pay for."""
    return _whole_cores(len(os.sched_getaffinity(0)), *cpu_quotas().values())


def _whole_cores(*limits: float) -> int:
    return max(1, math.floor(min(limits)))


def cores_per_rank(
    own_quotas: Mapping[str, float], ranks: Sequence[tuple[Collection[int], Collection[str]]]
) -> float:
    """This rank's share, given the affinity and the cgroups of each rank of its machine.

    The ranks of one pod divide its quota, while those of another pod have their own.
    """
    shares = [len({cpu for cpus, _ in ranks for cpu in cpus}) / len(ranks)]
    for cgroup, quota in own_quotas.items():
        shares.append(_whole_cores(quota) / sum(cgroup in cgroups for _, cgroups in ranks))
    return min(shares)
