import json
import os
import signal
import sys

import psutil
import pytest
import torch
from support.system import MESH_RUN, eventually, is_gone, run, started

import mesh as mon
from mesh._bootstrap.cores import usable_cores

IDLE = """
    import os, signal, subprocess, sys, time
    signal.signal(signal.SIGTERM, lambda *_: (print("cleaned up"), sys.exit(5)))
    helper = subprocess.Popen(["sleep", "100"])
    print(os.getpid(), helper.pid)
    time.sleep(100)
"""


@pytest.mark.programs
def test_variables_arguments_and_thread_counts(script, monkeypatch):
    program = script("import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    lines = run(*MESH_RUN, "-n", 2, program, "-n", "--tag-output", "a b").stdout.splitlines()
    for rank, (arguments, env) in enumerate(
        sorted(map(json.loads, lines), key=lambda seen: seen[1]["RANK"])
    ):
        assert arguments == ["-n", "--tag-output", "a b"]
        assert [env[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")] == [
            str(rank)
        ] * 2 + ["2"] * 2
        assert (
            int(env["OMP_NUM_THREADS"]) == max(1, usable_cores() // 2)
            and env["MASTER_PORT"].isdigit()
        )
    output = run(
        *MESH_RUN,
        "-n",
        1,
        "-m",
        "script",
        "-m",
        "x",
        env={"OMP_NUM_THREADS": "7"},
        cwd=program.parent,
    ).stdout
    arguments, env = json.loads(output)
    assert (arguments, env["OMP_NUM_THREADS"]) == (["-m", "x"], "7")


def test_lines_stay_whole_and_can_be_tagged(script):
    program = script("""
        import os, time
        for line in range(50):
            for piece in range(4):
                os.write(1, os.environ["RANK"].encode() * 3000)
                time.sleep(0.0005)
            if line < 49:
                os.write(1, b"\\n")
    """)
    lines = run(*MESH_RUN, "-n", 3, "--tag-output", program).stdout.splitlines()
    assert sorted(lines) == [
        f"[{rank}] " + str(rank) * 12000 for rank in range(3) for _ in range(50)
    ]


@pytest.mark.programs
def test_two_jobs_run_side_by_side_and_listen_on_no_port(script):
    program = script("""
        import sys, psutil, torch, mesh as mon
        mon.init()
        total = torch.tensor(int(sys.argv[1]))
        mon.all_reduce(total)
        if mon.get_rank() == 0:
            me = psutil.Process()
            sockets = me.net_connections() + me.parent().net_connections()
            ports = [c for c in sockets if c.status == "LISTEN"]
            print(total.item(), ports, flush=True)
            input()
        mon.barrier()
    """)
    with (
        started(*MESH_RUN, "-n", 2, program, 1, stdin=-1) as first,
        started(*MESH_RUN, "-n", 2, program, 10, stdin=-1) as second,
    ):
        assert (first.stdout.readline(), second.stdout.readline()) == ("2 []\n", "20 []\n")
        assert [(job.communicate("\n")[1], job.returncode) for job in (first, second)] == [
            ("", 0)
        ] * 2


def test_the_first_failure_is_shown_last_and_stops_the_others(script):
    program = script("""
        import atexit, threading, time, torch, mesh as mon
        if mon.get_rank() == 1:
            atexit.register(time.sleep, 1.5)  # The rank that waits for this one exits first.
        mon.init()

        def wait_for_ever():
            try:
                mon.recv_object(2)
            except mon.MeshError:
                pass

        if mon.get_rank() == 1:
            threading.Thread(target=wait_for_ever).start()
            raise KeyError("the real cause")
        mon.recv(torch.empty(1)) if mon.get_rank() == 0 else time.sleep(100)
    """)
    errors = run(*MESH_RUN, "-n", 3, program, status=1).stderr
    before, report = errors.split("mesh run: rank 1 failed first: it exited with code 1")
    assert "PeerDiedError" in before and "rank 1 exited with an exception" in before
    assert report.rstrip().endswith("KeyError: 'the real cause'")


def test_a_killed_rank_is_reported_and_survivors_may_be_left_running(script):
    program = script("""
        import os, time
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), 9)
        time.sleep(1)
        print("survived")
    """)
    result = run(*MESH_RUN, "-n", 2, "--keep-going", program, status=128 + 9)
    assert (
        result.stdout == "survived\n"
        and "rank 1 failed first: it was killed by SIGKILL" in result.stderr
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_signals_reach_the_ranks_and_none_outlives_the_launcher(script, number):
    with started(*MESH_RUN, "-n", 2, script(IDLE)) as job:
        pids = [int(pid) for _ in range(2) for pid in job.stdout.readline().split()]
        job.send_signal(number)
        stdout, stderr = job.communicate(timeout=20)
    eventually(lambda: all(map(is_gone, pids)))
    assert job.returncode == {signal.SIGTERM: 5, signal.SIGINT: 130, signal.SIGKILL: -9}[number]
    assert stdout.count("cleaned up") == 2 * (number == signal.SIGTERM)
    assert ("KeyboardInterrupt" in stderr) == (number == signal.SIGINT)


def test_bad_command_lines(capsys, monkeypatch):
    from mesh._cli import main

    for arguments, text in [
        ("-n 0 x.py", "at least 1"),
        ("-n 2", "name a script"),
        ("-n 2 none.py", "no file 'none.py'"),
        ("x.py", "-n"),
        ("-n 1 --nnodes 2 -m x", "needs --master-addr"),
        ("-n 1 --nnodes 1:x -m x", "whole number"),
        ("-n 1 --nnodes 3:2 -m x", "3 is more than 2"),
        ("-n 1 --max-restarts x -m x", "whole number"),
        ("-n 1 --nnodes 2 --node-rank 2 -m x", "from 0 to 1"),
        ("-n 1 --master-port 70000 -m x", "from 1 to 65535"),
        ("-n 1 --master-addr a..b -m x", "no host name"),
        ("-n 1 --master-addr a:80 -m x", "give the port with --master-port"),
        ("-n 1 --node-rank 1 -m x", "needs --nnodes"),
    ]:
        monkeypatch.setattr(sys, "argv", ["mesh", "run", *arguments.split()])
        with pytest.raises(SystemExit, match="2"):
            main()
        assert text in capsys.readouterr().err


def test_spawn_works_from_a_script_without_a_main_guard(script):
    program = script("""
        import os, torch, mesh as mon
        OFFSET = 10

        def work(rank, scale):
            mon.init()
            total = torch.tensor(rank * scale + OFFSET)
            mon.all_reduce(total)
            print("from rank", rank)
            return total, os.environ["COLOUR"]

        print(mon.spawn(work, (100,), 2, env={"COLOUR": "red"}))
    """)
    lines = run(sys.executable, program).stdout.splitlines()
    assert sorted(lines) == [str([(torch.tensor(120), "red")] * 2), "from rank 0", "from rank 1"]


def test_spawn_raises_the_exception_that_came_first():
    class Custom(Exception):
        pass

    def work(rank):
        mon.init()
        if rank == 1:
            raise Custom("the cause")
        mon.barrier()

    with pytest.raises(Custom, match="the cause") as caught:
        mon.spawn(work, nprocs=2)
    assert "on rank 1" in str(caught.value.__cause__) and "in work" in str(caught.value.__cause__)
    assert not [
        child
        for child in psutil.Process().children()
        if "mesh._launch" in " ".join(child.cmdline())
    ]


def test_spawn_reports_what_cannot_be_returned():
    with pytest.raises(mon.PeerDiedError, match="rank 0 was killed by SIGKILL"):
        mon.spawn(lambda rank: os.kill(os.getpid(), 9))
    with pytest.raises(TypeError, match="result of rank 0 cannot be pickled"):
        mon.spawn(lambda rank: (n for n in ()))


def test_spawn_works_in_a_notebook_cell():
    manager = pytest.importorskip("jupyter_client.manager")
    kernel, client = manager.start_new_kernel(startup_timeout=60)
    printed = []
    cell = (
        "import mesh as mon\n"
        "def work(rank):\n"
        "    mon.init(); box = [None] * 2; mon.all_gather_object(box, rank)\n"
        "    print('hello'); return box\n"
        "print(mon.spawn(work, nprocs=2))"
    )
    try:
        reply = client.execute_interactive(
            cell, timeout=90, output_hook=lambda m: printed.append(m["content"].get("text", ""))
        )
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    assert "".join(printed) == "hello\nhello\n[[0, 1], [0, 1]]\n"
