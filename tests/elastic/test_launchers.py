"""elastic() under `mesh run`, and in actors."""

import itertools
import os
import re
import signal

import pytest
from support.actors import Runner
from support.elastic import check, die, train_elastic
from support.launchers import Launcher, free_port
from support.namespaces import needs_namespaces
from support.network import routed_network
from support.system import descendants, eventually, is_gone

import mesh as mon

# It adds up the samples of each epoch, until the file "stop" exists. Without an optimizer it starts
# seconds sooner.
SUMS = """
    import os, pathlib, time, torch, mesh as mon
    folder = pathlib.Path(__file__).parent
    mon.init()
    sums = torch.nn.Module()
    sums.register_buffer("seen", torch.zeros(12))
    loader = mon.data_loader(range(12), global_batch_size=4, shuffle=True)

    def train():
        print(f"rank {mon.get_rank()} of {mon.get_world_size()} is {os.getpid()}.")
        while True:
            for batch in loader:
                mon.all_reduce(seen := torch.bincount(batch, minlength=12))
                sums.seen += seen
                time.sleep(0.01)
            if (folder / "raise").exists() and mon.get_rank() == 0:
                raise KeyError("mine")
            mon.all_reduce(stops := torch.tensor((folder / "stop").exists()), "max")
            if stops:
                return sums.seen.tolist() == [loader.epoch] * 12

    timeout, least = float(os.getenv("TIMEOUT", "inf")), int(os.getenv("MIN_RANKS", 1))
    print("each sample once:", mon.elastic(train, sums, loader, timeout=timeout, min_ranks=least))
"""


@pytest.fixture
def launch(tmp_path, script):
    launchers, program = [], script(SUMS)

    def start(*arguments, program=program, **options):
        stem = tmp_path / f"launcher{len(launchers)}"
        launchers.append(Launcher(stem, [*arguments, program], **options))
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.close()


def pid_of(launcher, rank, size, count=1):
    launcher.await_output(f"rank {rank} of {size} is", count)
    return int(re.findall(rf"rank {rank} of {size} is (\d+)\.", launcher.stdout)[-1])


def finish(folder, *launchers):
    """Returns how many ranks have finished on each."""
    (folder / "stop").touch()
    for launcher in launchers:
        assert launcher.wait() == 0, launcher.stderr
    return [launcher.stdout.count("each sample once: True") for launcher in launchers]


def test_a_dead_rank_is_replaced_until_no_restart_is_left(launch, tmp_path):
    job = launch("-n", 2, "--max-restarts", 1)
    pid_of(job, 1, 2)
    os.kill(pid_of(job, 0, 2), signal.SIGKILL)
    os.kill(pid_of(job, 0, 2, count=2), signal.SIGKILL)
    pid_of(job, 0, 1, count=2)
    assert finish(tmp_path, job) == [1]
    assert "rank 0 was killed by SIGKILL" in job.stderr
    assert "a replacement starts (restart 1 of 1)" in job.stderr
    assert "the job goes on without it" in job.stderr


def test_outside_elastic_the_whole_job_restarts(launch, script):
    program = script(
        """
        import os, sys, time
        count, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
        print(f"{count}/{os.environ['TORCHELASTIC_MAX_RESTARTS']}")
        if count != "2":
            sys.exit(3) if rank == "1" else time.sleep(60)
        """,
        "fails.py",
    )
    where = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    nodes = [
        launch("-n", 1, *where, "--node-rank", node, "--max_restarts", 2, program=program)
        for node in (0, 1)
    ]
    too_few = launch("-n", 2, "--max-restarts", 1, program=program)
    assert [job.wait() for job in (*nodes, too_few)] == [0, 0, 3]
    assert nodes[1].stdout.split() == ["0/2", "1/2", "2/2"]
    assert too_few.stderr.count("rank 1 failed first") == 2


def test_an_error_inside_elastic_ends_the_job_without_a_restart(launch, tmp_path):
    (tmp_path / "raise").touch()
    job = launch("-n", 2, "--max-restarts", 3)
    assert job.wait() == 1
    assert job.report.startswith("rank 0 failed first")
    assert job.report.endswith("KeyError: 'mine'")
    assert job.stdout.count(" is ") == 2


@pytest.mark.slow
def test_when_all_ranks_die_the_job_restarts_or_fails(launch):
    job = launch("-n", 2, "--max-restarts", 1)
    for count in (1, 2):
        pids = [pid_of(job, rank, 2, count) for rank in range(2)]
        for number, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), pids):
            os.kill(pid, number)
    assert job.wait() == 128 + signal.SIGKILL
    assert "was the last inside elastic()" in job.report


