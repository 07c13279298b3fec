"""Actors on pretended hosts. `make test-jobs` runs all the tests of actors on such hosts too."""

import json
import os
import random
import signal
import socket
import struct
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from support.actors import DDP_EXAMPLE, Runner, check_ddp_example, total, values
from support.system import TORCHRUN, descendants, eventually, is_gone, run, started

import mesh as mon
from mesh.actor import current_rank
from mesh.actor._state import state
from mesh.job import ProcessJob
from mesh.spmd import SPMDActor, setup_torch_elastic_env


@pytest.fixture(scope="module")
def procs(job_hosts):
    with job_hosts.slice(hosts=slice(2)).spawn_procs({"gpus": 2}) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def actors(procs):
    return procs.spawn("runner", Runner)


def received_bytes(pid):
    """What the process's open TCP sockets have received."""
    return sum(map(int, run("sh", "-c", _SS, "sh", pid).stdout.split()))


_SS = r"""ss -HtinpO | grep "pid=$1," | grep -o 'bytes_received:[0-9]*' | cut -d: -f2"""


def test_arguments_and_results_of_all_sizes_arrive_whole_and_in_order(actors):
    draw = random.Random(0)

    def make():
        sizes = [draw.choice([0, 1, 4000, 40_000, 1 << 20]) for _ in range(draw.randrange(4))]
        return (
            [torch.randint(100, (size,), dtype=torch.int32) for size in sizes],
            draw.randbytes(draw.choice([0, 20_000])),
            np.arange(draw.choice([1, 70_000])),
        )

    for handle in (actors.slice(hosts=1, gpus=0), actors.slice(gpus=1), actors):
        sent = [make() for _ in range(25)]
        for (tensors, blob, array), future in zip(
            sent, [handle.echo.call(v) for v in sent], strict=True
        ):
            for echoed in values(future):
                assert len(echoed[0]) == len(tensors) and all(map(torch.equal, tensors, echoed[0]))
                assert echoed[1] == blob and np.array_equal(echoed[2], array)
                assert all(tensor.resize_(len(tensor) + 1) is tensor for tensor in echoed[0])


def test_an_argument_is_a_snapshot_and_moves_while_both_sides_are_busy(actors, tmp_path):
    one, data = actors.slice(hosts=0, gpus=0), torch.ones(16 << 20)
    large = one.echo.call_one(data)
    data.zero_()
    # The large reply must not wait for the end of the call behind it.
    busy = one.run.call_one(lambda self: eventually((tmp_path / "go").exists))
    assert large.get(30).eq(1).all()
    (tmp_path / "go").touch()
    busy.get(30)


def test_an_argument_for_many_actors_crosses_the_network_once_for_each_host(actors):
    pids = values(actors.run.call(lambda self: os.getpid()))
    hosts = {psutil.Process(pid).parent().ppid() for pid in pids}
    before = {pid: received_bytes(pid) for pid in [*pids, *hosts]}
    assert (
        values(actors.run.call(lambda _, t: t.sum().item(), torch.ones(1 << 20))) == [1 << 20] * 4
    )
    mebibytes = {pid: (received_bytes(pid) - old) >> 20 for pid, old in before.items()}
    assert mebibytes == dict.fromkeys(pids, 0) | dict.fromkeys(hosts, 4)


def test_actors_call_each_other_and_those_of_the_scripts_host(actors, own_procs):
    def relay(self, others, data):
        return [found.sum().item() for found in others.echo.call(data).get().values()]

    local = own_procs(2).spawn("local", Runner)
    data = torch.ones(100_000)
    first = actors.slice(hosts=0, gpus=0)
    assert first.run_in_thread.call_one(relay, actors, data).get(60) == [100_000] * 4
    assert first.run.call_one(relay, local, data).get(60) == [100_000] * 2
    assert local.slice(gpus=0).run.call_one(relay, actors, data).get(60) == [100_000] * 4


