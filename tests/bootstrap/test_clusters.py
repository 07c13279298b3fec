"""What clusters do: interfaces, launchers inside schedulers, quotas and restricted memory.

tests/launch/test_slurm.py has the cases that run on a real SLURM.
"""

import ctypes
import errno
import ipaddress
import mmap
import os
import re
import struct
from pathlib import Path

import psutil
import pytest
import torch
from support.namespaces import connect, enter_network, namespaces, needs_namespaces
from support.system import forbid_system_calls, may_unshare, needs_seccomp, shared_bytes

import mesh as mon
from mesh._bootstrap import cgroups, cores
from mesh._bootstrap.interfaces import Interface, select_interface
from mesh._bootstrap.placement import Placement, master_address, read_placement
from mesh._cli.doctor import _describe_address
from mesh._runtime.world import current_session

INTERFACES = {
    "lo": "127.0.0.1",
    "docker0": "172.17.0.1",
    "veth7": "fe80::7",
    "eth10": "10.0.10.1",
    "eth1": "10.0.1.1",
    "ib0": "10.1.0.1",
}


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("eth", "eth10"),
        ("eth1", "eth1"),
        ("ib,eth", "ib0"),
        ("hsn, eth1", "eth1"),
        ("=eth", None),
        ("=eth,ib0", "ib0"),
        ("^eth", "ib0"),
        ("^lo,docker", "eth10"),
        ("^=eth10,eth", "eth1"),
        ("^eth,ib,veth,docker", "lo"),
        ("^eth,ib,veth,docker,lo", None),
    ],
)
def test_the_syntax_of_interface_names(patterns, expected):
    known = [Interface(name, (ipaddress.ip_address(ip),)) for name, ip in INTERFACES.items()]
    assert getattr(select_interface(patterns, known), "name", None) == expected


@pytest.fixture(scope="module")
def hosts():
    """Two hosts on three networks. The link-local one has another name on each."""
    with namespaces(2) as names:
        connect(names, ["mgmt0"] * 2, ["10.77.0.1/24", "10.77.0.2/24"])
        connect(names, ["ib0"] * 2, ["10.77.1.1/24", "10.77.1.2/24"])
        connect(names, ["left", "right"], ["fe80::1/64", "fe80::2/64"])
        yield names


@needs_namespaces
@pytest.mark.parametrize(
    ("variables", "interfaces", "reason"),
    [
        ({}, ["mgmt0"] * 2, "the route to 10.77.0.1"),
        ({"NCCL_SOCKET_IFNAME": "^mgmt"}, ["ib0"] * 2, "NCCL_SOCKET_IFNAME=^mgmt"),
        ({"GLOO_SOCKET_IFNAME": "ib0", "NCCL_SOCKET_IFNAME": "mgmt"}, ["ib0"] * 2, "GLOO_SOCKET"),
        ({"GLOO_SOCKET_IFNAME": "left,right"}, ["left", "right"], "GLOO_SOCKET"),
        ({"MASTER_ADDR": "fe80::1"}, ["left", "right"], "the route to fe80::1"),
        ({"MASTER_ADDR": "fe80::1%left"}, ["left", "right"], "the route to fe80::1"),
    ],
)
def test_the_data_takes_the_chosen_interface(ranks, hosts, variables, interfaces, reason):
    def body(rank):
        enter_network(hosts[rank])
        mon.init()
        before = psutil.net_io_counters(pernic=True)
        mon.barrier()
        mon.all_reduce(data := torch.ones(1 << 18))
        mon.barrier()
        assert data.unique().tolist() == [2]
        after = psutil.net_io_counters(pernic=True)
        used = [name for name in after if after[name].bytes_recv - before[name].bytes_recv > 1e5]
        assert f"on {used[0]}, from {reason}" in _describe_address("")
        return used

    env = {"MESH_JOB_ID": "", "MASTER_ADDR": "10.77.0.1"} | variables
    assert ranks(2, env, init=False).run(body) == [[name] for name in interfaces]


@needs_namespaces
@pytest.mark.parametrize(
    ("name", "text"),
    [("hsn", "=hsn matches no interface .* lo, mgmt0, ib0"), ("lo", "=lo gives the loopback")],
)
def test_a_useless_interface_is_named(ranks, hosts, name, text):
    def body(rank):
        enter_network(hosts[rank])
        with pytest.raises(mon.MeshError, match=f"NCCL_SOCKET_IFNAME{text}"):
            mon.init()

    env = {"MESH_JOB_ID": "", "MASTER_ADDR": "10.77.0.1", "NCCL_SOCKET_IFNAME": name}
    ranks(2, env, init=False).run(body)


def test_a_job_on_one_host_ignores_the_interface(ranks):
    world = ranks(2, {"NCCL_SOCKET_IFNAME": "=none"})
    assert world.run(lambda rank: mon.get_world_size()) == [2, 2]


@pytest.mark.parametrize(
    "mpirun",
    [
        "OMPI_COMM_WORLD_RANK={} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1",
        "PMI_RANK={} PMI_SIZE=2 MPI_LOCALNRANKS=1",
    ],
)
def test_the_ranks_of_mpirun_in_a_batch_job_look_for_the_same_master(monkeypatch, mpirun):
    allocation = "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=gpu[3-4] SLURM_PROCID=0 SLURM_NTASKS=2"
    daemons_step = "SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu4 SLURM_STEP_NUM_TASKS=1"
    masters = set()
    for rank, step in enumerate(["", daemons_step]):
        for pair in f"{allocation} {step} {mpirun.format(rank)}".split():
            monkeypatch.setenv(*pair.split("="))
        assert read_placement() == Placement(rank, 2, None)
        masters.add(master_address())
    assert [host for host, _ in masters] == ["gpu3"]


