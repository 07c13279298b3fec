"""Publishers and readers are stopped, killed and interrupted at each step of their calls."""

import itertools
import os
import pickle
import resource
import signal
import sys
import time

import psutil
import pytest
import torch
from support.system import eventually, held_resources
from support.weights import MIB, held_bytes, kept, make_state, pull_value, share_store

import mesh as mon
from mesh._weights import reader, replicas
from mesh._weights.journal import encode

COUNT = 20_000
VERSION_BYTES = 3 * 8 * COUNT


def at_step(step, action, call):
    """Makes the call, and does `action` after its `step`-th use of the extension.

    Only those uses change what other processes can see. Returns whether it came to the action.
    """
    steps = itertools.count(1)

    def profile(frame, event, function):
        is_native = event == "c_return" and function.__module__ == "mesh._C"
        if is_native and "_weights" in frame.f_code.co_filename and next(steps) == step:
            action()

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return next(steps) > step


def start_victim(rank, role, step):
    """Forks a process that stops itself in its call. Returns it, unless it has finished."""
    if (child := os.fork()) == 0:
        status = 1
        try:
            if role == "publisher":
                call = lambda: kept.store.publish(make_state(77, COUNT))  # noqa: E731
            else:
                call = lambda: pull_value(kept.store, COUNT)  # noqa: E731
            at_step(step, lambda: os.kill(os.getpid(), signal.SIGSTOP), call)
            status = 0
        finally:
            os._exit(status)
    status = os.waitpid(child, os.WUNTRACED)[1]
    assert os.WIFSTOPPED(status) or status == 0
    return child if os.WIFSTOPPED(status) else None


def end_victim(rank, child, number):
    os.kill(child, number)
    assert os.waitpid(child, 0)[1] == (number if number == signal.SIGKILL else 0)


def publish(rank, value, count=COUNT):
    return kept.store.publish(make_state(value, count))


def pull(rank):
    return pull_value(kept.store, COUNT, timeout=20)


@pytest.mark.parametrize("hosts", [None, [0, 1]], ids=["local", "hosts"])
@pytest.mark.parametrize("role", ["publisher", "reader"])
@pytest.mark.slow
def test_a_process_is_stopped_at_each_step_and_then_killed_or_resumed(ranks, role, hosts):
    world = ranks(2, hosts=hosts, init=False)
    share_store(world)
    world.run(lambda rank: setattr(replicas, "PATIENCE", 0.02))
    world.run(publish, 0, on=[1])  # From now on, rank 1 serves its host's weights too.
    for step in itertools.count(1):
        for ending in (signal.SIGKILL, signal.SIGCONT):
            (before,) = world.run(publish, step, on=[0])
            (victim,) = world.run(start_victim, role, step, on=[1])
            if victim is None:
                break
            # The victim's version is either there and whole, or has left no trace.
            assert set(world.run(pull, on=[1])) <= {(before, step), (before + 1, 77)}
            for value in (1, 2, 3):
                (version,) = world.run(publish, value, on=[0])
            assert version <= before + 4
            assert world.run(pull) == [(version, 3)] * 2
            world.run(end_victim, victim, ending, on=[1])
            assert set(world.run(pull, on=[1])) <= {(version, 3), (version + 1, 77)}
        if victim is None:
            break
    assert step > 8
    world.run(publish, 0, on=[0])
    limit = 2 * VERSION_BYTES + (200 << 10)  # The rest is the log.
    eventually(lambda: all(held_bytes(world.pid(rank)) < limit for rank in range(2)))


@pytest.mark.parametrize("hosts", [None, [0, 1]], ids=["local", "hosts"])
def test_ctrl_c_at_each_step_leaves_the_store_usable(ranks, hosts):
    def interrupt():
        raise KeyboardInterrupt

    def attempt(rank, role, step):
        try:
            call = (lambda: publish(rank, 77)) if role == "publisher" else (lambda: pull(rank))
            return at_step(step, interrupt, call)
        except KeyboardInterrupt:
            return True

    world = ranks(2, hosts=hosts, init=False)
    share_store(world)
    for role in ("publisher", "reader"):
        for step in itertools.count(1):
            (version,) = world.run(publish, step, on=[0])
            if world.run(attempt, role, step, on=[1]) == [False]:
                break
            assert set(world.run(pull, on=[1])) <= {(version, step), (version + 1, 77)}
        assert step > 4
    world.run(publish, 0, on=[0])
    assert held_bytes(world.pid(0)) < 2 * VERSION_BYTES + (200 << 10)


