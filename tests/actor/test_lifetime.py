"""Processes that die, are restarted and are stopped, and the places where scripts run."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from jupyter_client.manager import run_kernel
from support.actors import DDP_EXAMPLE, Runner, check_ddp_example, total, values
from support.system import EXAMPLES, eventually, held_resources, is_gone, run, started

import mesh as mon
from mesh.actor import proc_mesh


def pid(self):
    return os.getpid()


def test_a_death_fails_pending_and_later_calls_and_spares_the_other_slices(own_procs):
    def fork_a_worker(self):
        if os.fork() == 0:
            time.sleep(100)

    actors = own_procs(3).spawn("runner", Runner, lambda self: mon.init())
    actors.run.call(fork_a_worker).get(60)
    pids = values(actors.run.call(pid))
    pending = actors.run.call(
        lambda self: time.sleep(100) if mon.get_rank() == 1 else mon.barrier()
    )
    queued = actors.slice(gpus=1).echo.call_one()
    os.kill(pids[1], signal.SIGKILL)
    for future in (pending, queued, actors.echo.call(), actors.slice(gpus=1).echo.call_one()):
        with pytest.raises(mon.PeerDiedError, match=r"on rank 1.*killed by SIGKILL") as caught:
            future.get(10)
        assert caught.value.rank == 1
    # The second call follows the news of the failures, which would count as load for `choose`.
    for _ in range(2):
        assert values(actors.slice(gpus=slice(0, 3, 2)).run.call(pid)) == pids[::2]
    assert {actors.run.choose(pid).get(10) for _ in range(6)} == set(pids[::2])


def test_restarts_build_the_actors_again_and_can_rejoin_a_world(own_procs):
    def rejoin(self):
        mon.shutdown(), mon.init()
        mon.all_reduce(data := torch.ones(1))
        return data.item()

    procs = own_procs(2)
    weights = torch.arange(100_000.0)
    kept = procs.spawn(
        "kept", Runner, lambda self, w=weights: self.log.append(w[-1].item()), max_restarts=2
    )
    lost = procs.spawn("lost", Runner)
    expected = weights[-1].item()
    weights.zero_()
    assert values(kept.run.call(rejoin)) == [2, 2]
    for end in (lambda self: os._exit(3), lambda self: sys.exit(3)):
        with pytest.raises(mon.PeerDiedError, match="exited with code 3"):
            kept.slice(gpus=0).run.call_one(end).get(20)
        assert values(kept.run.call(lambda self: self.log)) == [[expected]] * 2
        assert values(kept.run.call(rejoin)) == [2, 2]
    with pytest.raises(mon.PeerDiedError):
        lost.run.call(lambda self: 1 / 0).get(20)
    assert values(kept.run.call(rejoin)) == [2, 2]
    for _ in range(2):
        with pytest.raises(mon.PeerDiedError):
            kept.slice(gpus=0).run.call_one(lambda self: os._exit(0)).get(20)


def test_a_failed_call_winds_down_on_a_rank_that_was_restarted_before_it_ran(own_procs, tmp_path):
    def rejoin(self):
        mon.shutdown(), mon.init()
        return total(self)

    def fail_when_told(self):
        eventually((tmp_path / "go").exists)
        raise ValueError

    procs = own_procs(2)
    kept, lost = procs.spawn("kept", Runner, max_restarts=1), procs.spawn("lost", Runner)
    # A connection that the old process has not accepted would be served by the new one.
    pids = values(kept.run.call(pid))
    for actors in (kept, lost):
        actors.slice(gpus=1).run.call_one(lambda self: time.sleep(100))
    streams = [actors.run.stream(fail_when_told) for actors in (kept, lost)]
    os.kill(pids[1], signal.SIGKILL)
    for error in (mon.PeerDiedError, mon.ActorError):
        for stream in streams:
            with pytest.raises(error):
                next(stream).get(30)
        (tmp_path / "go").touch()
    # A start-up waits until all ranks have left the failed calls.
    assert values(kept.run.call(rejoin)) == [3, 3]


def test_a_forked_child_leaves_its_parents_calls_alone(own_procs, tmp_path):
    def fork_during_a_call(self, other):
        future = other.run.call_one(lambda self: eventually((tmp_path / "go").exists) or 7)
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(mon.MeshError, match="forked child"):
                    future.get(20)
                (tmp_path / "go").touch()
                os._exit(other.echo.call_one(0).get(20))
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1], future.get(20)

    actors = own_procs(2).spawn("runner", Runner)
    assert actors.slice(gpus=0).run.call_one(fork_during_a_call, actors.slice(gpus=1)).get(60) == (
        0,
        7,
    )


def test_stop_lets_calls_finish_and_leaves_nothing(tmp_path):
    def cycle():
        procs = proc_mesh(gpus=2)
        actors = procs.spawn("runner", Runner, max_restarts=1)
        pids = values(actors.run.call(lambda self: (os.getpid(), os.getppid())))
        procs.slice(gpus=0).stop().get(30)
        assert is_gone(pids[0][0]) and not is_gone(pids[1][0])
        last = actors.slice(gpus=1).run.call_one(
            lambda self: time.sleep(0.2) or torch.ones(1 << 20)
        )
        procs.stop().get(30), procs.stop().get(30)
        assert last.get(0).sum() == 1 << 20
        assert not any(psutil.pid_exists(pid) for pair in pids for pid in pair)
        with pytest.raises(mon.PeerDiedError, match="was stopped"):
            actors.echo.call().get(20)
        with pytest.raises(mon.MeshError, match="have been stopped"):
            procs.spawn("late", Runner)

    cycle()
    before = held_resources()
    cycle()
    eventually(lambda: all(n <= before[name] for name, n in held_resources().items()))


STUCK = """
    import logging, os, subprocess, sys, time
    from mesh.actor import Actor, endpoint, proc_mesh

    class Stuck(Actor):
        @endpoint
        def start(self):
            logging.getLogger("mine").info("a log line")
            print(os.getpid(), os.getppid(), subprocess.Popen(["sleep", "100"]).pid)

        @endpoint
        def sleep(self):
            time.sleep(100)

    logging.basicConfig(level=logging.INFO)
    actors = proc_mesh(gpus=2).spawn("stuck", Stuck)
    actors.start.call().get()
    asleep = actors.sleep.call()
    print("started", flush=True)
    if sys.argv[1] != "exit":
        asleep.get()
