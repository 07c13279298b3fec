"""The supervisor sleeps while nothing happens, and still misses no exit, signal or output."""

import os
import pty
import select
import signal
import sys
import time

import psutil
import pytest
from support.system import MESH_RUN, descendants, eventually, is_gone, run, started

IDLE = "print('ready', flush=True); __import__('time').sleep(100)"


@pytest.mark.parametrize("owner", ["run", "spawn"])
@pytest.mark.programs
def test_an_idle_supervisor_never_wakes(script, owner):
    def sleeps():
        return psutil.Process(job.pid).num_ctx_switches().voluntary

    def is_quiet():
        before = sleeps()
        time.sleep(0.5)
        return sleeps() == before

    spawning = f"import mesh as mon; mon.spawn(lambda rank: exec({IDLE!r}))"
    command = {"run": [*MESH_RUN, "-n", 1, script(IDLE)], "spawn": [sys.executable, "-c", spawning]}
    with started(*command[owner]) as job:
        assert job.stdout.readline() == "ready\n"
        eventually(is_quiet, 5)


def test_spawn_acts_on_a_signal_that_another_thread_received_and_tells_the_event_loop(script):
    program = script("""
        import asyncio, os, signal, threading, time, mesh as mon

        def interrupt():
            while not os.path.exists("ready"):
                time.sleep(0.01)
            for number in (signal.SIGUSR1, signal.SIGINT):
                signal.pthread_kill(threading.get_ident(), number)

        loop = asyncio.new_event_loop()
        loop.add_signal_handler(signal.SIGUSR1, loop.stop)
        threading.Thread(target=interrupt).start()
        try:
            mon.spawn(lambda rank: (open("ready", "w").close(), time.sleep(100)))
        except KeyboardInterrupt:
            loop.run_forever()
            loop.call_soon(os.kill, os.getpid(), signal.SIGUSR1)
            loop.run_forever()
            print("both signals reached the loop")
    """)
    result = run(sys.executable, program, cwd=program.parent, timeout=60)
    assert result.stdout == "both signals reached the loop\n"


def test_an_exit_does_not_cut_short_a_line_that_is_being_relayed(script):
    program = script("""
        import os, time
        if os.environ["RANK"] == "0":
            print("x" * (1 << 20))
        else:
            time.sleep(100)
    """)
    with started(*MESH_RUN, "-n", 2, program, env={"PYTHONUNBUFFERED": "1"}) as job:
        assert select.select([job.stdout], [], [], 60)[0]  # The launcher is now blocked in write().
        ranks = descendants(job.pid)
        for pid in ranks:
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: all(map(is_gone, ranks)))
        assert len(job.communicate(timeout=20)[0]) == (1 << 20) + 1


def test_a_prompt_without_a_newline_reaches_a_terminal(script):
    ours, theirs = pty.openpty()
    program = script("input('name? ')")
    with (
        open(ours, "rb", buffering=0) as terminal,
        open(theirs, "wb") as screen,
        started(*MESH_RUN, "-n", 1, program, stdin=-1, stdout=screen) as job,
    ):
        assert select.select([terminal], [], [], 60)[0] and terminal.read(100) == b"name? "
        assert (job.communicate("me\n", timeout=20)[1], job.returncode) == ("", 0)
