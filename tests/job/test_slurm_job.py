"""SlurmJob on a real SLURM, whose nodes are network namespaces: `make test-slurm`."""

import json
import os
import sys
import time

import pytest
from support.actors import DDP_EXAMPLE, check_ddp_example
from support.slurm import slurm_cluster, why_unavailable
from support.system import eventually, run, started

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

START = """
    import socket, sys, time, mesh as mon
    from mesh.actor import Actor, endpoint
    from mesh.job import SlurmJob

    class Worker(Actor):
        @endpoint
        def work(self, seconds=0):
            time.sleep(seconds)
            return socket.gethostname()
"""
RUNNING = """
    job = SlurmJob({"x": 2})
    actors = job.state().x.spawn_procs().spawn("worker", Worker)
    print(*actors.work.call().get().values(), flush=True)
"""


@pytest.fixture(scope="module")
def cluster():
    if reason := why_unavailable():
        pytest.skip(reason)
    with slurm_cluster(2) as found:
        yield found


@pytest.fixture
def slurm(cluster):
    yield cluster
    eventually(lambda: not queue(cluster), 90)


def queue(cluster):
    return run(*cluster.login, "squeue", "-h", "-o", "%T").stdout.split()


@pytest.mark.parametrize("backend", ["mon", "gloo"])
def test_the_ddp_example_matches_one_process(slurm, backend):
    check_ddp_example(run(*slurm.login, sys.executable, DDP_EXAMPLE, backend, "slurm").stdout)


def test_inside_an_allocation_it_uses_those_nodes(slurm, script, tmp_path):
    job = script(f"#!/bin/sh\n{sys.executable} {DDP_EXAMPLE} mesh slurm\n", "job.sh")
    run(*slurm.login, "sbatch", "--wait", "-N2", f"--output={tmp_path}/out", job)
    check_ddp_example((tmp_path / "out").read_text())


def test_refusals_and_waits_are_explained(slurm, script):
    program = script(f"""{START}
    for options in ({{"partition": "nowhere"}}, {{"python_exe": "/no/python"}}):
        try:
            SlurmJob({{"x": 1}}, **options).state()
        except mon.MeshError as error:
            print(repr(error))
    with SlurmJob({{"x": 1}}, slurm_args=["--hold"]) as job:
        try:
            job.state(timeout=5)
        except mon.MeshTimeoutError as error:
            print(error)
    """)
    result = run(*slurm.login, sys.executable, program)
    refused, missing, held = result.stdout.splitlines()
    assert "invalid partition" in refused and "/no/python: No such file" in missing
    assert "pending: JobHeld" in held and "pending: JobHeld" in result.stderr


def test_names_and_paths_stay_text_and_the_secret_is_not_stored(slurm, script, tmp_path):
    name = f"a'b\" $(touch {tmp_path}/hit) `touch {tmp_path}/hit`; c"
    folder = tmp_path / "100%j $(touch hit) 'x"
    program = script(f"""{START}
    import subprocess
    with SlurmJob({{"x": 1}}, job_name={name!r}, log_dir={str(folder)!r}) as job:
        job.state()
        subprocess.run(["squeue", "-h", "-o", "%j"])
        subprocess.run(["grep", "-rl", "to be kept", "/run/cluster/saved"])
    """)
    result = run(*slurm.login, sys.executable, program, env={"MESH_SECRET": "to be kept"})
    assert result.stdout == f"{name}\n" and not (tmp_path / "hit").exists()
    assert len(list(folder.glob("slurm-*.out"))) == 1


@pytest.mark.parametrize("state", ["RUNNING", "PENDING"])
def test_a_killed_script_frees_its_allocation(slurm, script, state):
    waiting = '\n    SlurmJob({"x": 2}, slurm_args=["--hold"]).apply()\n    print(flush=True)\n'
    end = "    sys.stdin.readline()\n    import os; os.kill(os.getpid(), 9)"
    program = script(START + (RUNNING if state == "RUNNING" else waiting) + end)
    theirs, ours = os.pipe()
    with started(*slurm.login, sys.executable, program, stdin=theirs) as process:
        process.stdout.readline()
        eventually(lambda: queue(slurm) == [state])
        os.close(ours), os.close(theirs)
        eventually(lambda: not queue(slurm), 30)
        eventually(lambda: "mesh._" not in run(*slurm.login, "ps", "-ef").stdout)


def test_the_status_covers_the_nodes_and_a_cut_one_raises_within_10_s(slurm, script):
    program = script(f"""{START}{RUNNING}
    try:
        actors.work.call(0).get(), actors.slice(hosts=1).work.call_one(200).get()
    except mon.PeerDiedError as error:
        print(error, flush=True)
    print(actors.slice(hosts=0).work.call_one().get())
    """)
    with started(*slurm.login, sys.executable, program) as process:
        assert process.stdout.readline() == "node1 node2\n"
        for enter in ([], ["nsenter", "--net=/run/netns/node1"]):
            status = run(*slurm.login, *enter, sys.executable, "-m", "mesh", "status", "--json")
            actors = json.loads(status.stdout)["actors"]
            assert [(a["host"], len(a["calls"])) for a in actors] == [("node1", 0), ("node2", 1)]
        slurm.set_link("node2", "down")
        try:
            cut = time.monotonic()
            assert "node2" in process.stdout.readline()
            assert time.monotonic() - cut < 10
            assert process.stdout.readline() == "node1\n"
            assert process.wait(60) == 0
        finally:
            slurm.set_link("node2", "up")
