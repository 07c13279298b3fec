"""Hosts that are network namespaces, on networks that can be cut or slowed. They need root.

No route leads out of these networks, and nothing is changed in the machine's own namespace.
"""

import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from support.namespaces import await_carrier, enter_network, namespaces

DEVICE = "eth0"
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000


@dataclass(frozen=True)
class Host:
    name: str
    address: str | None = None

    @property
    def prefix(self):
        """The start of a command that runs on this host."""
        return ["ip", "netns", "exec", self.name]

    def ip(self, *commands):
        lines = "\n".join(commands)
        subprocess.run(["ip", "-n", self.name, "-batch", "-"], input=lines, text=True, check=True)


def rank_variables(hosts):
    """For each rank of a job, given the host of each, what a launcher would tell it."""
    return [
        {
            "RANK": str(rank),
            "WORLD_SIZE": str(len(hosts)),
            "LOCAL_RANK": str(hosts[:rank].count(host)),
            "LOCAL_WORLD_SIZE": str(hosts.count(host)),
            "MASTER_ADDR": hosts[0].address,
            "MASTER_PORT": "29500",
            "GLOO_SOCKET_IFNAME": DEVICE,
            "UCX_NET_DEVICES": DEVICE,
        }
        for rank, host in enumerate(hosts)
    ]


class Network:
    """Hosts that each have a cable to one router."""

    def __init__(self, router, hosts):
        self._router, self.hosts = router, hosts

    @contextmanager
    def dropping(self, paths):
        """The router discards, without a word, all that goes along these (from, to) paths."""
        rules = [f"from {source.address} to {to.address} blackhole" for source, to in paths]
        self._router.ip(*(f"rule add {rule}" for rule in rules))
        yield
        self._router.ip(*(f"rule delete {rule}" for rule in rules))

    @contextmanager
    def unplugged(self, host):
        """The host loses its carrier, and the router tells the others that it has no route."""
        port = f"port{self.hosts.index(host)}"
        self._router.ip(f"link set {port} down")
        yield
        self._router.ip(f"link set {port} up")


@contextmanager
def routed_network(count):
    with ExitStack() as stack:
        router = stack.enter_context(lone_host())
        forward = "echo 1 >/proc/sys/net/ipv4/ip_forward"
        subprocess.run([*router.prefix, "sh", "-c", forward], check=True)
        hosts = [stack.enter_context(lone_host(f"10.77.{index}.1")) for index in range(count)]
        for index, host in enumerate(hosts):
            port, gateway = f"port{index}", f"10.77.{index}.254"
            router.ip(
                f"link add name {port} type veth peer name {DEVICE} netns {host.name}",
                f"address add {gateway}/24 dev {port}",
                f"link set {port} up",
            )
            _bring_up(host)
            host.ip(f"route add 10.77.0.0/16 via {gateway}")
        for index, host in enumerate(hosts):
            await_carrier(host.name, DEVICE)
            await_carrier(router.name, f"port{index}")
        yield Network(router, hosts)


@contextmanager
def delayed_pair(seconds):
    """Two hosts whose packets take this long to cross. Many kernels lack netem, hence a relay."""
    with ExitStack() as stack:
        hosts = [stack.enter_context(lone_host(f"10.77.0.{number}")) for number in (1, 2)]
        ends = []
        for host in hosts:
            with ThreadPoolExecutor(1) as pool:  # Its thread ends there, and this one stays here.
                ends.append(pool.submit(_open_tun, host).result())
            stack.callback(os.close, ends[-1])
            host.ip(f"link set {DEVICE} mtu 9000")
            _bring_up(host)
        stopping = threading.Event()
        relay = threading.Thread(target=_relay, args=(ends, seconds, stopping))
        relay.start()
        stack.callback(relay.join)
        stack.callback(stopping.set)
        yield hosts


@contextmanager
def lone_host(address=None):
    """A host with nothing but loopback."""
    with namespaces(1) as (name,):
        yield Host(name, address)


def _bring_up(host):
    host.ip(f"address add {host.address}/24 dev {DEVICE}", f"link set {DEVICE} up")


def _open_tun(host):
    enter_network(host.name)
    end = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH22x", DEVICE.encode(), _IFF_TUN | _IFF_NO_PI))
    return end


def _relay(ends, seconds, stopping):
    # A packet that is due should not wait for a core on which a rank spins.
    with suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    other = dict(zip(ends, ends[::-1], strict=True))
    packets = deque()
    while not stopping.is_set():
        wait = max(0, packets[0][0] - time.monotonic()) if packets else 0.1
        for end in select.select(ends, [], [], wait)[0]:
            packets.append((time.monotonic() + seconds, other[end], os.read(end, 1 << 16)))
        while packets and packets[0][0] <= time.monotonic():
            os.write(*packets.popleft()[1:])
