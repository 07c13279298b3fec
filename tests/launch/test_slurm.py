"""srun, sbatch, and the launchers that run inside them, on a real SLURM: `make test-slurm`."""

import os
import pty
import shlex
import sys
import time

import pytest
from support.slurm import slurm_cluster, why_unavailable
from support.system import MESH_RUN, eventually, run, started

from mesh._bench.harness import find_open_mpi

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

SUM = """
    import os, socket, sys, torch, mesh as mon
    for name in [name for name in os.environ if name.startswith(tuple(sys.argv[1:]))]:
        del os.environ[name]
    mon.init(timeout=120)
    total = torch.tensor(10 ** mon.get_rank())
    mon.all_reduce(total)
    line = f"sum {socket.gethostname()} {mon.get_rank()} {mon.get_local_rank()} {total.item()}"
    os.write(1, f"{line}\\n".encode())
"""
THREE_RANKS = ["node1 0 0 111", "node1 1 1 111", "node2 2 0 111"]
TWO_RANKS = ["node1 0 0 11", "node2 1 0 11"]


@pytest.fixture(scope="module")
def slurm():
    if reason := why_unavailable():
        pytest.skip(reason)
    with slurm_cluster(2) as cluster:
        yield cluster


@pytest.fixture
def program(script):
    return [sys.executable, str(script(SUM))]


@pytest.fixture
def batch(slurm, script, tmp_path):
    """Runs shell commands as a batch job on both nodes, and returns its output."""

    def submit(commands, *options):
        job = script(f"#!/bin/sh -e\n{commands}\n", "job.sh")
        output = tmp_path / "job.out"
        sbatch = ["sbatch", "--wait", "-N2", f"--output={output}", *options, job]
        with started(*slurm.login, *sbatch) as process:
            errors = process.communicate(timeout=200)[1]
        assert process.returncode == 0, errors + output.read_text()
        return output.read_text()

    return submit


def sums(output):
    return sorted(line.partition("sum ")[2] for line in output.splitlines() if "sum node" in line)


def test_srun_needs_no_address_or_port(slurm, program):
    srun = ["srun", "-N2", "-n3", *program]
    assert sums(run(*slurm.login, *srun, env={"MESH_SECRET": "s"}).stdout) == THREE_RANKS


def test_a_batch_script_is_no_rank_and_its_steps_are(batch, program):
    command = shlex.join(program)
    steps = f"{command}\nsrun {command}\nsrun -N1 -n2 -w node2 {command}"
    alone, on_one_node = ["node1 0 0 1"], ["node2 0 0 11", "node2 1 1 11"]
    on_both = [f"node{1 + rank // 2} {rank} {rank % 2} 1111" for rank in range(4)]
    assert sums(batch(steps, "--ntasks-per-node=2")) == sorted(alone + on_both + on_one_node)


def test_mesh_run_on_each_node_of_a_batch_job(batch, program):
    launcher = f"{shlex.join(MESH_RUN)} -n $((2 - SLURM_NODEID)) --nnodes 2"
    command = f"exec {launcher} --node-rank $SLURM_NODEID --master-addr node1 {program[1]}"
    output = batch(f"srun --ntasks-per-node=1 sh -c {shlex.quote(command)}")
    assert sums(output) == THREE_RANKS


@pytest.mark.skipif(not find_open_mpi(), reason="Open MPI is not installed")
def test_mpirun_in_a_batch_job_needs_no_address_or_port(batch, program):
    mpirun = [find_open_mpi(), "--allow-run-as-root", "--bind-to", "none", *program]
    assert sums(batch(shlex.join(mpirun), "--ntasks-per-node=1")) == TWO_RANKS


def test_the_variables_and_the_file_of_pals_are_enough(slurm, program):
    # This plugin describes the job as PALS does. The program drops all else that srun has set.
    srun = ["srun", "--mpi=cray_shasta", "-N2", "-n3", *program, "SLURM_", "PMI_"]
    assert sums(run(*slurm.login, *srun).stdout) == THREE_RANKS


def test_the_shell_of_srun_pty_is_no_rank_and_its_steps_are(slurm, program, tmp_path):
    command, output = shlex.join(program), tmp_path / "output"
    ours, theirs = pty.openpty()
    shell = ["srun", "-N2", "-n2", "--pty", "bash", "--norc", "+o", "history"]
    with (
        open(ours, "wb", buffering=0) as keyboard,
        open(theirs) as terminal,
        started(*slurm.login, *shell, stdin=terminal, stdout=terminal, stderr=terminal) as process,
    ):
        steps = f"{command}; srun --overlap {command}; srun --overlap printenv SLURM_PTY_PORT"
        typed = tmp_path / "typed"
        typed.write_text(f"({steps}) >{output} 2>&1 </dev/null; exit\n")
        # What is typed while srun sets up the terminal may be lost.
        while not output.exists() and process.poll() is None:
            keyboard.write(f". {typed}\n".encode())
            time.sleep(0.5)
        assert process.wait(200) == 0, output.read_text()
    assert sums(output.read_text()) == ["node1 0 0 1", *TWO_RANKS]


