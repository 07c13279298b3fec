"""Whether a version fits. Linux would rather kill a process than refuse it shared memory."""

from __future__ import annotations

import os
from pathlib import Path

from mesh._bootstrap.cgroups import cgroup_folders, read_setting
from mesh._errors import MeshError

_PIECE_BYTES = 32 << 20
# These are the files with the limit and the use, and the entries of memory.stat for the page cache.
_CGROUP_VERSIONS = (
    ("memory.max", "memory.current", ("inactive_file", "active_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)


def allocate(file: int, offset: int, size: int) -> None:
    """Looks at the room before each piece, since the other ranks of the host allocate too."""
    for done in range(0, size, _PIECE_BYTES):
        require_room(size - done)
        try:
            os.posix_fallocate(file, offset + done, min(_PIECE_BYTES, size - done))
        except OSError as error:
            raise MeshError(f"the kernel has refused the memory ({error.strerror})") from None


def require_room(needed: int) -> None:
    if needed > (available := available_memory()):
        raise MeshError(
            f"it needs {describe_size(needed)} of this host's memory, and only "
            f"{describe_size(available)} are available"
        )


def describe_size(size: int) -> str:
    unit, name = (1 << 30, "GiB") if size >= 1 << 30 else (1 << 20, "MiB")
    return f"{size} bytes ({size / unit:.1f} {name})"


def available_memory() -> int:
    """This counts the page cache, which the kernel can drop, but no swap."""
    limits = [_read_table(Path("/proc/meminfo"))["MemAvailable:"] << 10]
    for folder in cgroup_folders("memory"):
        for limit_file, use_file, cache_entries in _CGROUP_VERSIONS:
            limit, used = read_setting(folder / limit_file), read_setting(folder / use_file)
            if limit.isdecimal() and used.isdecimal():
                table = _read_table(folder / "memory.stat")
                cache = sum(table.get(entry, 0) for entry in cache_entries)
                limits.append(max(0, int(limit) - int(used) + cache))
    return min(limits)


def _read_table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, read_setting(path).splitlines())}
