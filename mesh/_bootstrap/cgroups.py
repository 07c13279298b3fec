"""The cgroups that limit this process.

mesh/_build.py loads this file by path, so it imports nothing else of mesh.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")


def cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's own cgroup for that controller, and all above it."""
    for line in read_setting(_MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        # Version 2 has one hierarchy, which names no controller.
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            root = _CGROUPS / controller if controllers else _CGROUPS
            yield from (root / part for part in (own, *own.parents))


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


def memory_limits() -> list[int]:
    """The bytes that each cgroup above this process allows, if it has a limit."""
    limits = (
        read_setting(folder / name)
        for folder in cgroup_folders("memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    )
    return [int(limit) for limit in limits if limit.isdecimal()]


def read_setting(path: Path) -> str:
    """This is empty if there is no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