@pytest.mark.parametrize("launcher", ["srun", "mesh run"])
def test_ranks_save_after_the_schedulers_warning(slurm, script, tmp_path, launcher):
    trainer = script("""
        import os, signal, time, mesh as mon
        mon.init()
        batches = iter(mon.data_loader(range(10**4), 1, num_workers=1))
        next(batches)
        received = set()
        for number in (signal.SIGUSR1, signal.SIGTERM):
            signal.signal(number, lambda number, _: received.add(number))
        os.write(1, f"ready {os.environ['SLURM_JOB_ID']}\\n".encode())
        for number in (signal.SIGUSR1, signal.SIGTERM):
            while number not in received:
                time.sleep(0.01)
            time.sleep(0.5)
            for _ in range(5):  # This is more than the worker had prefetched.
                next(batches)
            mon.barrier()
            os.write(1, f"saved after {number.name}\\n".encode())
    """)
    command = f"{sys.executable} {trainer}"
    if launcher == "mesh run":
        flags = "-n 1 --nnodes 2 --node-rank $SLURM_NODEID --master-addr node1"
        command = f"{shlex.join(MESH_RUN)} {flags} {trainer}"
    with started(*slurm.login, "srun", "-u", "-N2", "sh", "-c", f"exec {command}") as job:
        (job_id,) = {job.stdout.readline().split()[1] for _ in range(2)}
        for name in ("SIGUSR1", "SIGTERM"):
            run(*slurm.login, "scancel", f"--signal={name}", f"{job_id}.0")
            assert [job.stdout.readline() for _ in range(2)] == [f"saved after {name}\n"] * 2
        errors = job.communicate(timeout=60)[1]
    assert job.returncode == 0, errors


def test_ranks_name_a_node_that_is_cut_off(slurm, script, tmp_path):
    survivor = script("""
        import pathlib, sys, mesh as mon
        mon.init()
        mon.barrier()
        print("ready\\n", end="", flush=True)
        try:
            mon.recv_object(1 - mon.get_rank())
        except mon.PeerDiedError as error:
            pathlib.Path(sys.argv[1], f"{mon.get_rank()} lost {error.rank}").touch()
    """)
    with started(*slurm.login, "srun", "-u", "-N2", sys.executable, survivor, tmp_path) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        slurm.set_link("node2", "down")
        try:
            eventually(lambda: {"0 lost 1", "1 lost 0"} <= set(os.listdir(tmp_path)), 60)
        finally:
            slurm.set_link("node2", "up")
        job.communicate(timeout=100)


ELASTIC = """
    import os, pathlib, sys, time, torch, mesh as mon
    folder = pathlib.Path(__file__).parent
    mon.init()
    tally = torch.nn.Module()
    tally.register_buffer("seen", torch.zeros(12))
    loader = mon.data_loader(range(12), global_batch_size=4)

    def train():
        while True:
            for batch in loader:
                mon.all_reduce(seen := torch.bincount(batch, minlength=12))
                tally.seen += seen
                if os.environ["SLURM_PROCID"] == "0" and not (folder / "died").exists():
                    (folder / "died").touch()
                    os.kill(os.getpid(), 9)
                time.sleep(0.01)
            if mon.get_world_size() == 3 and loader.epoch >= 3:
                return

    mon.elastic(train, tally, loader)
    os.write(1, f"{mon.get_world_size()} {tally.seen.tolist() == [loader.epoch] * 12}\\n".encode())
"""


def test_a_task_that_starts_its_program_again_replaces_its_rank(slurm, script):
    command = shlex.join([sys.executable, str(script(ELASTIC))])
    srun = ["srun", "-N2", "-n3", "--no-kill", "sh", "-c", f"{command} || {command}"]
    assert run(*slurm.login, *srun).stdout == "3 True\n" * 3


def test_a_further_step_joins_through_a_shared_file(batch, script, tmp_path):
    command = shlex.join([sys.executable, str(script(ELASTIC))])
    output = batch(
        f"export MESH_ELASTIC_FILE={tmp_path}/ranks\n"
        f"srun -n3 --overlap --no-kill --kill-on-bad-exit=0 {command} &\n"
        f"until test -e {tmp_path}/died; do sleep 0.1; done\n"
        f"srun -N1 -n1 --overlap -w node2 {command}\n"
        "wait",
        "-n3",
    )
    assert output.count("3 True\n") == 3, output
