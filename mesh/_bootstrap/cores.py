"""How many cores this process may really use."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")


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
    for folder in _cgroup_folders():
        limit = _read(folder / "cpu.max").split() or [
            _read(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if len(limit) == 2 and all(map(str.isdecimal, limit)):
            quotas[str(folder.stat().st_ino)] = int(limit[0]) / int(limit[1])
    return quotas


def _cgroup_folders() -> Iterator[Path]:
    for line in _read(_MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        # Version 2 has one hierarchy, which names no controller.
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            root = _CGROUPS / "cpu" if controllers else _CGROUPS
            yield from (root / part for part in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