def test_prints_come_before_the_result(actors, capfd):
    for number in range(20):
        actors.run.call(lambda self, n=number: print(f"line {n}")).get(30)
        assert capfd.readouterr().out == f"line {number}\n" * 4
    actors.slice(hosts=0, gpus=0).run.call_one(lambda self: print("x" * 3_000_000)).get(30)
    out = [""]
    eventually(lambda: out.append(capfd.readouterr().out) or len("".join(out)) == 3_000_001)


def test_ddp_and_fsdp2_match_one_process(actors):
    def make(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 4)), torch.randn(5, 8)

    def train(self, kind):
        from torch.distributed.fsdp import fully_shard

        mon.init()
        model = make(0)[0]
        wrapped = (
            fully_shard(model)
            if kind == "fsdp"
            else torch.nn.parallel.DistributedDataParallel(model)
        )
        wrapped(make(mon.get_rank())[1]).square().mean().backward()
        gradient = model[0].weight.grad
        return gradient.full_tensor() if kind == "fsdp" else gradient

    model = make(0)[0]
    for rank in range(4):
        (model(make(rank)[1]).square().mean() / 4).backward()
    for kind in ("ddp", "fsdp"):
        for gradient in values(actors.run.call(train, kind)):
            torch.testing.assert_close(gradient, model[0].weight.grad)
    actors.run.call(lambda self: mon.shutdown()).get(30)


def test_a_stranger_at_a_gateway_gets_nothing_and_holds_nothing_up(procs, actors):
    gateway = actors._addresses[0].gateway
    strangers = [socket.create_connection((gateway.ip, gateway.port), 30) for _ in range(100)]
    try:
        for number, stranger in enumerate(strangers):
            stranger.send(random.Random(number).randbytes(number * 7))
        assert values(procs.spawn("new", Runner).echo.call(1)) == [1] * 4
        strangers[-1].setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 30, 0))
        with pytest.raises(ConnectionError):
            while strangers[-1].recv(100) == b"":
                strangers[-1].send(b"x")
            pytest.fail("the gateway has answered")
    finally:
        for stranger in strangers:
            stranger.close()
    for process in psutil.Process().children(recursive=True):
        assert is_gone(process.pid) or state.secret.decode() not in " ".join(process.cmdline())


@pytest.mark.programs
def test_spmd_makes_a_slice_a_world_and_runs_a_script(job_hosts, script, capfd):
    program = script("""
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(data := torch.ones(1))
        print(sys.argv[1], data.item())
        dist.destroy_process_group()
    """)
    with job_hosts.spawn_procs() as procs:
        spmd = procs.spawn("spmd", SPMDActor)
        address, port = spmd.slice(hosts=0).get_host_port.call_one(None).get(60)
        assert values(spmd.main.call(address, port, [str(program), "sum"])) == [True] * 3
        assert capfd.readouterr().out.count("sum 3.0\n") == 3
        last = procs.slice(hosts=slice(1, 3))
        setup_torch_elastic_env(last)
        assert values(last.spawn("x", Runner, lambda self: mon.init()).run.call(total)) == [3, 3]


def test_a_host_that_dies_fails_its_calls_and_the_others_go_on():
    with ProcessJob({"first": 1, "rest": 2}) as job:
        hosts = job.state(100).rest
        actors = hosts.spawn_procs().spawn("runner", Runner, max_restarts=1)
        pid = actors.slice(hosts=1).run.call_one(lambda self: os.getpid()).get(60)
        waiting = actors.run.stream(
            lambda self: time.sleep(100) if current_rank().rank else mon.init()
        )
        os.kill(psutil.Process(pid).parent().ppid(), signal.SIGKILL)
        for future in (*waiting, actors.echo.call()):
            with pytest.raises(mon.MeshError, match=r"lost with .*host 2|rank 1 ended"):
                future.get(10)
        assert actors.slice(hosts=0).echo.call_one(1).get(10) == 1
        with pytest.raises(mon.MeshError, match="Use a slice without it"):
            hosts.spawn_procs()
        eventually(lambda: is_gone(pid))
        hosts.shutdown().get(30)
        with pytest.raises(mon.PeerDiedError, match="was stopped"):
            actors.slice(hosts=0).echo.call_one().get(10)
    with pytest.raises(mon.MeshError, match="has ended"):
        hosts.slice(hosts=0).spawn_procs()


