"""breakpoint() in an endpoint, at a real pseudo-terminal and through `mesh debug`."""

import os
import pty
import re
import select
import sys

import pytest
from support.system import run, started

PROGRAM = """
    from mesh.actor import Actor, current_rank, endpoint, this_host
    from mesh.job import ProcessJob

    class Worker(Actor):
        @endpoint
        def work(self):
            secret = 100 + current_rank().rank
            breakpoint()
            secret += 1
            return secret

    print("results", {procs}.spawn("worker", Worker).work.call().get().values())
"""


def read_until(terminal, pattern):
    text = ""
    while not (found := re.search(pattern, text, re.DOTALL)):
        assert select.select([terminal], [], [], 60)[0], text
        text += os.read(terminal, 1).decode()
    return found


@pytest.mark.programs
def test_actors_of_two_hosts_take_turns_at_the_terminal(script):
    program = script(PROGRAM.format(procs='ProcessJob({"x": 2}).state().x.spawn_procs()'))
    ours, theirs = pty.openpty()
    try:
        with started(sys.executable, program, stdin=theirs, stdout=theirs) as process:
            # The first is continued, and the second is stepped past the end of its endpoint.
            for last_commands in (["c"], ["n", "n"]):
                rank = int(read_until(ours, r"breakpoint in 'worker' on rank (\d).*\(Pdb\) ")[1])
                os.write(ours, b"n\n")
                read_until(ours, r"-> return secret.*\(Pdb\) ")
                os.write(ours, b"p secret * 2\n")
                assert read_until(ours, r"(\d{3})\s+\(Pdb\) ")[1] == str(2 * (101 + rank))
                os.write(ours, "".join(f"{command}\n" for command in last_commands).encode())
            read_until(ours, r"results \[101, 102\]")
            assert process.wait(60) == 0
    finally:
        os.close(ours), os.close(theirs)


@pytest.mark.programs
def test_without_a_terminal_mesh_debug_attaches(script):
    program = script(PROGRAM.format(procs="this_host().spawn_procs()"))
    commands = script("p secret + 5\nc\n", "commands")
    with open(os.devnull) as nothing, started(sys.executable, program, stdin=nothing) as process:
        assert "run `mesh debug`" in process.stderr.readline()
        with commands.open() as typed:
            assert "105" in run(sys.executable, "-m", "mesh", "debug", stdin=typed).stdout
        assert process.communicate(timeout=60)[0] == "results [101]\n"
