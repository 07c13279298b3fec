"""Choosing UCX. `make test-ucx` also runs the other tests between hosts on it."""

import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch
from support.system import ROOT, run
from support.ucx import UCX, needs_ucx

import mesh as mon

DOCTOR = [sys.executable, "-m", "mesh", "doctor"]


def error_of_init(rank):
    with pytest.raises((mon.MeshError, ValueError)) as caught:
        mon.init()
    return str(caught.value)


@pytest.mark.skipif(not Path("/usr/include/ucp").exists(), reason="apt install libucx-dev")
def test_our_declarations_match_the_header():
    source = Path(__file__).with_name("ucp_declarations.cpp")
    run(shutil.which("c++"), "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'csrc'}", source)


@needs_ucx
@pytest.mark.skipif(not shutil.which("ss"), reason="iproute2 is missing")
def test_the_payload_does_not_take_meshs_own_socket(ranks):
    def body(rank):
        mon.all_reduce(data := torch.ones(1 << 20))
        assert data.min() == 2
        return {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    def bytes_through(port):
        fields = run("ss", "-tiH", f"sport = :{port}").stdout.split()
        return sum(
            int(f.split(":")[1]) for f in fields if f.startswith(("bytes_sent", "bytes_rec"))
        )

    ports = set.union(*ranks(2, UCX, hosts=[0, 1]).run(body))
    # Each rank listens once for mesh, and once for UCX.
    of_mesh, of_ucx = (sorted(map(bytes_through, ports))[half : half + 2] for half in (0, 2))
    assert max(of_mesh) < 10_000 and sum(of_ucx) >= 8 << 20


@needs_ucx
@pytest.mark.programs
def test_ucx_prints_nothing_when_ranks_leave_with_messages_unread(script):
    program = script("""
        import os, torch, mesh as mon
        os.environ["MESH_HOST_ID"] = os.environ["RANK"]
        mon.init()
        mon.all_reduce(torch.ones(4 << 20))
        for _ in range(20):
            mon.send(torch.ones(1), (mon.get_rank() + 1) % 4)
    """)
    assert run(sys.executable, "-m", "mesh", "run", "-n", "4", program, env=UCX).stdout == ""


@needs_ucx
@pytest.mark.programs
def test_doctor_shows_the_library_and_its_devices():
    report = run(*DOCTOR, env=UCX).stdout
    assert "UCX 1." in report and "over tcp/lo" in report


@pytest.mark.programs
def test_a_library_that_cannot_be_loaded_is_named_and_tcp_does_not_stand_in(tmp_path, script):
    (tmp_path / "libucp.so.0").touch()
    env = UCX | {"LD_LIBRARY_PATH": str(tmp_path)}
    program = script("import mesh; mesh.init()")
    for command in (DOCTOR, [sys.executable, program]):
        error = run(*command, env=env, status=1).stderr
        assert "could not load libucp.so.0" in error and "MESH_TRANSPORT=tcp" in error


@needs_ucx
def test_a_missing_device_is_named(ranks):
    world = ranks(2, UCX | {"UCX_NET_DEVICES": "missing0"}, hosts=[0, 1], init=False)
    assert all("Check UCX_TLS and UCX_NET_DEVICES" in text for text in world.run(error_of_init))


@needs_ucx
def test_ranks_must_choose_the_same_known_transport(ranks):
    def choose(rank, names):
        os.environ["MESH_TRANSPORT"] = names[rank]
        return error_of_init(rank)

    world = ranks(2, UCX, hosts=[0, 1], init=False)
    assert all("must be tcp or ucx, not 'rdma'" in text for text in world.run(choose, ["rdma"] * 2))
    assert all("MESH_TRANSPORT" in text for text in world.run(choose, ["tcp", "ucx"]))
