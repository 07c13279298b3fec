import os
import pty
import resource
import socket
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.system import EXAMPLES, TORCHRUN, eventually, held_resources, run, started

import mesh as mon
from mesh._bench.harness import find_open_mpi
from mesh._bootstrap.placement import Placement, master_address, read_placement

LAUNCHER_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "MESH_JOB", "TORCHELASTIC")


def replace_launcher(variables):
    for name in [name for name in os.environ if name.startswith(LAUNCHER_VARIABLES)]:
        del os.environ[name]
    os.environ.update({name: str(value) for name, value in variables.items()})


def sum_of_ranks(group=None):
    total = torch.tensor(mon.get_rank())
    mon.all_reduce(total, group=group)
    return total.item()


@pytest.fixture
def environment(monkeypatch):
    return lambda text: [
        monkeypatch.setenv(*pair.replace("~", " ").split("=")) for pair in text.split()
    ]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", Placement(0, 1, 0)),
        ("RANK=~2~ WORLD_SIZE=4~ LOCAL_RANK=0", Placement(2, 4, 0)),
        (
            "RANK=1 WORLD_SIZE=8 SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_STEP_ID=0",
            Placement(1, 8, None),
        ),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=5", Placement(0, 1, 0)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=4294967290", Placement(0, 1, 0)),
        (
            "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1 SLURM_STEP_ID=0 WORLD_SIZE=8 "
            "SLURM_NNODES=2",
            Placement(5, 8, 1),
        ),
        ("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", Placement(3, 4, 1)),
        ("WORLD_SIZE=2 LOCAL_RANK=1 NODE_RANK=0", Placement(1, 2, 1)),
    ],
)
def test_the_launchers_variables(environment, variables, expected):
    environment(variables)
    assert read_placement() == expected
    assert (mon.get_rank(), mon.get_world_size()) == (expected.rank, expected.world_size)


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ("RANK=one WORLD_SIZE=2", "RANK must be a whole number"),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE must be a whole number of at least 1"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 contradicts WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=2", "LOCAL_RANK=2 contradicts WORLD_SIZE=2"),
        ("RANK=1", "RANK is set but WORLD_SIZE is not"),
        ("WORLD_SIZE=2", "WORLD_SIZE is set but RANK is not"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 WORLD_SIZE=3", "WORLD_SIZE=3 contradicts"),
        (
            "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2",
            "MASTER_ADDR is not set",
        ),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost", "MASTER_PORT is not set"),
        (
            "RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=70000",
            "MASTER_PORT=70000 is no port",
        ),
        ("MESH_BUFFER_LIMIT=lots", "MESH_BUFFER_LIMIT must be a number of bytes"),
        ("MESH_LINGER=-1", "MESH_LINGER must be a number of seconds"),
    ],
)
def test_a_bad_variable_is_named(environment, variables, text):
    environment(variables)
    with pytest.raises(ValueError, match=text):
        mon.init()
    assert not mon.is_initialized() and not dist.is_initialized()


@pytest.mark.parametrize(
    ("task", "has_terminal", "size"),
    [("bash --norc -i", True, 1), ("cat", True, 2), ("cat", False, 2)],
    ids=["the shell of srun --pty", "a program under srun --pty", "a step of that shell"],
)
def test_only_sruns_interactive_shell_is_no_rank(environment, task, has_terminal, size):
    environment("SLURM_PTY_PORT=40123 SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2")
    ours, theirs = pty.openpty()
    session = ["setsid", *["--ctty"] * has_terminal]
    command = [*session, "sh", "-c", f"HISTFILE= SLURM_TASK_PID=$$ exec {task}"]
    with (
        open(ours, "wb", buffering=0) as keyboard,
        open(theirs) as terminal,
        started(*command, stdin=terminal, stderr=terminal) as process,
    ):
        keyboard.write(b"echo ready\n")
        assert "ready" in process.stdout.readline()
        environment(f"SLURM_TASK_PID={process.pid}")
        assert read_placement().world_size == size
        environment("SLURM_PROCID=1")
        assert read_placement().world_size == 2


def test_the_master_address_comes_from_slurms_node_list(environment):
    environment("SLURM_STEP_NODELIST=gpu[03-05,09],cpu1 SLURM_JOB_ID=77 SLURM_STEP_ID=0")
    host, port = master_address()
    assert host == "gpu03" and 20000 <= port < 30000


