"""How many cores this process may really use."""

from __future__ import annotations

import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores(cpus: set[int] | None = None) -> int:
    """Of `cpus`, by default this process's affinity, as many as the cgroup's quota pays for."""
    count = len(os.sched_getaffinity(0) if cpus is None else cpus)
    return max(1, math.floor(min([count, *_quotas()])))


def _quotas() -> list[float]:
    own = (_read(Path("/proc/self/cgroup")) or [""])[-1].rpartition(":")[2]
    folder = _CGROUPS / own.lstrip("/")
    limits = [_read(parent / "cpu.max") for parent in (folder, *folder.parents)]
    limits.append(
        _read(_CGROUPS / "cpu/cpu.cfs_quota_us") + _read(_CGROUPS / "cpu/cpu.cfs_period_us")
    )
    return [int(pair[0]) / int(pair[1]) for pair in limits if len(pair) == 2 and pair[0].isdigit()]


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
