"""What /proc says about another process."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ProcessInfo:
    pid: int
    parent: int
    name: str  # A process can change its name, so this need not be its program's.
    is_python: bool
    has_terminal: bool
    caught: int  # This has a bit for each signal that has a handler.
    ignored: int

    def catches(self, number: int) -> bool:
        return bool(self.caught >> (number - 1) & 1)

    def ignores(self, number: int) -> bool:
        return bool(self.ignored >> (number - 1) & 1)


def read_process(pid: int) -> ProcessInfo | None:
    """Returns None if the process has ended, or is hidden from this one."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_text(errors="replace")
    except OSError:
        return None
    name, _, rest = stat.partition("(")[2].rpartition(")")
    fields = rest.split()  # proc(5) numbers these from 3.
    if not fields or fields[0] in "ZX":
        return None
    return ProcessInfo(
        pid,
        parent=int(fields[1]),
        name=name,
        is_python=_program(pid, name).startswith("python"),
        has_terminal=fields[4] != "0",
        caught=int(fields[31]),
        ignored=int(fields[30]),
    )


def read_process_group(group: int) -> list[ProcessInfo]:
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [info for pid in pids if _group_of(pid) == group and (info := read_process(pid))]


def was_started_with(pid: int, variable: str, value: str) -> bool:
    try:
        environment = Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:
        return False
    return os.fsencode(f"{variable}={value}") in environment.split(b"\0")


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def _program(pid: int, name: str) -> str:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return name


def boot_id() -> str:
    """This is the same for all processes that share a kernel."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def read_command(pid: int) -> str:
    """The process's command as a user would type it, shortened. It is empty if that has ended."""
    try:
        words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")[:-1]
    except OSError:
        return ""
    return shlex.join([*map(os.path.basename, words[:1]), *words[1:]])[:500]