@pytest.mark.parametrize("launcher", ["srun", "srun on two hosts", "mpich", "address", "arguments"])
def test_ranks_meet_under(ranks, launcher, tmp_path):
    def body(rank):
        port = os.environ["MASTER_PORT"]
        replace_launcher(
            {
                "srun": {
                    "SLURM_PROCID": rank,
                    "SLURM_NTASKS": 3,
                    "SLURM_LOCALID": rank,
                    "SLURM_NNODES": 1,
                    "SLURM_JOB_ID": port,
                    "SLURM_STEP_ID": 0,
                },
                "srun on two hosts": {
                    "SLURM_PROCID": rank,
                    "SLURM_NTASKS": 3,
                    "SLURM_LOCALID": rank,
                    "SLURM_NNODES": 2,
                    "SLURM_JOB_ID": port,
                    "SLURM_STEP_ID": 0,
                    "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
                    "MASTER_PORT": port,
                    "MESH_HOST_ID": rank // 2,
                },
                "mpich": {
                    "PMI_RANK": rank,
                    "PMI_SIZE": 3,
                    "MPI_LOCALRANKID": rank,
                    "MPI_LOCALNRANKS": 3,
                },
                "address": {
                    "RANK": rank,
                    "WORLD_SIZE": 3,
                    "MASTER_ADDR": "localhost",
                    "MASTER_PORT": port,
                },
                "arguments": {},
            }[launcher]
        )
        given = {"rank": rank, "world_size": 3, "store": dist.FileStore(str(tmp_path / "store"), 3)}
        mon.init(**given if launcher == "arguments" else {})
        return (
            mon.get_rank(),
            mon.get_local_rank(),
            mon.get_world_size(),
            sum_of_ranks(),
            dist.get_backend(),
        )

    assert ranks(3, init=False).run(body) == [(rank, rank, 3, 3, "mesh") for rank in range(3)]


@pytest.mark.parametrize("launcher", ["python", "torchrun", "mpirun"])
@pytest.mark.programs
def test_the_ring_runs_under(launcher):
    if launcher == "mpirun" and not find_open_mpi():
        pytest.skip("Open MPI is not installed")
    command = {
        "python": [sys.executable],
        "torchrun": [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"],
        "mpirun": [
            find_open_mpi(),
            "--allow-run-as-root",
            "--oversubscribe",
            "-n",
            2,
            sys.executable,
        ],
    }[launcher]
    size = 1 if launcher == "python" else 2
    assert run(*command, EXAMPLES / "ring.py").stdout.count(f"of {size} got") == size


@pytest.mark.parametrize(("store", "hosts"), [("local", None), ("tcp", None), ("tcp", [0, 1, 1])])
def test_50_rounds_with_a_lagging_rank_leak_nothing(ranks, store, hosts):
    def body(rank):
        if store == "tcp":
            del os.environ["MESH_JOB_ID"]
        held = []
        for round_number in range(50):
            lag = 0.01 * (rank == round_number % 3)
            time.sleep(lag)
            mon.init()
            total = torch.ones(100_000)
            mon.all_reduce(total, async_op=True).wait()
            mon.isend(total[:1], rank)
            mon.irecv(total[1:2], rank).wait()
            assert total[-1] == 3
            time.sleep(lag)
            mon.shutdown()
            mon.shutdown()
            if round_number == 4:
                held = held_resources()
        time.sleep(0.1)
        return held, held_resources()

    for early, late in ranks(3, hosts=hosts, init=False).run(body):
        assert late["mappings"] == 0 and all(late[name] <= early[name] for name in late), (
            early,
            late,
        )


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2048, reason="ulimit -Hn")
@pytest.mark.parametrize("hosts", [None, [0, 1, 1]])
def test_init_works_with_more_than_1024_files_open(ranks, hosts):
    def body(rank):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        while os.open(os.devnull, os.O_RDONLY) < 1100:
            pass
        mon.init()
        return sum_of_ranks()

    assert ranks(3, hosts=hosts, init=False).run(body) == [3] * 3


@pytest.mark.parametrize("api", ["mesh", "torch"])
def test_restarted_ranks_meet_in_the_store_that_torchrun_keeps(ranks, api):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    env = {
        "MESH_JOB_ID": "",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GROUP_WORLD_SIZE": "2",
    }

    def body(rank):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)  # Each agent has its own count.
        mon.init() if api == "mesh" else dist.init_process_group("mesh")
        return sum_of_ranks()

    def start_first(world, rank):
        keys = store.num_keys()
        world.start(body, on=[rank])
        eventually(lambda: store.num_keys() > keys)

    # The first attempt ends with only some of its ranks in init().
    world = ranks(3, env, init=False)
    start_first(world, 0)
    start_first(world, 2)
    world.close()
    # A rank that comes before rank 0 finds first that attempt's keys, and then a finished one's.
    for size, early in ((2, 1), (3, 2)):
        world = ranks(size, env, init=False)
        start_first(world, early)
        world.start(body, on=range(early))
        assert world.results() == [sum(range(size))] * size
        world.close()


def test_ranks_that_disagree_on_the_worlds_size_say_so(ranks, tmp_path):
    def body(rank):
        with pytest.raises(mon.MeshError, match="the world size differs"):
            mon.init(rank=rank, world_size=3 - rank, store=dist.FileStore(str(tmp_path / "s"), -1))

    ranks(2, init=False).run(body)


