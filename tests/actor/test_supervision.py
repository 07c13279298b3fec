"""Stopping actors, __cleanup__, __supervise__, bootstrap functions and restarts into a world."""

import asyncio
import os
import signal

import psutil
import pytest
from support.actors import Runner, total, values
from support.system import eventually

import mesh as mon
from mesh.actor import Actor, Channel, context, current_rank, endpoint, this_host, this_proc


class Reporter(Runner):
    def __init__(self, port, name, handles=True):
        super().__init__()
        self.port, self.name, self.handles = port, name, handles

    def __cleanup__(self, exc):
        self.port.send((self.name, "cleanup", exc and str(exc)))


class Supervisor(Reporter):
    async def __supervise__(self, failure):
        self.port.send((self.name, failure.mesh_name, failure.report()))
        return self.handles


async def linger(self):
    await asyncio.sleep(100)


def take(receiver, count):
    return [receiver.recv().get(60) for _ in range(count)]


def test_stop_follows_the_earlier_calls_and_cleans_up_the_children_first(procs):
    def spawn_child(self):
        self.child = this_proc().spawn("child", Reporter, self.port, "child")

    port, receiver = Channel.open()
    where = procs.slice(hosts=0, gpus=0)
    parent, neighbour = where.spawn("parent", Reporter, port, "parent"), where.spawn("x", Runner)
    parent.run.call_one(spawn_child)
    endless = parent.run_concurrently.call_one(linger)
    earlier = parent.echo.call_one("earlier")
    parent.stop("enough").get(30)
    assert earlier.get(0) == "earlier"
    assert take(receiver, 2) == [("child", "cleanup", None), ("parent", "cleanup", None)]
    with pytest.raises(mon.ActorError, match="CancelledError"):
        endless.get(30)
    for _ in range(3):
        with pytest.raises(mon.MeshError, match=r"was stopped \(enough\)"):
            parent.echo.call_one().get(30)
    parent.stop().get(30)
    assert neighbour.echo.call_one(1).get(30) == 1


def test_an_actor_that_is_stopping_refuses_calls_and_answers_every_stop(procs, tmp_path):
    def stop_and_call_itself(self, own):
        context().actor_instance.stop("by itself")
        (tmp_path / "began").touch()
        eventually((tmp_path / "go").exists)
        with pytest.raises(mon.ActorError, match="by itself"):
            own.echo.call_one().get(30)

    actor = procs.slice(hosts=0, gpus=0).spawn("x", Member)
    unanswered = actor.keep_port.call_one()
    running = actor.run_in_thread.call_one(stop_and_call_itself, actor)
    eventually((tmp_path / "began").exists)
    stops = [actor.stop(), actor.stop()]
    (tmp_path / "go").touch()
    assert [future.get(30) for future in (running, *stops)] == [None] * 3
    with pytest.raises(mon.ActorError, match="before it had answered"):
        unanswered.get(30)


def test_stopped_actors_leave_no_descriptors_or_threads(procs):
    where = procs.slice(hosts=1, gpus=1)
    process = psutil.Process(where.spawn("x", Runner).run.call_one(lambda _: os.getpid()).get(30))
    where.spawn("first", Runner).stop().get(30)
    before = process.num_fds(), process.num_threads()
    for _ in range(20):
        actor = where.spawn("brief", Runner, max_restarts=1)
        actor.run_in_thread.call_one(lambda self: None).get(30)
        actor.stop().get(30)
    eventually(lambda: process.num_threads() <= before[1])
    eventually(lambda: process.num_fds() <= before[0])


def test_a_stopped_rank_does_not_leave_the_others_waiting(own_procs):
    actors = own_procs(2).spawn("runner", Runner, lambda self: mon.init())
    actors.slice(gpus=1).stop().get(60)
    for _ in range(2):
        with pytest.raises(mon.MeshError, match="was stopped"):
            actors.run.call(total).get(30)
    assert actors.slice(gpus=0).echo.call_one(1).get(30) == 1


def test_cleanup_runs_when_the_processes_stop_and_its_error_reaches_stop(own_procs):
    class Clumsy(Actor):
        async def __cleanup__(self, exc):
            raise ValueError("while cleaning")

    port, receiver = Channel.open()
    procs = own_procs(2)
    with pytest.raises(mon.ActorError, match="while cleaning"):
        procs.spawn("clumsy", Clumsy).stop().get(60)
    tidy = procs.spawn("tidy", Reporter, port, "tidy")
    # Another process makes this call, so the stop does not wait for it.
    procs.spawn("x", Runner).run.call(lambda _: tidy.run_concurrently.broadcast(linger)).get(30)
    tidy.echo.call().get(30)
    procs.stop().get(60)
    assert take(receiver, 2) == [("tidy", "cleanup", None)] * 2