def test_pals_gives_the_size_in_a_file_or_else_the_user_must(monkeypatch, tmp_path):
    variables = {"RANKID": 2, "LOCAL_RANKID": 1, "LOCAL_SIZE": 2, "APID": "c0ffee"}
    for name, value in (variables | {"APINFO": tmp_path / "apinfo"}).items():
        monkeypatch.setenv(f"PALS_{name}", str(value))
    with pytest.raises(ValueError, match="set WORLD_SIZE"):
        read_placement()
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert read_placement() == Placement(2, 3, 1)
    monkeypatch.delenv("WORLD_SIZE")
    header = struct.pack("14q", 5, 436, *[0] * 6, 12, 200, 3, 68, 300, 2).ljust(200, b"\0")
    places = struct.pack("9i", 0, 0, 1, 0, 0, 0, 1, 0, 0).ljust(100, b"\0")
    nodes = struct.pack("i64si64s", 8, b"nid8", 9, b"nid9")
    (tmp_path / "apinfo").write_bytes(header + places + nodes)
    assert read_placement() == Placement(2, 3, 1) and master_address()[0] == "nid9"


@pytest.mark.parametrize("version", [1, 2])
def test_ranks_divide_the_quota_of_their_own_pod(ranks, tmp_path, version):
    for pod, quota in (("a", 400_000), ("b", 300_000)):
        folder = tmp_path / ("cpu" if version == 1 else "") / pod
        (folder / "container").mkdir(parents=True)
        if version == 1:
            (folder / "cpu.cfs_quota_us").write_text(f"{quota}\n")
            (folder / "cpu.cfs_period_us").write_text("100000\n")
            lines = f"4:cpu,cpuacct:/{pod}/container\n3:memory:/other\n"
        else:
            (folder / "cpu.max").write_text(f"{quota} 100000\n")
            (folder / "container/cpu.max").write_text("max 100000\n")
            lines = f"0::/{pod}/container\n"
        (tmp_path / f"in-{pod}").write_text(lines)

    def body(rank):
        cgroups._CGROUPS, cgroups._MEMBERSHIPS = tmp_path, tmp_path / f"in-{'aab'[rank]}"
        os.sched_getaffinity = lambda _: set(range(64))
        mon.init()
        return cores.usable_cores(), current_session("test").cores_per_rank

    assert ranks(3, init=False).run(body) == [(4, 2), (4, 2), (3, 3)]


@needs_seccomp
def test_where_holes_cannot_be_punched_freed_memory_is_reused_and_none_is_filled_in(ranks):
    def body(rank):
        forbid_system_calls(["fallocate"], errno.EOPNOTSUPP)
        mon.init()
        kept = mon.empty(1)
        for _ in range(10):
            sparse = mon.empty(64 << 20, dtype=torch.uint8)
            sparse[5 << 20] = 1
            del sparse
            # A group's workspace must start as zeros, and takes the place of the last one.
            group = mon.new_group([0, 1])
            mon.all_reduce(total := torch.ones(1000), group=group)
            assert total.unique().tolist() == [2]
            mon.destroy_group(group)
        assert mon.empty(64 << 20, dtype=torch.uint8)[5 << 20] == 0 and kept.numel() == 1
        return shared_bytes("mesh-heap")

    assert all(0 < used < 16 << 20 for used in ranks(2, init=False).run(body))


def test_sparse_mappings_do_not_count_against_the_commit_limit(ranks):
    def body(rank):
        mon.all_reduce(mon.empty(1 << 20).fill_(1))
        mappings = re.findall(
            r"memfd:mesh.*?VmFlags:(.*?)\n", Path("/proc/self/smaps").read_text(), re.S
        )
        return len(mappings) > 2, [flags for flags in mappings if "ac" in flags.split()]

    assert ranks(2).run(body) == [(True, [])] * 2


@needs_seccomp
@pytest.mark.skipif(not may_unshare("--mount"), reason="needs a mount namespace")
def test_under_a_strict_commit_limit_memory_is_charged_at_once_or_refused(ranks, tmp_path):
    (tmp_path / "mode").write_text("2\n")

    def body(rank):
        # Only this process sees the other mode. The machine's own stays as it is.
        libc, new_mounts, bind, all_private = ctypes.CDLL(None), 0x20000, 0x1000, 0x44000
        assert libc.unshare(new_mounts) == 0 and libc.mount(b"", b"/", b"", all_private, None) == 0
        setting = b"/proc/sys/vm/overcommit_memory"
        assert libc.mount(bytes(tmp_path / "mode"), setting, b"", bind, None) == 0
        mon.init()
        untouched = mon.empty(5 << 20, dtype=torch.uint8)
        assert shared_bytes("mesh-heap") >= untouched.nbytes - mmap.PAGESIZE
        mon.all_reduce(total := torch.ones(1))
        # This is the kernel's answer at the limit.
        forbid_system_calls(["fallocate"], errno.ENOSPC)
        with pytest.raises(mon.MeshError, match="commit limit"):
            mon.empty(1000)
        return total.item()

    assert ranks(2, init=False).run(body) == [2, 2]