def test_start_up_names_the_ranks_that_never_came(ranks):
    def body(rank, missing):
        with pytest.raises(mon.MeshTimeoutError, match=f"{missing} never came"):
            mon.init()
        return mon.is_initialized()

    env = {"MESH_STARTUP_TIMEOUT": "0.4"}
    assert ranks(4, env, init=False).run(body, "ranks 1, 3", on=[0, 2]) == [False, False]
    assert ranks(2, env, init=False).run(body, "rank 0", on=[1]) == [False]
    assert ranks(2, env | {"MESH_JOB_ID": ""}, init=False).run(body, r"rank 0", on=[1]) == [False]


def test_ranks_with_different_tuning_refuse_each_other(ranks):
    def body(rank):
        os.environ["MESH_TUNING"] = f"stage_bytes={rank + 1}K"
        with pytest.raises(mon.MeshError, match="MESH_TUNING differs"):
            mon.init()

    ranks(2, init=False).run(body)


def test_ranks_of_different_versions_refuse_each_other(ranks):
    def body(rank):
        with (
            mock.patch("mesh._bootstrap.rendezvous.source_hash", return_value=f"version {rank}"),
            pytest.raises(mon.MeshError, match="the version of mesh differs"),
        ):
            mon.init()

    ranks(2, init=False).run(body)


def test_a_taken_port_is_named(ranks):
    def body(rank):
        with pytest.raises(mon.MeshError, match="could not listen at MASTER_ADDR"):
            mon.init()

    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"MESH_JOB_ID": "", "MASTER_PORT": str(taken.getsockname()[1])}
        ranks(2, env, init=False).run(
            body,
            on=[0],
        )


def test_init_process_group_starts_mesh_with_torchs_timeout(ranks, tmp_path):
    def body(rank):
        dist.init_process_group("mesh", f"file://{tmp_path}/store", timedelta(seconds=1), 2, rank)
        assert mon.is_initialized() and sum_of_ranks() == 1
        data = torch.full((2,), float(rank))
        (dist.send if rank == 0 else mon.recv)(data, 1 - rank)
        with pytest.raises(mon.MeshTimeoutError, match="after 1 s"):
            mon.recv(data, rank)
        dist.destroy_process_group()
        assert not mon.is_initialized()
        return data.tolist()

    assert ranks(2, init=False).run(body) == [[0, 0]] * 2


def test_init_joins_a_gloo_world_and_leaves_it_standing(ranks):
    def body(rank):
        dist.init_process_group("gloo")
        with pytest.raises(ValueError, match="contradicts torch"):
            mon.init(world_size=7)
        mon.init()
        mon.init(timeout=0)
        assert (
            dist.get_backend() == "gloo" and sum_of_ranks() == sum_of_ranks(dist.group.WORLD) == 3
        )
        on_gloo, on_mesh = dist.new_group([1, 2]), mon.new_group([0, 2])
        assert dist.get_backend(on_mesh) == "mesh" if rank != 1 else mon.get_rank(on_mesh) == -1
        if rank != 0:
            # Gloo would refuse this dtype, and would not name the mismatch.
            mon.all_reduce(torch.ones(1, dtype=torch.uint16), group=on_gloo)
            with pytest.raises(mon.MismatchError):
                mon.all_reduce(torch.ones(rank), group=on_gloo)
        mon.shutdown()
        dist.barrier()
        mon.init()
        return sum_of_ranks()

    assert ranks(3, init=False).run(body) == [3] * 3


def test_the_getters_work_before_init_and_in_loader_workers(ranks):
    def answers():
        return mon.get_rank(), mon.get_world_size(), mon.get_local_rank(), str(mon.get_device())

    def body(rank):
        before = answers()
        mon.init(device="auto")
        loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: answers())
        return {before, answers(), tuple(next(iter(loader)))}

    assert ranks(2, init=False).run(body) == [{(rank, 2, rank, "cpu")} for rank in range(2)]


def test_exit_is_quiet_with_a_daemon_thread_still_waiting(script):
    program = script("""
        import threading, time, mesh as mon
        mon.init()
        threading.Thread(target=mon.recv_object, daemon=True).start()
        time.sleep(0.05)
    """)
    assert run(sys.executable, program).stderr == ""


def test_off_linux_a_world_of_one_trains_on_gloo_without_compiling(script):
    program = script("""
        import os, sys, pytest, torch, torch.distributed as dist, torch._dynamo
        sys.platform = "darwin"
        import mesh as mon

        mon.init()
        model = mon.distribute(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with mon.join(model, optimizer):
            for batch in mon.data_loader(torch.ones(8, 2), 4):
                loss = model(batch).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                mon.all_reduce(loss.detach(), op="avg")
        mon.barrier()
        print(dist.get_backend(), mon.get_world_size(), "mesh._C" in sys.modules)
        mon.shutdown()
        os.environ.update(RANK="0", WORLD_SIZE="2")
        with pytest.raises(mon.MeshError, match="needs Linux.*Apple chip is one GPU"):
            mon.init()
    """)
    assert run(sys.executable, program).stdout == "gloo 1 False\n"
