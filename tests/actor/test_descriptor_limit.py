"""Wherever descriptors run out, the error names `ulimit -n`, and nothing waits for ever."""

import os
import resource
import signal
from contextlib import contextmanager, suppress

import pytest
from support.actors import Runner, total, values
from support.system import eventually

import mesh as mon
from mesh._bootstrap import sockets
from mesh._native import C
from mesh.actor import proc_mesh
from mesh.actor._rpc.call import Call


def make_limiter():
    """This is a local function, so that it reaches the actors by value."""

    def leave_free(self, count):
        """Takes all descriptors but `count`, or with None gives them back."""
        taken = self.__dict__.setdefault("taken", [])
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if count is None:
            resource.setrlimit(resource.RLIMIT_NOFILE, (self.limit, hard))
        else:
            self.limit = soft
            highest = max(map(int, os.listdir("/proc/self/fd")))
            resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 64, hard))
            with suppress(OSError):
                while True:
                    taken.append(os.dup(0))
        for _ in range(len(taken) if count is None else count):
            os.close(taken.pop())

    return leave_free


@contextmanager
def short_of_descriptors(free, actor=None):
    """Limits that actor's process, or else this one."""
    leave_free, holder = make_limiter(), Runner()

    def limit(count):
        actor.run.call_one(leave_free, count).get(30) if actor else leave_free(holder, count)

    limit(free)
    try:
        yield
    finally:
        limit(None)


def succeeds(action):
    try:
        action()
    except mon.MeshError as error:
        assert "ulimit -n" in str(error)
        return False
    return True


@pytest.fixture(scope="module")
def pair():
    with proc_mesh(gpus=2) as procs:
        yield procs


@pytest.fixture(scope="module")
def actors(pair):
    return pair.spawn("runner", Runner, lambda self: mon.init()).initialized.get(60)


@pytest.mark.parametrize("where", ["script", "actor"])
def test_each_step_of_a_spawn_and_a_first_call(pair, actors, where):
    limited, outcomes = actors.slice(gpus=0) if where == "actor" else None, []
    for free in range(16):
        spawned = []

        def spawn_and_call(spawned=spawned):
            spawned.append(pair.slice(gpus=0).spawn("new", Runner))
            spawned[0].echo.call_one().get(30)

        with short_of_descriptors(free, limited):
            outcomes.append(succeeds(spawn_and_call))
        # With descriptors to spare again, the actor either works or still says why it does not.
        for actor in spawned:
            succeeds(lambda actor=actor: actor.echo.call_one().get(30))
    assert not outcomes[0] and outcomes[-1]


def test_a_constructor_is_not_awaited_if_its_caller_could_not_take_the_answer():
    name = f"mesh-test-{os.getpid()}"
    server = C.RpcServer(sockets.listen(name).detach())
    client = C.RpcClient(1, lambda *reply: True, lambda *loss: None, lambda: None)
    client.send(Call("__init__", []), [name], True, 0, b"", 0, b"", None, 0)
    server.poll()
    with short_of_descriptors(0):
        client.catch_up()
    assert server.peek(True) is None and server.has_refused()


def test_a_refused_caller_can_try_again(pair, actors):
    actor = pair.slice(gpus=0).spawn("new", Runner).initialized.get(30)
    with short_of_descriptors(0, actors.slice(gpus=0)):
        assert not any(succeeds(lambda: actor.echo.call_one().get(30)) for _ in range(3))
    assert actor.echo.call_one(1).get(30) == 1


def test_ranks_that_wait_for_one_which_refused_the_call_raise(pair, actors):
    assert values(actors.run.call(total)) == [3, 3]
    fresh = pair.spawn("new", Runner).initialized.get(30)
    with short_of_descriptors(0, actors.slice(gpus=0)):
        replies = fresh.run.stream(total)
        assert not succeeds(lambda: next(replies).get(30))
    with pytest.raises(mon.ActorError, match="rank 0"):
        next(replies).get(30)
    assert values(fresh.run.call(total)) == [3, 3]


def test_each_step_of_starting_a_mesh():
    meshes, free = [], 0
    try:
        while not meshes:
            with short_of_descriptors(free):
                succeeds(lambda: meshes.append(proc_mesh(gpus=2)))
            free += 1
        assert free > 1 and succeeds(lambda: meshes[0].initialized.get(60))
    finally:
        for mesh in meshes:
            mesh.stop().get(30)


def test_a_restart_that_the_script_has_no_descriptors_for(own_procs, capsys):
    actors = own_procs(2).spawn("runner", Runner, max_restarts=1)
    pids = values(actors.run.call(lambda self: os.getpid()))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (8, hard))
    try:
        os.kill(pids[0], signal.SIGKILL)
        eventually(lambda: "stays down" in capsys.readouterr().err)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert not succeeds(lambda: actors.slice(gpus=0).echo.call_one().get(30))
    assert actors.slice(gpus=1).echo.call_one(1).get(30) == 1