@pytest.mark.parametrize("hosts", [None, [0, 1, 2]], ids=["local", "hosts"])
def test_a_publisher_is_killed_in_the_middle_of_its_copy(ranks, hosts):
    def publish_forever(rank):
        states = [make_state(value, MIB) for value in (0, 1)]
        for version in itertools.count(1):
            kept.store.publish(states[version % 2])

    def pull_big(rank, least):
        return pull_value(kept.store, MIB, min_version=least)

    world = ranks(3, hosts=hosts and [0, 0, 1], init=False)
    share_store(world)
    world.start(publish_forever, on=[1])
    world.run(pull_big, 5, on=[0, 2])
    world.kill(1)
    (first, second) = world.run(pull_big, 1, on=[0, 2])
    assert first == second and first[0] % 2 == first[1]
    eventually(lambda: held_bytes(world.pid(0)) < 25 * MIB)
    assert world.run(publish, 0, on=[2]) == [first[0] + 1]


def test_its_own_host_goes_on_without_the_creator(ranks):
    def lose_the_creator(rank):
        with pytest.raises(mon.PeerDiedError, match=r"creator, process \d+ on 0: .* has ended"):
            pull(rank)

    def time_out(rank):
        with pytest.raises(mon.MeshTimeoutError, match=r"answer from the store's creator.*stopped"):
            kept.store.pull(make_state(0), timeout=0.1)

    world = ranks(4, hosts=[0, 0, 1, 0], init=False)
    pickled = share_store(world)
    world.run(lambda rank: kept.store.close(), on=[3])
    world.run(publish, 1, on=[0])
    world.run(pull, on=[2])
    world.stop(0)
    assert world.run(pull, on=[1]) == [(1, 1)]
    assert world.run(publish, 2, on=[1]) == [2]
    world.run(time_out, on=[2])
    world.kill(0)
    world.run(lambda rank: setattr(kept, "store", pickle.loads(pickled)), on=[3])
    assert world.run(pull, on=[1, 3]) == [(2, 2)] * 2
    world.run(lose_the_creator, on=[2])
    eventually(lambda: held_bytes(world.pid(2)) == 0)


def test_a_version_on_a_lost_host_is_named_and_the_tensors_stay(ranks):
    def fail(rank):
        state = make_state(5, COUNT)
        with pytest.raises(mon.PeerDiedError, match=r"version 1 that process \d+ on 1 .* is lost"):
            kept.store.pull(state)
        return torch.equal(state["w0"], make_state(5, COUNT)["w0"])

    world = ranks(3, hosts=[0, 1, 2], init=False)
    share_store(world)
    world.run(publish, 1, on=[1])
    world.run(pull, on=[2])
    world.kill(1)
    assert world.run(fail, on=[0]) == [True]
    assert world.run(pull, on=[2]) == [(1, 1)]  # Its host has a replica.
    world.run(publish, 2, on=[2])
    assert world.run(pull, on=[0]) == [(2, 2)]


def test_a_reader_turns_from_a_stopped_server_to_another_on_that_host(ranks):
    world = ranks(3, hosts=[0, 1, 1], init=False)
    share_store(world)
    world.run(publish, 1, on=[1])
    world.run(publish, 2, on=[2])
    world.stop(1)
    assert world.run(pull, on=[0]) == [(2, 2)]


def test_a_reader_that_loses_its_lease_returns_nothing(ranks):
    def pull_without_lease(rank):
        def lose_lease(pull, *arguments):
            pull._member.post("leave")
            os.kill(os.getpid(), signal.SIGSTOP)
            return bring(pull, *arguments)

        bring, reader._Pull._bring = reader._Pull._bring, lose_lease
        state = make_state(9, COUNT)
        with pytest.raises(mon.MeshError, match="closed"):
            kept.store.pull(state)
        reader._Pull._bring = bring
        return torch.equal(state["w0"], make_state(9, COUNT)["w0"])

    world = ranks(2, hosts=[0, 1], init=False)
    share_store(world)
    world.run(publish, 1, on=[0])
    world.run(pull, on=[1])
    world.run(publish, 2, on=[0])
    world.start(pull_without_lease, on=[1])
    eventually(lambda: psutil.Process(world.pid(1)).status() == psutil.STATUS_STOPPED)
    for value in (3, 4, 5):
        world.run(publish, value, on=[0])
    world.signal(1, signal.SIGCONT)
    assert world.results(on=[1]) == [True]
    assert world.run(pull, on=[1]) == [(5, 5)]


