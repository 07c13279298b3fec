"""The cgroups that limit this process."""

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


def read_setting(path: Path) -> str:
    """This is empty if there is no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