@pytest.mark.programs
def test_an_actor_supervises_and_owns_what_it_starts_on_a_jobs_hosts(job_hosts):
    class Boss(Runner):
        def __supervise__(self, failure):
            self.log.append((failure.mesh_name, failure.rank))
            return True

    def start(self, hosts):
        self.workers = hosts.spawn_procs().spawn("workers", Runner)
        return [os.getpid(), *values(self.workers.run.call(lambda _: os.getpid()))]

    with job_hosts.slice(hosts=0).spawn_procs() as procs:
        boss = procs.spawn("boss", Boss)
        own, first, second = boss.run.call_one(start, job_hosts.slice(hosts=slice(1, 3))).get(60)
        os.kill(second, signal.SIGKILL)
        eventually(lambda: boss.run.call_one(lambda self: self.log).get(30) == [("workers", 1)])
        os.kill(own, signal.SIGKILL)
        eventually(lambda: is_gone(first))


def test_a_host_that_is_stuck_does_not_hold_up_the_end(monkeypatch, capfd):
    monkeypatch.setattr("mesh._job.remote._END_SECONDS", 0.2)
    with ProcessJob({"x": 1}) as job:
        actor = job.state(100).x.spawn_procs().spawn("runner", Runner)
        pid = actor.run.call_one(lambda self: os.getpid()).get(60)
        os.kill(psutil.Process(pid).parent().ppid(), signal.SIGSTOP)
    assert "(host 0) does not answer" in capfd.readouterr().err
    eventually(lambda: is_gone(pid))


def test_a_host_with_another_version_is_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import platform\nplatform.python_version_tuple = lambda: ('3', '99', '0')"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    job = ProcessJob({"hosts": 1}, env={"PYTHONPATH": path})
    with pytest.raises(mon.MeshError, match=f"{socket.gethostname()}.*Python differs: 3.99 there"):
        job.state(100)
    assert not job.active
    with pytest.raises(ValueError, match="at least 1 host"):
        ProcessJob({"hosts": 0})


@pytest.mark.programs
def test_the_status_names_the_command_and_a_killed_script_leaves_nothing(script):
    program = script("""
        import time, mesh as mon
        from mesh.actor import Actor, endpoint
        from mesh.job import ProcessJob

        class Sleeper(Actor):
            @endpoint
            def sleep(self):
                mon.init()
                print("asleep")
                time.sleep(100)

        ProcessJob({"x": 2}).state().x.spawn_procs().spawn("sleeper", Sleeper).sleep.call().get()
    """)
    with started(sys.executable, program, "--flag") as process:
        assert [process.stdout.readline() for _ in range(2)] == ["asleep\n"] * 2
        report = json.loads(run(sys.executable, "-m", "mesh", "status", "--json").stdout)
        for kind in ("actors", "ranks"):
            ours = [row for row in report[kind] if row["command"].endswith(f"{program} --flag")]
            assert [row["rank"] for row in ours] == [0, 1]
        children = descendants(process.pid)
        process.kill()
        eventually(lambda: all(map(is_gone, children)))


@pytest.mark.programs
def test_the_scripts_classes_reach_hosts_that_cannot_read_its_folder(tmp_path, script):
    (tmp_path / "gone").mkdir()
    source = """
        import os, shutil
        from dataclasses import dataclass
        from mesh.actor import Actor, endpoint
        from mesh.job import ProcessJob

        @dataclass
        class Pair:
            first: int

        class Worker(Actor):
            @endpoint
            def double(self, pair):
                return Pair(2 * pair.first)

        hosts = ProcessJob({"x": 1}).state().x
        os.chdir(os.path.dirname(__file__))
        shutil.rmtree(os.getcwd())
        print(hosts.spawn_procs().spawn("worker", Worker).double.call_one(Pair(2)).get() == Pair(4))
    """
    assert run(sys.executable, script(source, "gone/script.py")).stdout == "True\n"


@pytest.mark.programs
def test_the_ddp_example_under_torchrun_matches_one_process():
    torchrun = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    check_ddp_example(run(*torchrun, DDP_EXAMPLE, "mon", "torchrun").stdout)