def test_a_wait_ends_when_no_publisher_is_left(ranks):
    def wait_in_vain(rank):
        reader._SECONDS_WITHOUT_PUBLISHER = 0.1
        with pytest.raises(mon.PeerDiedError, match=rf"version 2 .* publisher, process {pid} on"):
            kept.store.pull(make_state(0), min_version=2)
        with pytest.raises(mon.MeshTimeoutError, match="its last publisher"):
            kept.store.pull(make_state(0), min_version=2, timeout=0.3)

    world = ranks(2, init=False)
    pid = world.pid(1)
    share_store(world)
    world.run(publish, 1, on=[1])
    world.start(wait_in_vain, on=[0])
    assert world.is_busy(0, 0.3)
    world.kill(1)
    world.results(on=[0])


def test_a_torn_record_in_the_log_is_skipped():
    with mon.WeightStore() as store:
        member = store._attach(None).member
        record = encode("close", member.token)
        for version, length in enumerate(range(len(record) - 1), 1):
            member.journal.log.post(record[:length])
            assert store.publish({}) == version


def test_a_version_that_does_not_fit_is_refused_with_its_size(ranks):
    def check(rank):
        publish(rank, 1)
        for size in (1 << 42, 1 << 60):
            started = time.monotonic()
            with pytest.raises(mon.MeshError, match=rf"a version of {size} bytes .* does not fit"):
                kept.store.publish({"w": torch.zeros(1, dtype=torch.uint8).expand(size)})
            assert time.monotonic() - started < 20
        room = psutil.Process().memory_info().vms + 200 * MIB
        resource.setrlimit(resource.RLIMIT_AS, (room, -1))
        with pytest.raises(mon.MeshError, match=rf"a version of {400 * MIB} bytes .* does not fit"):
            kept.store.publish({"w": torch.zeros(1).expand(100 * MIB)})
        return pull(rank), publish(rank, 2)

    world = ranks(1, init=False)
    share_store(world)
    assert world.run(check) == [((1, 1), 2)]


def test_the_limit_of_a_cgroup_counts(ranks, tmp_path):
    def check(rank):
        from mesh._bootstrap import cgroups

        cgroups._CGROUPS, cgroups._MEMBERSHIPS = tmp_path, tmp_path / "memberships"
        with pytest.raises(mon.MeshError, match=rf"does not fit.* only {12 * MIB} bytes"):
            publish(rank, 1, MIB)
        return publish(rank, 1, MIB // 4)

    (tmp_path / "job").mkdir()
    (tmp_path / "memberships").write_text("0::/job\n")
    files = {"max": 20 * MIB, "current": 10 * MIB, "stat": f"anon 5\ninactive_file {2 * MIB}"}
    for name, text in files.items():
        (tmp_path / "job" / f"memory.{name}").write_text(f"{text}\n")
    world = ranks(1, init=False)
    share_store(world)
    assert world.run(check) == [1]


@pytest.mark.parametrize("hosts", [None, [0, 1]], ids=["local", "hosts"])
@pytest.mark.slow
def test_memory_stays_flat_over_10000_versions(ranks, hosts):
    def run_until(rank, last):
        state, version = make_state(0, 100), 0
        while version < last:
            version = kept.store.pull(state, version + 1) if rank else kept.store.publish(state)
        resources = held_resources()  # This collects the garbage too.
        return resources, sys.getallocatedblocks(), psutil.Process().memory_info().rss, held_bytes()

    world = ranks(2, hosts=hosts, init=False)
    share_store(world)
    for early, late in zip(world.run(run_until, 1000), world.run(run_until, 10_000), strict=True):
        assert all(late[0][kind] <= early[0][kind] + 2 for kind in early[0])
        assert late[1] < early[1] + 1000
        assert late[2] < early[2] + 8 * MIB  # The connections' rings are in use.
        assert late[3] < 256 << 10
