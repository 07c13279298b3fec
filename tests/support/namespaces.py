"""Network namespaces that stand for hosts."""

import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from support.system import eventually, may_unshare, run

needs_namespaces = pytest.mark.skipif(
    not (shutil.which("ip") and may_unshare("--net")),
    reason="iproute2 is missing, or this user may not make network namespaces",
)


@contextmanager
def namespaces(count):
    """Yields their names. Each has only loopback."""
    names = [f"mesh-{secrets.token_hex(3)}-{index}" for index in range(count)]
    with ExitStack() as stack:
        for name in names:
            run("ip", "netns", "add", name)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
            run("ip", "-n", name, "link", "set", "lo", "up")
        yield names


def connect(hosts, interfaces, addresses):
    """Joins two namespaces by a cable, whose ends have these names and only these addresses."""
    ends = [f"{interface} netns {host}" for interface, host in zip(interfaces, hosts, strict=True)]
    run(*f"ip link add {ends[0]} type veth peer name {ends[1]}".split())
    for host, interface, address in zip(hosts, interfaces, addresses, strict=True):
        at_once = ["nodad"] * (":" in address)
        run("ip", "-n", host, "link", "set", interface, "addrgenmode", "none")
        run("ip", "-n", host, "address", "add", address, "dev", interface, *at_once)
        run("ip", "-n", host, "link", "set", interface, "up")
    for host, interface in zip(hosts, interfaces, strict=True):
        show = ["ip", "-n", host, "link", "show", interface]
        eventually(lambda show=show: "state UP" in run(*show).stdout)
