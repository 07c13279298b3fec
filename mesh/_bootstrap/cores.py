"""How many cores this process may really use."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping, Sequence

from mesh._bootstrap.cgroups import cgroup_folders, read_setting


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


def cpu_quotas() -> dict[str, float]:
    """The cores that each cgroup above this process pays for, if it has a quota.

    The keys are inodes, since each container has its own paths for the same cgroups.
    """
    quotas = {}
    for folder in cgroup_folders("cpu"):
        limit = read_setting(folder / "cpu.max").split() or [
            read_setting(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if len(limit) == 2 and all(map(str.isdecimal, limit)):
            quotas[str(folder.stat().st_ino)] = int(limit[0]) / int(limit[1])
    return quotas
