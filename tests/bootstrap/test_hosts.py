"""What is particular to several hosts. Most other tests run across pretended hosts too."""

import os
import shutil
from contextlib import ExitStack

import psutil
import pytest
import torch
from support.namespaces import connect, namespaces, needs_namespaces
from support.system import TORCHRUN, run, started
from support.ucx import only_over_tcp

import mesh as mon


@only_over_tcp
def test_the_local_rank_follows_the_hosts_when_no_launcher_gives_it(ranks):
    def body(rank):
        del os.environ["LOCAL_RANK"]
        mon.init()
        listening = [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        return mon.get_local_rank(), [c.laddr.ip for c in listening]

    assert ranks(4, hosts=["a", "b", "a", "a"], init=False).run(body) == [
        (local, ["127.0.0.1"]) for local in (0, 0, 1, 2)
    ]


def test_calls_on_the_cpu_are_compared_whatever_mesh_agree_says(ranks):
    def body(rank):
        data = torch.ones(1000)
        with pytest.raises(mon.MismatchError):
            mon.all_reduce(data[rank:])
        mon.all_reduce(data)
        mon.barrier()
        return data.unique().tolist()

    assert ranks(3, {"MESH_AGREE": "0"}, hosts=[0, 1, 1]).run(body) == [[3]] * 3


@pytest.fixture
def two_hosts():
    """Two network namespaces joined by a cable, as the commands that enter them."""
    with namespaces(2) as names:
        connect(names, ["cable"] * 2, ["10.77.0.1/24", "10.77.0.2/24"])
        yield [["ip", "netns", "exec", name, "env", "UCX_NET_DEVICES=cable"] for name in names]


@needs_namespaces
@pytest.mark.programs
def test_under_torchrun_a_reduction_crosses_the_cable_once_per_host(two_hosts, script):
    program = script("""
        import re, subprocess, torch, mesh as mon

        def count_received():
            # The cable's own counters would include what TCP sends twice.
            listing = subprocess.check_output(["ss", "-tinH"], text=True)
            return sum(map(int, re.findall(r"bytes_received:(\\d+)", listing)))

        mon.init()
        rank, size = mon.get_rank(), mon.get_world_size()
        data = torch.full((1 << 21,), float(rank))
        mon.send(data, (rank + 1) % size)
        assert mon.recv(data) == data[-1] == (rank - 1) % size
        mon.barrier()
        before = count_received()
        mon.barrier()
        mon.all_reduce(data)
        mon.barrier()
        sent = count_received() - before
        mon.barrier()
        print(f"{data.unique().tolist()} {sent / data.nbytes:.1f}\\n", end="")
    """)
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(
                started(
                    *host,
                    *TORCHRUN,
                    "--nnodes=2",
                    f"--node-rank={index}",
                    f"--nproc-per-node={index + 1}",
                    "--master-addr=10.77.0.1",
                    program,
                )
            )
            for index, host in enumerate(two_hosts)
        ]
        outputs = [node.communicate(timeout=100) for node in nodes]
    assert [stdout for stdout, _ in outputs] == ["[3.0] 1.0\n", "[3.0] 1.0\n" * 2], outputs


@needs_namespaces
def test_a_cut_cable_is_reported_on_both_sides(two_hosts, script):
    program = script("""
        import torch, mesh as mon
        mon.init()
        data = torch.ones(1 << 20)
        mon.all_reduce(data)
        print("ready", flush=True)
        try:
            while True:
                mon.all_reduce(data)
        except mon.PeerDiedError as error:
            print(error.rank, "network is cut" in str(error))
    """)
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500"}
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(started(*host, TORCHRUN[0], program, env=env | {"RANK": str(rank)}))
            for rank, host in enumerate(two_hosts)
        ]
        assert [node.stdout.readline() for node in nodes] == ["ready\n"] * 2
        run(*two_hosts[0], "ip", "link", "set", "cable", "down")
        outputs = [node.communicate(timeout=60) for node in nodes]
    assert [stdout for stdout, _ in outputs] == ["1 True\n", "0 True\n"], outputs
    assert [node.returncode for node in nodes] == [0, 0], outputs


@needs_namespaces
@pytest.mark.skipif(not shutil.which("tc"), reason="tc is missing")
def test_messages_on_a_slow_cable_are_no_deadlock(two_hosts, script):
    program = script("""
        import time, torch, mesh as mon
        mon.init()
        other = 1 - mon.get_rank()
        start = time.monotonic()
        # Both sends end in the sockets' buffers, and then each rank waits for the other.
        mon.send(torch.ones(6000), other)
        mon.recv(torch.empty(6000), other)
        mon.barrier()
        print(time.monotonic() - start > 4)
    """)
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500"}
    slow_down = "tc qdisc add dev cable root tbf rate 40kbit burst 2k limit 1m"
    for host in two_hosts:
        run(*host, *slow_down.split())
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(started(*host, TORCHRUN[0], program, env=env | {"RANK": str(rank)}))
            for rank, host in enumerate(two_hosts)
        ]
        outputs = [node.communicate(timeout=100) for node in nodes]
    assert [stdout for stdout, _ in outputs] == ["True\n"] * 2, outputs
