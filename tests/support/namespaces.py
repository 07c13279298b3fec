"""Network namespaces that stand for hosts. They need root, and no route leads out of them."""

import ctypes
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from support.system import eventually, may_unshare, run

_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000
_MS_REC, _MS_SLAVE = 0x4000, 0x80000
_LIBC = ctypes.CDLL(None, use_errno=True)


def can_make_namespaces():
    return bool(shutil.which("ip")) and may_unshare("--net")


needs_namespaces = pytest.mark.skipif(
    not can_make_namespaces(),
    reason="iproute2 is missing, or this user may not make network namespaces",
)


@contextmanager
def namespaces(count):
    """Yields their names. Each has only loopback."""
    names = [f"mesh-{secrets.token_hex(6)}" for _ in range(count)]
    with ExitStack() as stack:
        for name in names:
            run("ip", "netns", "add", name)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
            run("ip", "-n", name, "link", "set", "lo", "up")
        yield names


def enter_network(name):
    """Moves the calling thread, and those that it starts later, into a namespace."""
    with open(f"/run/netns/{name}") as namespace:
        _check(_LIBC.setns(namespace.fileno(), _CLONE_NEWNET))
    # UCX lists the devices in /sys, which shows the namespace of whoever mounted it.
    _check(_LIBC.unshare(_CLONE_NEWNS))
    _check(_LIBC.mount(None, b"/", None, _MS_REC | _MS_SLAVE, None))
    _check(_LIBC.mount(b"sysfs", b"/sys", b"sysfs", 0, None))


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
        await_carrier(host, interface)


def await_carrier(name, interface):
    """The kernel marks an interface as running up to a second after both ends have been set up."""
    eventually(lambda: "state UP" in run("ip", "-n", name, "link", "show", interface).stdout)


def _check(result):
    if result != 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
