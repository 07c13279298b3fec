"""Where the system forbids direct copies, mesh finds out, still works, and says so."""

import errno
import sys

from support.system import forbid_system_calls, needs_seccomp, run

from mesh._cli.doctor import _describe_address


def forbid_direct_copies():
    """Docker's default once did this."""
    forbid_system_calls(["process_vm_readv", "process_vm_writev"], errno.EPERM)


@needs_seccomp
def test_doctor_shows_the_fallback_and_passes_its_self_test():
    doctor = [sys.executable, "-m", "mesh", "doctor"]
    env = {"GLOO_SOCKET_IFNAME": "lo", "MESH_SECRET": "to be kept"}
    report = run(*doctor, env=env, preexec_fn=forbid_direct_copies).stdout
    assert "127.0.0.1 on lo, from GLOO_SOCKET_IFNAME=lo" in report and "to be kept" not in report
    assert "not in use: the system forbids them" in report and "pipelined (slower)" in report
    assert report.endswith("two-rank self-test: passed\n")


def test_doctor_refuses_an_address_that_this_host_does_not_have():
    # The range 192.0.2.0/24 is reserved for documentation. Nothing is sent there.
    assert _describe_address("192.0.2.77").startswith("NONE: cannot listen at 192.0.2.77")