def test_a_supervisor_hears_of_each_kind_of_failure_and_nothing_is_printed(procs, capfd):
    def start(self):
        self.procs = this_host().spawn_procs({"gpus": 2})
        self.workers = self.procs.spawn("workers", Runner)
        self.workers.initialized.get()

    port, receiver = Channel.open()
    boss = procs.slice(hosts=1, gpus=0).spawn("boss", Supervisor, port, "boss")
    boss.run.call_one(start).get(60)
    for cause, name, text in [
        (lambda s: s.procs.slice(gpus=0).spawn("bad", Runner, lambda _: 1 / 0), "bad", "ZeroDiv"),
        (lambda s: s.workers.slice(gpus=1).run.broadcast(lambda _: [][0]), "workers", "IndexError"),
        (
            lambda s: s.workers.slice(gpus=1).run.broadcast(lambda _: os._exit(7)),
            "workers",
            "rank 1: its process exited with code 7",
        ),
        (
            lambda s: s.workers.slice(gpus=0).run.broadcast(
                lambda _: context().actor_instance.abort("on purpose")
            ),
            "workers",
            "rank 0: it aborted: on purpose",
        ),
    ]:
        boss.run.call_one(lambda self, cause=cause: cause(self) and None).get(30)
        _, mesh_name, report = receiver.recv().get(30)
        assert mesh_name == name and text in report
    boss.stop().get(30)
    assert take(receiver, 1) == [("boss", "cleanup", None)] and capfd.readouterr().err == ""


def test_a_failure_that_is_not_handled_goes_to_the_next_owner(procs):
    def start_middle(self):
        self.middle = this_proc().spawn("middle", Supervisor, self.port, "middle", False)
        self.middle.run.call_one(
            lambda self: this_proc().spawn("leaf", Runner, lambda _: 1 / 0) and None
        )

    port, receiver = Channel.open()
    top = procs.slice(hosts=0, gpus=1).spawn("top", Supervisor, port, "top")
    top.run.call_one(start_middle).get(30)
    told, cleaned, passed = take(receiver, 3)
    assert [told[:2], cleaned[:2], passed[:2]] == [
        ("middle", "leaf"),
        ("middle", "cleanup"),
        ("top", "middle"),
    ]
    assert "ZeroDivisionError" in cleaned[2] and "did not handle" in passed[2]
    top.stop().get(30)


@pytest.mark.programs
def test_bootstrap_runs_before_any_actor_and_again_after_a_restart(job_hosts):
    async def bootstrap():
        await asyncio.sleep(0.1)
        os.environ["PREPARED"] = "yes"

    hosts = job_hosts.slice(hosts=0)
    with (
        hosts.spawn_procs(bootstrap=bootstrap) as good,
        hosts.spawn_procs({}, lambda: 1 / 0) as bad,
    ):
        actor = good.spawn(
            "x", Runner, lambda s: s.log.append(os.environ["PREPARED"]), max_restarts=1
        )
        for _ in range(2):
            assert actor.run.call_one(lambda self: self.log).get(60) == ["yes"]
            with pytest.raises(mon.PeerDiedError):
                actor.run.call_one(lambda self: os._exit(1)).get(30)
        with pytest.raises(mon.ActorError, match="ZeroDivisionError"):
            bad.initialized.get(60)
        with pytest.raises(mon.ActorError, match="bootstrap had raised ZeroDivisionError"):
            bad.spawn("x", Runner).echo.call_one().get(30)


class Member(Runner):
    @endpoint
    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    @endpoint(explicit_response_port=True)
    def keep_port(self, port):
        os.kept_port = port  # It outlives the actor there.


@pytest.mark.parametrize("where", ["constructor", "endpoint"])
@pytest.mark.parametrize("place", ["one host", "three hosts"])
@pytest.mark.programs
def test_a_restarted_actor_is_in_its_world_by_the_next_call(job_hosts, where, place):
    def join(self):
        mon.init()

    def rejoin_by_hand(self, restarted):
        if current_rank().rank != restarted:
            mon.shutdown()
        if current_rank().rank != restarted or where == "endpoint":
            mon.init()
        return total(self)

    is_local = place == "one host"
    procs = this_host().spawn_procs({"hosts": 3}) if is_local else job_hosts.spawn_procs()
    with procs:
        actors = procs.spawn("x", Member, join if where == "constructor" else None, max_restarts=2)
        actors.run.call(join).get(60)
        for victim, by_hand in ((1, False), (0, False), (1, True), (2, False)):
            with pytest.raises(mon.PeerDiedError):
                actors.slice(hosts=victim).die.call_one().get(30)
            if by_hand:
                assert values(actors.run.call(rejoin_by_hand, victim)) == [6] * 3
            for _ in range(2):
                assert values(actors.run.call(total)) == [6] * 3


def test_calls_right_after_a_death_form_the_world_once(own_procs):
    def generation(self):
        total(self)
        return mon._runtime.state.process.session.engine.generation

    actors = own_procs(2).spawn("x", Member, lambda self: mon.init(), max_restarts=12)
    for turn in range(12):
        with pytest.raises(mon.PeerDiedError):
            actors.slice(gpus=turn % 2).die.call_one().get(60)
        calls = [actors.run.call(generation) for _ in range(40)]
        assert len({value for call in calls for value in values(call)}) == 1


def test_a_collective_in_a_restarted_constructor_pairs_with_no_other_call(own_procs):
    actors = own_procs(2).spawn("x", Member, lambda self: (mon.init(), total(self)), max_restarts=1)
    with pytest.raises(mon.PeerDiedError):
        actors.slice(gpus=1).die.call_one().get(60)
    with pytest.raises(mon.ActorError, match="constructor"):
        actors.run.call(total).get(60)
