"""Running commands, and looking at what a process holds."""

import ctypes
import gc
import os
import platform
import signal
import struct
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
MESH_RUN = [sys.executable, "-m", "mesh", "run"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
_SYSTEM_CALLS = {
    "x86_64": {"flock": 73, "fallocate": 285, "process_vm_readv": 310, "process_vm_writev": 311},
    "aarch64": {"flock": 32, "fallocate": 47, "process_vm_readv": 270, "process_vm_writev": 271},
}.get(platform.machine())
needs_seccomp = pytest.mark.skipif(
    _SYSTEM_CALLS is None, reason="the system calls' numbers are not listed"
)


@contextmanager
def started(*command, env=None, **options):
    """Whatever happens, the command and its descendants have ended afterwards."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        list(map(str, command)), env={**os.environ, **(env or {})}, text=True, **pipes | options
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in [*descendants(process.pid), process.pid]:
                    with suppress(ProcessLookupError):
                        os.kill(member, signal.SIGKILL)


def run(*command, status=0, timeout=100, **options):
    with started(*command, **options) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    assert process.returncode == status, f"{stdout}\n{stderr}"
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def _state_and_parent(pid):
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return "Z", 0
    return state, int(parent)


def descendants(pid):
    everyone = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    children = [other for other in everyone if _state_and_parent(other)[1] == pid]
    return [found for child in children for found in (*descendants(child), child)]


def is_gone(pid):
    return _state_and_parent(pid)[0] == "Z"


def held_resources():
    gc.collect()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "mappings": Path("/proc/self/maps").read_text().count("memfd:mesh"),
    }


def shared_bytes(name):
    """The pages in use in the shared memory of this name that the process can reach."""
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if f"memfd:{name}" in os.readlink(link):
                total += link.stat().st_blocks * 512
    return total


def forbid_system_calls(names, code):
    """With seccomp, makes them fail with this errno in this thread and all that it starts."""
    load_number, jump_if_equal, leave = 0x20, 0x15, 0x06
    program = [
        (load_number, 0, 0, 0),
        *((jump_if_equal, len(names) - i, 0, _SYSTEM_CALLS[name]) for i, name in enumerate(names)),
        (leave, 0, 0, 0x7FFF0000),
        (leave, 0, 0, 0x00050000 | code),
    ]
    steps = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    prctl, no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert (
        prctl(set_seccomp, 2, struct.pack("HP", len(program), ctypes.addressof(steps)), 0, 0) == 0
    )


def may_unshare(flag):
    return (
        subprocess.run(["unshare", flag, "true"], capture_output=True, check=False).returncode == 0
    )
