"""A real SLURM cluster on this machine, in namespaces that have no route out.

The login host, which runs the controller, has its own network, mounts, host name and pids. Each
node has a further network and host name, and all are on one bridge. This file is also the program
of the cluster's first process. That ends when its input closes, and the kernel then ends the rest.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

_PROGRAMS = ("slurmctld", "slurmd", "srun", "sbatch", "munged", "ip", "unshare", "nsenter")
_STATE = Path("/run/cluster")
_CONFIGURATION = _STATE / "slurm.conf"
_SUBNET = "10.78.0"
_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
_NAMESPACES = ("--net", "--mount", "--uts", "--pid")


def why_unavailable():
    """Returns None if a cluster can run here."""
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        packages = "slurmctld slurmd slurm-client munge iproute2"
        return f"{', '.join(missing)} not found: apt-get install {packages}"
    probe = subprocess.run(["unshare", *_NAMESPACES, "--fork", "true"], capture_output=True)
    return "a SLURM cluster needs root, to make namespaces" if probe.returncode else None


class Cluster:
    def __init__(self, first_pid, nodes):
        self.nodes = nodes
        self._pid = first_pid

    @property
    def login(self):
        """The start of a command that runs on the login host, in the current folder."""
        enter = ["nsenter", f"--target={self._pid}", *_NAMESPACES, "env"]
        return [*enter, f"--chdir={os.getcwd()}", f"SLURM_CONF={_CONFIGURATION}"]

    def set_link(self, node, state):
        """With the state "down", the node is cut off from all other hosts."""
        subprocess.run([*self.login, "ip", "link", "set", f"to-{node}", state], check=True)


@contextmanager
def slurm_cluster(count=2):
    """Yields a Cluster once its nodes are idle. Each offers 4 CPUs, whatever this machine has."""
    nodes = [f"node{number}" for number in range(1, count + 1)]
    isolate = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
    with subprocess.Popen(
        [*isolate, sys.executable, "-I", __file__, *nodes],
        env={"PATH": _PATH, "SLURM_CONF": str(_CONFIGURATION)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as outer:
        try:
            assert outer.stdout.readline() == "ready\n", "the cluster did not start; see stderr"
            children = Path(f"/proc/{outer.pid}/task/{outer.pid}/children")
            yield Cluster(int(children.read_text()), nodes)
        except BaseException:
            outer.kill()
            raise


def _do(command):
    subprocess.run(command.split(), check=True, stdout=sys.stderr)


def _hide_this_machine(addresses):
    _do("mount -t tmpfs -o mode=755 cluster /run")
    for folder in (_STATE, Path("/run/munge")):
        folder.mkdir(mode=0o755)
    hosts = "".join(f"{address} {name}\n" for name, address in addresses.items())
    # Without DNS, a look-up of an unknown name fails at once.
    files = {"hosts": f"127.0.0.1 localhost\n{hosts}", "nsswitch.conf": "hosts: files\n"}
    for name, text in files.items():
        (_STATE / name).write_text(text)
        _do(f"mount --bind {_STATE / name} /etc/{name}")
    socket.sethostname("login")


def _build_network(addresses, nodes):
    _do("ip link add name fabric up type bridge")
    _do(f"ip address add {addresses['login']}/24 dev fabric")
    _do("ip link set lo up")
    for node in nodes:
        _do(f"ip netns add {node}")
        _do(f"ip link add to-{node} up master fabric type veth peer eth0 netns {node}")
        _do(f"ip -n {node} address add {addresses[node]}/24 dev eth0")
        for interface in ("lo", "eth0"):
            _do(f"ip -n {node} link set {interface} up")


def _start_daemons(nodes):
    settings = {
        "ClusterName": "mesh",
        "SlurmctldHost": "login",
        "SlurmUser": "root",
        "StateSaveLocation": _STATE / "saved",
        "SlurmctldLogFile": _STATE / "login.log",
        "SlurmdLogFile": _STATE / "%n.log",
        "SlurmdPidFile": _STATE / "%n.pid",
        "SlurmdSpoolDir": _STATE / "%n",
        # The cgroup plugins would change this machine's hierarchy.
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,sched_min_interval=0",
        "ReturnToService": 2,
        "NodeName": f"{','.join(nodes)} CPUs=4 RealMemory=4096",
        "PartitionName": "all Nodes=ALL Default=YES",
    }
    _CONFIGURATION.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    key = _STATE / "munge.key"
    key.touch(mode=0o600)
    key.write_bytes(os.urandom(128))
    _do(f"munged --force --key-file={key} --log-file={key}.log --seed-file={key}.seed")
    _do("slurmctld")
    for node in nodes:
        enter = ["nsenter", f"--net=/run/netns/{node}", "unshare", "--uts"]
        subprocess.run([*enter, "sh", "-c", 'hostname "$0" && exec slurmd', node], check=True)


def _await_idle(nodes):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        idle = subprocess.run(
            ["sinfo", "-hN", "-t", "idle", "-o", "%N/%t"], capture_output=True, text=True
        )
        if set(idle.stdout.split()) == {f"{node}/idle" for node in nodes}:
            return
        time.sleep(0.1)
    sys.exit("".join(log.read_text() for log in _STATE.glob("*.log")))


def _serve(nodes):
    assert os.getpid() == 1, "this must run only inside the cluster's namespaces"
    addresses = {name: f"{_SUBNET}.{number}" for number, name in enumerate(["login", *nodes], 1)}
    _hide_this_machine(addresses)
    _build_network(addresses, nodes)
    _start_daemons(nodes)
    _await_idle(nodes)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the orphans.
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve(sys.argv[1:])
