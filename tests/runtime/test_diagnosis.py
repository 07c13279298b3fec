"""Deadlocks and stragglers are named, and nothing else is mistaken for them."""

import json
import os
import signal
import sys
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from support.system import run

import mesh as mon
from mesh._runtime.status import read_rank

MIB = 1 << 20
# A deadlock is found after two periods of 1.5 s. Tests run their worlds side by side to save time.
LONGER_THAN_DETECTION = 4.5


def two_receives(rank):
    mon.recv(torch.empty(1), 1 - rank)


def receive_against_barrier(rank):
    dist.barrier() if rank else dist.recv(torch.empty(1))


def groups_in_opposite_order(rank):
    groups = [mon.new_group(), mon.new_group()]
    mon.all_reduce(torch.ones(1), group=groups[rank], async_op=True).wait()


def senders_past_the_limit(rank):
    for _ in range(3):
        mon.send(torch.empty(MIB), 1 - rank)


CYCLES = {
    two_receives: r"rank 0 waits in recv\(1 x float32, src=1.*rank 1 waits in recv\(",
    receive_against_barrier: r"rank 0 waits in recv\(.*src=any.*rank 1 waits in barrier\(\)",
    groups_in_opposite_order: r"rank 0 waits in .*all_reduce.*rank 1 waits in .*all_reduce",
    senders_past_the_limit: r"rank 0 waits in send\(.*rank 1 waits in send\(",
}


def test_every_rank_of_a_cycle_raises_with_each_call_and_its_line(ranks):
    def body(rank, cycle):
        with pytest.raises(mon.DeadlockError, match=f"(?s){CYCLES[cycle]}") as caught:
            cycle(rank)
        assert (
            f"test_diagnosis.py:{max(line for *_, line in cycle.__code__.co_lines() if line)}"
            in str(caught.value)
        )
        mon.barrier(mon.new_group(name="afterwards"))

    worlds = [ranks(2, {"MESH_BUFFER_LIMIT": "1M"}) for _ in CYCLES]
    for world, cycle in zip(worlds, CYCLES, strict=True):
        world.start(body, cycle)
    for world in worlds:
        world.results()


def test_ranks_that_wait_for_a_cycle_from_outside_raise_too(ranks):
    def body(rank):
        with pytest.raises(mon.DeadlockError, match=r"(?s)rank 1 waits.*rank 5 waits"):
            mon.recv(torch.empty(1), [3, 4, 0, 0, 2, 1][rank])

    ranks(6).run(body)


def test_what_can_still_end_is_no_deadlock(ranks):
    def chain_to_a_sleeper(rank):
        time.sleep(LONGER_THAN_DETECTION) if rank == 2 else mon.recv_object(None if rank else 1)
        return rank and mon.send_object(None, rank - 1)

    def cycle_with_a_timeout(rank):
        if rank == 0:
            return mon.recv_object(1)
        with pytest.raises(mon.MeshTimeoutError, match=r"rank 0 waits in recv\(an object"):
            mon.recv_object(0, timeout=LONGER_THAN_DETECTION)
        mon.send_object(None, 0)

    def cycle_with_another_thread(rank):
        def rescue():
            mon.probe()
            time.sleep(LONGER_THAN_DETECTION)
            mon.send_object(None, 1)

        if rank == 0:
            threading.Thread(target=rescue).start()
        with pytest.warns(RuntimeWarning, match="only another thread"):
            mon.recv_object(1 - rank)
        return rank and mon.send_object(None, 0)

    def cycle_with_a_stopped_rank(rank):
        mon.recv_object(1 - rank)

    programs = [
        chain_to_a_sleeper,
        cycle_with_a_timeout,
        cycle_with_another_thread,
        cycle_with_a_stopped_rank,
    ]
    worlds = [ranks(3), ranks(2), ranks(2), ranks(2)]
    for world, program in zip(worlds, programs, strict=True):
        world.start(program)
    time.sleep(0.6)
    worlds[3].signal(1, signal.SIGSTOP)
    for world in worlds[:3]:
        world.results()
    assert worlds[3].is_busy(0, 0)


def test_one_warning_names_a_straggler_and_the_wait_goes_on(ranks):
    def body(rank):
        mon.broadcast(torch.ones(1), 0)
        time.sleep(rank)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mon.barrier()
        return [str(warning.message) for warning in caught]

    assert ranks(2, {"MESH_WARN_AFTER": "0.3"}).run(body) == [
        [
            "mesh: rank 0 has waited for 0.3 s in barrier(), for rank 1, and goes on waiting\n"
            "  rank 1 is not waiting in mesh; its last call was broadcast"
        ],
        [],
    ]


def test_status_shows_each_rank_from_outside(ranks):
    world = ranks(3)
    pids = world.run(lambda rank: mon.all_reduce(torch.ones(256)) or os.getpid())
    world.start(lambda rank: mon.recv(torch.empty(2), 2), on=[0])
    world.signal(2, signal.SIGSTOP)
    report = json.loads(run(sys.executable, "-m", "mesh", "status", "--json").stdout)
    shown = [rank for rank in report["ranks"] if rank["pid"] in pids]
    assert [(rank["rank"], rank["pid"], rank["state"]) for rank in shown] == list(
        zip(range(3), pids, ["waiting", "running", "stopped"], strict=True)
    )
    assert len({rank["job"] for rank in shown}) == 1 and shown[1]["bytes_moved"] == 1024
    assert shown[0]["waits"][0]["for"] == [2] and shown[0]["waits"][0]["seconds"] > 0.2
    table = run(sys.executable, "-m", "mesh", "status").stdout
    rows = [next(r for r in table.splitlines() if r.split()[1] == str(pid)) for pid in pids]
    assert "recv(2 x float32, src=2, tag=0) at " in rows[0] and "1 KiB  last: all_reduce" in rows[1]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_sees_no_status(ranks):
    def look(rank):
        pid = os.getpid()
        assert read_rank(pid)["rank"] == rank
        if (child := os.fork()) == 0:
            try:
                os.setuid(12345)
                with pytest.raises(PermissionError):
                    os.readlink(f"/proc/{pid}/fd/0")
                os._exit(read_rank(pid) is not None)
            finally:
                os._exit(2)
        return os.waitpid(child, 0)[1]

    assert ranks(2).run(look) == [0, 0]


def test_calls_show_in_the_profiler(ranks):
    def body(rank):
        model = mon.distribute(torch.nn.Linear(2, 1))
        with torch.profiler.profile() as profile:
            mon.all_reduce(torch.ones(1))
            dist.barrier()
            mon.send_object(1, rank), mon.recv_object()
            model(torch.ones(2)).backward()
        return {event.name for event in profile.events()}

    expected = {"mesh.all_reduce", "mesh:barrier", "mesh.send_object", "mesh.gradient_sync"}
    assert all(names >= expected for names in ranks(2).run(body))
