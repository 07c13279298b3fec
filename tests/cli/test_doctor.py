"""Where the system forbids direct copies, mesh finds out, still works, and says so."""

import ctypes
import platform
import struct
import sys

import pytest
from support.system import run

COPY_CALLS = {"x86_64": (310, 311), "aarch64": (270, 271)}.get(platform.machine())


def forbid_direct_copies():
    """A seccomp filter, as Docker's default once was: both calls fail with EPERM."""
    load_number, jump_if_equal, leave = 0x20, 0x15, 0x06
    program = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 2, 0, COPY_CALLS[0]),
        (jump_if_equal, 1, 0, COPY_CALLS[1]),
        (leave, 0, 0, 0x7FFF0000),
        (leave, 0, 0, 0x00050001),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    prctl, no_new_privileges, set_seccomp = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0


@pytest.mark.skipif(COPY_CALLS is None, reason="the system calls' numbers are not listed")
def test_doctor_shows_the_fallback_and_passes_its_self_test():
    report = run(sys.executable, "-m", "mesh", "doctor", preexec_fn=forbid_direct_copies).stdout
    assert "not in use: the system forbids them" in report and "pipelined (slower)" in report
    assert report.endswith("two-rank self-test: passed\n")