"""


@pytest.mark.parametrize("end", ["exit", "SIGINT", "SIGKILL"])
@pytest.mark.programs
def test_no_process_outlives_the_script(script, end):
    with started(sys.executable, script(STUCK), end, env={"MESH_LINGER": "0.2"}) as process:
        pids = [int(word) for _ in range(2) for word in process.stdout.readline().split()]
        assert process.stdout.readline() == "started\n"
        if end != "exit":
            process.send_signal(getattr(signal, end))
        errors = process.communicate(timeout=30)[1]
    eventually(lambda: all(map(is_gone, pids)))
    assert errors.count("INFO:mine:a log line") == 2
    assert errors.count("Traceback") == (end == "SIGINT")
    assert end != "SIGINT" or "nobody awaited" not in errors


def test_a_process_that_cannot_start_is_reported(own_procs):
    with pytest.raises(mon.PeerDiedError):
        own_procs(2, {"PYTHONHOME": "/nowhere"}).initialized.get(30)


def test_async_with_stops_the_processes_and_env_comes_before_torch():
    def look(self):
        return os.getpid(), logging.getLogger(
            "torch.distributed"
        ).level  # torch sets this at import.

    async def main():
        async with proc_mesh(gpus=2, env={"TORCH_LOGS": "-distributed"}) as procs:
            return (await procs.spawn("runner", Runner).run.call(look)).values()

    pids, levels = zip(*asyncio.run(main()), strict=True)
    assert levels == (logging.ERROR,) * 2 and all(map(is_gone, pids))


@pytest.mark.programs
def test_a_repl_defines_actors_and_shows_their_output():
    typed = """
from mesh.actor import Actor, current_rank, endpoint, proc_mesh
class Greeter(Actor):
    @endpoint
    def greet(self):
        print("hello from", current_rank().rank)
        return current_rank().rank + 1

proc_mesh(gpus=2).spawn("greeter", Greeter).greet.call().get().values()
"""
    with started(sys.executable, "-i", stdin=subprocess.PIPE) as repl:
        printed, errors = repl.communicate(typed, timeout=60)
    assert sorted(printed.splitlines()) == ["[1, 2]", "hello from 0", "hello from 1"], errors


@pytest.mark.programs
def test_a_notebook_defines_actors_and_shows_their_output():
    cells = [
        """
from dataclasses import dataclass
from mesh.actor import Actor, current_rank, endpoint, proc_mesh
@dataclass
class Answer:
    value: int
class Greeter(Actor):
    @endpoint
    def greet(self, answer):
        print("hello", answer.value, "from", current_rank().rank)
        return Answer(answer.value + 1)
procs = await proc_mesh(gpus=2)
actors = await procs.spawn("greeter", Greeter)
""",
        "assert (await actors.greet.call(Answer(1))).values() == [Answer(2)] * 2",
        "assert actors.greet.call(Answer(5)).get().item(gpus=1) == Answer(6); await procs.stop()",
    ]
    printed = []
    with run_kernel() as kernel:
        for cell in cells:
            messages = []
            reply = kernel.execute_interactive(cell, timeout=60, output_hook=messages.append)
            assert reply["content"]["status"] == "ok", reply["content"]
            printed.append(
                sorted("".join(m["content"].get("text", "") for m in messages).splitlines())
            )
    assert printed == [[], *([f"hello {n} from {rank}" for rank in (0, 1)] for n in (1, 5))]


@pytest.mark.parametrize("backend", ["gloo", "mesh", "mon"])
@pytest.mark.programs
def test_the_ddp_example_matches_one_process(backend):
    result = run(sys.executable, DDP_EXAMPLE, backend, env={"CUDA_VISIBLE_DEVICES": ""})
    check_ddp_example(result.stdout)
    assert result.stderr == ""


@pytest.mark.programs
def test_the_learner_example_learns():
    lines = run(sys.executable, EXAMPLES / "generators_and_learner.py").stdout.splitlines()
    first, *_, last = (float(line.split()[-1]) for line in lines)
    assert first < 0.5 < 0.75 < last