@pytest.mark.slow
def test_a_rank_that_never_wakes_does_not_keep_the_job_from_ending(launch, tmp_path):
    job = launch("-n", 2, env={"TIMEOUT": "2"})
    pid_of(job, 0, 2)
    os.kill(stopped := pid_of(job, 1, 2), signal.SIGSTOP)
    pid_of(job, 0, 1)
    assert finish(tmp_path, job) == [1]
    assert is_gone(stopped)


@pytest.mark.slow
def test_hosts_come_and_go_with_the_same_command(launch, tmp_path):
    port = free_port()

    def host(name):
        where = ["--nnodes", "1:2", "--master-addr", "127.0.0.1", "--master-port", port]
        return launch("-n", 1, *where, env={"MESH_HOST_ID": name})

    pair = [host("a"), host("b")]
    for launcher in pair:
        launcher.await_output("of 2 is")
    first, second = sorted(pair, key=lambda launcher: launcher.stdout)
    third = host("c")  # It waits until there is room.
    first.close()
    pid_of(third, 1, 2)
    second.signal(signal.SIGTERM)
    assert second.wait() == 128 + signal.SIGTERM
    pid_of(third, 0, 1)
    assert finish(tmp_path, third) == [1]


@pytest.mark.slow
@needs_namespaces
@pytest.mark.parametrize("takes_the_address", [False, True])
def test_a_new_host_joins_after_that_of_rank_0_is_lost(launch, tmp_path, takes_the_address):
    with routed_network(3) as network:

        def host(place, master, node):
            where = ["--nnodes", "2:3", "--master-addr", network.hosts[master].address]
            return launch("-n", 2, *where, "--node-rank", node, network=network.hosts[place].name)

        first, second = host(0, 0, 0), host(1, 0, 1)
        for rank, launcher in enumerate([first, first, second, second]):
            pid_of(launcher, rank, 4)
        processes = descendants(first.pid)
        first.close()
        eventually(lambda: all(map(is_gone, processes)))
        pid_of(second, 0, 2)
        third = host(0, 0, 0) if takes_the_address else host(2, 1, 2)
        pid_of(third, 3, 4)
        assert finish(tmp_path, second, third) == [2, 2]


@pytest.mark.slow
@needs_namespaces
def test_a_job_that_began_on_one_host_grows_and_the_half_that_is_cut_off_fails(launch, tmp_path):
    with routed_network(2) as network:
        where = ["--nnodes", "1:2", "--master-addr", network.hosts[0].address]
        first = launch("-n", 1, *where, network=network.hosts[0].name)
        pid_of(first, 0, 1)
        second = launch("-n", 1, *where, network=network.hosts[1].name)
        pid_of(second, 1, 2)
        with network.unplugged(network.hosts[1]):
            pid_of(first, 0, 1, count=2)
            assert second.wait() == 1
            assert "no majority" in second.report
            assert finish(tmp_path, first) == [1]


@pytest.mark.slow
def test_a_restarted_actor_joins_when_it_is_called_again(own_procs, tmp_path):
    def train(self):
        def at(point, batch):
            if mon.get_rank() == 0 and batch == 5 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                die()
            if self.is_replacement and point == "forward":
                (tmp_path / "stop").touch()

        self.is_replacement = (tmp_path / "died").exists()
        self.outcome = train_elastic(tmp_path, 10**9, at)
        return self.outcome

    actors = own_procs(3).spawn("trainer", Runner, lambda self: mon.init(), max_restarts=1)
    with pytest.raises(mon.PeerDiedError):
        actors.run.call(train).get(60)
    joined = actors.slice(gpus=0).run.call_one(train).get(60)
    assert joined[2] == [(2, 3)]
    check(list(actors.run.call(lambda self: self.outcome).get(60).values()))


def test_spawn_returns_the_results_of_the_survivors():
    def work(rank):
        def train():
            if rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            mon.barrier()
            return mon.get_rank()

        mon.init()
        return mon.elastic(train)

    assert mon.spawn(work, nprocs=3) == [None, 0, 1]


@pytest.mark.slow
def test_too_few_ranks_end_the_job_although_one_is_only_stopped(launch):
    job = launch("-n", 2, env={"TIMEOUT": "1", "MIN_RANKS": "2"})
    os.kill(pid_of(job, 1, 2), signal.SIGSTOP)
    assert job.wait() == 1
    assert "min_ranks is 2" in job.report
