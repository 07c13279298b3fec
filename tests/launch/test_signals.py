"""Signals that a launcher forwards: who gets them, and what it reports afterwards."""

import faulthandler
import multiprocessing
import os
import signal
import sys

import psutil
import pytest
from support.system import MESH_RUN, descendants, eventually, is_gone, started

import mesh as mon

TRAINER = """
    import signal, sys, time, torch, mesh as mon

    def train(rank):
        received = []
        batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
        next(batches)
        for name in sys.argv[1:]:
            signal.signal(getattr(signal, name), lambda number, _: received.append(number))
        print("ready", flush=True)
        for _ in sys.argv[1:]:
            while not received:
                time.sleep(0.01)
            time.sleep(0.1)
            for _ in range(5):  # This is more than the worker had prefetched.
                next(batches)
            print("saved after", signal.Signals(received.pop()).name, flush=True)
"""


@pytest.mark.parametrize("launcher", ["run", "spawn"])
@pytest.mark.programs
def test_ranks_keep_their_loader_workers_while_they_handle_a_signal(script, launcher):
    if launcher == "run":
        names, status = ["SIGUSR1", "SIGINT", "SIGHUP", "SIGTERM"], 0
        command = [*MESH_RUN, "-n", 1, script(TRAINER + "\n    train(0)")]
    else:
        names, status = ["SIGUSR1", "SIGTERM"], -signal.SIGTERM
        command = [sys.executable, script(TRAINER + "\n    mon.spawn(train)")]
    with started(*command, *names) as job:
        assert job.stdout.readline() == "ready\n"
        everyone = descendants(job.pid)
        for name in names:
            job.send_signal(getattr(signal, name))
            assert job.stdout.readline() == f"saved after {name}\n"
        assert (job.communicate(timeout=20)[1], job.returncode) == ("", status)
    eventually(lambda: all(map(is_gone, everyone)))


def test_a_wrapped_program_gets_the_signal_and_its_time_and_ctrl_z_stops_everything(script):
    inner = script(
        """
        import os, signal, subprocess, time
        helper = subprocess.Popen(["sleep", "100"], stdout=subprocess.DEVNULL)
        signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
        try:
            print("ready", flush=True)
            time.sleep(100)
        except ZeroDivisionError:
            time.sleep(0.3)
            print("rank", os.environ["RANK"], "saved; its helper's status:", helper.poll())
        """,
        "inner.py",
    )
    wrapper = script("""
        import os, subprocess, sys
        program = [sys.executable, sys.argv[1]]
        if os.environ["RANK"] == "0":
            os.execvp("sh", ["sh", "-c", '"$0" "$1" | cat; echo copied', *program])
        subprocess.run(program)
    """)
    with started(*MESH_RUN, "-n", 2, wrapper, inner) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        everyone = [*descendants(job.pid), job.pid]
        job.send_signal(signal.SIGTSTP)
        eventually(lambda: {psutil.Process(pid).status() for pid in everyone} == {"stopped"})
        job.send_signal(signal.SIGCONT)
        eventually(lambda: "stopped" not in {psutil.Process(pid).status() for pid in everyone})
        job.send_signal(signal.SIGTERM)
        stdout, stderr = job.communicate(timeout=20)
    eventually(lambda: all(map(is_gone, everyone)))
    saved = [f"rank {rank} saved; its helper's status: None" for rank in range(2)]
    assert sorted(stdout.splitlines()) == ["copied", *saved]
    assert job.returncode == 128 + signal.SIGTERM
    assert "received SIGTERM" in stderr and "failed first" not in stderr


def test_a_rank_that_the_forwarded_signal_ended_is_not_reported(script):
    program = script("""
        import os, signal, sys, time
        if os.environ["RANK"] == "1":
            signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), sys.exit("disk full")))
        print("ready")
        time.sleep(100)
    """)
    with started(*MESH_RUN, "-n", 2, program) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        job.send_signal(signal.SIGTERM)
        stderr = job.communicate(timeout=20)[1]
    assert job.returncode == 1 and "rank 1 failed first" in stderr


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM"])
def test_a_loaders_workers_survive_just_the_signals_that_their_rank_handles(ranks, name):
    number = getattr(signal, name)

    def start(rank):
        sys.batches = iter(mon.data_loader(range(100), 1, num_workers=1, timeout=60))
        next(sys.batches)
        signal.signal(number, lambda *_: None)
        return multiprocessing.active_children()[0].pid

    def go_on(rank):
        values = [next(sys.batches).item() for _ in range(5)]  # The worker had prefetched two.
        signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler raises for a dead worker.
        return values

    world = ranks(1)
    world.run(lambda rank: faulthandler.unregister(signal.SIGUSR1))
    (worker,) = world.run(start)
    for pid in (worker, world.pid(0)):  # A scheduler signals every process.
        os.kill(pid, number)
    assert world.run(go_on) == [[1, 2, 3, 4, 5]]
    os.kill(worker, number)
    eventually(lambda: is_gone(worker))


def test_a_rank_that_handles_sigterm_can_still_end_its_workers(ranks):
    def body(rank):
        signal.signal(signal.SIGTERM, lambda *_: None)
        batches = iter(mon.data_loader(range(100), 1, num_workers=1))
        next(batches)
        (worker,) = multiprocessing.active_children()
        worker.terminate()
        worker.join(30)
        return worker.exitcode

    assert ranks(1).run(body) == [0]
