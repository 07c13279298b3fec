"""Deadlocks, stragglers and `mesh status` in jobs of several hosts."""

import ctypes
import json
import os
import re
import shutil
import signal
import socket
import struct
import sys
import threading
import time
import warnings
from contextlib import ExitStack

import psutil
import pytest
import torch
from support.system import descendants, eventually, may_unshare, run, started
from support.ucx import only_over_tcp

import mesh as mon
from mesh._runtime.status import add_other_hosts, read_rank

MIB = 1 << 20
SO_ATTACH_FILTER, BPF_RET = 26, 6
# Tests run their worlds side by side to save time.
LONGER_THAN_DETECTION = 5


def ring_of_receives(rank):
    # Frames of every kind must be counted alike at both ends, or they seem to be in flight.
    for size in (1, 5000, MIB):
        sent = mon.isend(torch.ones(size), (rank + 1) % 5)
        mon.recv(torch.empty(size), (rank - 1) % 5), sent.wait()
    mon.recv(torch.empty(1), (rank - 1) % 5)


def senders_past_the_limit(rank):
    for _ in range(3):
        mon.send(torch.empty(MIB), 1 - rank)


def receive_against_all_reduce(rank):
    mon.recv(torch.empty(1), 0) if rank == 3 else mon.all_reduce(torch.ones(1))


def any_source_against_barrier(rank):
    mon.recv(torch.empty(1)) if rank == 1 else mon.barrier()


def groups_in_opposite_order(rank):
    groups = [mon.new_group(), mon.new_group()]
    mon.all_reduce(torch.ones(1), group=groups[rank], async_op=True).wait()


def cycle_of_one_host_awaited_from_another(rank):
    mon.recv(torch.empty(1), [2, 2, 1][rank])


CYCLES = {
    ring_of_receives: ([0, 0, 1, 2, 1], ["recv"] * 5),
    senders_past_the_limit: ([0, 1], ["send"] * 2),
    receive_against_all_reduce: ([0, 0, 1, 1, 2], [*["all_reduce"] * 3, "recv", "all_reduce"]),
    any_source_against_barrier: ([0, 1, 2], ["barrier", "recv", "barrier"]),
    groups_in_opposite_order: ([0, 1], ["all_reduce"] * 2),
    cycle_of_one_host_awaited_from_another: ([0, 1, 1], ["recv"] * 3),
}


def test_every_rank_of_a_deadlock_raises_with_each_call_and_its_line(ranks):
    def body(rank, cycle):
        with pytest.raises(mon.DeadlockError) as caught:
            cycle(rank)
        mon.barrier(mon.new_group(name="afterwards"))
        return str(caught.value)

    def exits_at_the_error(rank):
        with pytest.raises(mon.DeadlockError, match=r"(?s)order:\s+rank 3 waits.*rank 4 waits"):
            mon.recv(torch.empty(1), 7 - rank)
        mon.shutdown()

    # The other hosts of this world are stopped or busy.
    partly_stopped = ranks(5, hosts=range(5))
    partly_stopped.signal(0, signal.SIGSTOP)
    partly_stopped.start(lambda rank: time.sleep(60), on=[1, 2])
    partly_stopped.start(exits_at_the_error, on=[3, 4])
    worlds = [ranks(len(h), {"MESH_BUFFER_LIMIT": "1M"}, hosts=h) for h, _ in CYCLES.values()]
    for world, cycle in zip(worlds, CYCLES, strict=True):
        world.start(body, cycle)
    for world, (cycle, (_, calls)) in zip(worlds, CYCLES.items(), strict=True):
        line = max(line for *_, line in cycle.__code__.co_lines() if line)
        for text in world.results():
            for rank, call in enumerate(calls):
                assert re.search(rf"rank {rank} waits in .*{call}\(.*_hosts.py:{line}\b", text)
    partly_stopped.results(on=[3, 4])


def test_what_can_still_end_is_no_deadlock(ranks):
    def chain_to_a_sleeper(rank):
        time.sleep(LONGER_THAN_DETECTION) if rank == 3 else mon.recv_object(rank + 1)
        return rank and mon.send_object(None, rank - 1)

    def any_source_with_one_sleeper(rank):
        if rank == 2:
            return time.sleep(LONGER_THAN_DETECTION), mon.send_object(None, 0)
        mon.recv_object(0 if rank else None)
        return rank or mon.send_object(None, 1)

    def collective_with_two_stragglers(rank):
        # Ranks 0 and 2 are partners in the second step, which neither has reached.
        time.sleep(LONGER_THAN_DETECTION * (rank % 2))
        mon.barrier()

    def cycle_with_a_request_that_has_a_timeout(rank):
        if rank == 0:
            return mon.recv_object(1)
        with pytest.raises(mon.MeshTimeoutError):
            mon.irecv(torch.empty(1), 0, timeout=LONGER_THAN_DETECTION).wait()
        mon.send_object(None, 0)

    def cycle_with_a_timeout(rank):
        if rank == 0:
            return mon.recv_object(1)
        with pytest.raises(mon.MeshTimeoutError, match=r"rank 0 waits in recv\(an object"):
            mon.recv_object(0, timeout=LONGER_THAN_DETECTION)
        mon.send_object(None, 0)

    def cycle_with_another_thread(rank):
        def rescue():
            mon.probe()
            warned.wait(40), time.sleep(0.5)
            mon.send_object(None, 1)

        warned, shown = threading.Event(), []
        warnings.showwarning = lambda text, *_: (shown.append(str(text)), warned.set())
        if rank == 0:
            threading.Thread(target=rescue).start()
        mon.recv_object(1 - rank)
        assert rank or (len(shown) == 1 and "only another thread" in shown[0])
        return rank and mon.send_object(None, 0)

    def cycle_with_a_stopped_rank(rank):
        with pytest.raises(mon.DeadlockError):
            mon.recv_object(1 - rank)

    def straggler_that_costs_no_connections(rank):
        mon.barrier(), mon.barrier()
        before = len(psutil.Process().net_connections("tcp"))
        time.sleep(3 * (rank == 5))
        mon.barrier()
        assert len(psutil.Process().net_connections("tcp")) == before

    programs = {
        straggler_that_costs_no_connections: range(8),
        chain_to_a_sleeper: [0, 1, 1, 2],
        any_source_with_one_sleeper: [0, 1, 2],
        collective_with_two_stragglers: range(4),
        cycle_with_a_request_that_has_a_timeout: [0, 1],
        cycle_with_a_timeout: [0, 1],
        cycle_with_another_thread: [0, 1],
        cycle_with_a_stopped_rank: [0, 1],
    }
    *worlds, stopped = [ranks(len(hosts), hosts=hosts) for hosts in programs.values()]
    for world, program in zip([*worlds, stopped], programs, strict=True):
        world.start(program)
    eventually(lambda: read_rank(stopped.pid(1))["waits"])
    stopped.signal(1, signal.SIGSTOP)
    for world in worlds:
        world.results()
    assert stopped.is_busy(0, 0)
    stopped.signal(1, signal.SIGCONT)
    stopped.results()


@only_over_tcp
def test_a_message_that_waits_for_its_connection_is_no_part_of_a_deadlock(ranks):
    def lose_all_calls(rank):
        (listener,) = (s for s in psutil.Process().net_connections("tcp") if s.status == "LISTEN")
        drop = ctypes.create_string_buffer(struct.pack("HBBI", BPF_RET, 0, 0, 0))
        with socket.socket(fileno=os.dup(listener.fd)) as own:
            program = struct.pack("HP", 1, ctypes.addressof(drop))
            own.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)

    def transfer(rank):
        # No frame of a large message is written before the handshake.
        mon.send(torch.empty(MIB), 4) if rank == 1 else mon.recv(torch.empty(MIB), 1)

    def cycle(rank):
        with pytest.raises(mon.DeadlockError) as caught:
            mon.recv_object(5 - rank)
        return re.findall(r"rank (\d) waits in", str(caught.value))

    world = ranks(6, hosts=[0, 0, 0, 1, 1, 1])
    world.run(lose_all_calls, on=[1, 4])
    world.start(transfer, on=[1, 4])
    assert world.run(cycle, on=[2, 3]) == [["2", "3"]] * 2


def test_warnings_and_timeouts_say_what_a_rank_of_another_host_does(ranks):
    def wait(rank, source):
        with (
            pytest.warns(RuntimeWarning, match="goes on waiting") as warned,
            pytest.raises(mon.MeshTimeoutError) as caught,
        ):
            mon.recv(torch.empty(1), source[rank], timeout=2)
        return {str(text).partition("\n")[2] for text in (warned[0].message, caught.value)}

    world = ranks(4, {"MESH_WARN_AFTER": "1.5"}, hosts=[0, 0, 1, 1])
    world.run(lambda rank: mon.broadcast(torch.ones(1), 0))
    world.signal(3, signal.SIGSTOP)
    assert world.run(wait, [2, 3], on=[0, 1]) == [
        {"  rank 2 is not waiting in mesh; its last call was broadcast"},
        {"  rank 3 does not answer: it may be stopped, or the link to its host is busy"},
    ]


def test_status_passes_over_ranks_and_hosts_that_do_not_answer(ranks):
    def seen_from(rank):
        shown, missing = add_other_hosts([read_rank(world.pid(rank))])
        assert all(entry["pid"] == world.pid(entry["rank"]) for entry in shown)
        states = {entry["rank"]: entry.get("state") or entry["reason"] for entry in shown + missing}
        return [states[rank] for rank in range(8)]

    # Seen from the last host, the first is on the way to the third and fourth.
    world = ranks(8, hosts=[0, 1, 1, 2, 2, 3, 4, 4])
    world.run(lambda rank: mon.barrier())
    assert seen_from(5) == ["running"] * 8
    world.start(lambda rank: mon.recv(torch.empty(1), 2), on=[3])
    world.run(lambda rank: mon.shutdown(), on=[6])
    world.kill(4)
    for rank in (0, 1):
        world.signal(rank, signal.SIGSTOP)
    eventually(lambda: read_rank(world.pid(3))["waits"])
    assert seen_from(7) == [
        *["host_silent", "stopped", "running", "waiting"],
        *["gone", "running", "shut_down", "running"],
    ]
    assert seen_from(0) == ["stopped", *["not_asked"] * 7]


@pytest.mark.skipif(
    not (shutil.which("nsenter") and may_unshare("--pid")),
    reason="this user may not make namespaces",
)
@pytest.mark.programs
def test_the_status_command_shows_hosts_whose_processes_it_cannot_see(script):
    program = script("""
        import os, socket, torch, mesh as mon
        socket.sethostname(os.environ["MESH_HOST_ID"])
        mon.init()
        mon.all_reduce(torch.ones(256))
        print("ready", flush=True)
        mon.recv(torch.empty(2), 2) if mon.get_rank() == 0 else input()
    """)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    env = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    isolated = ["unshare", "--pid", "--uts", "--fork", "--mount-proc", sys.executable, program]
    with ExitStack() as stack:
        never_written, _ = (stack.enter_context(end) for end in socket.socketpair())
        hosts = [
            stack.enter_context(
                started(
                    *isolated,
                    env=env | {"RANK": str(rank), "MESH_HOST_ID": name},
                    stdin=never_written,
                )
            )
            for rank, name in enumerate(["alder", "birch", "cedar"])
        ]
        assert [host.stdout.readline() for host in hosts] == ["ready\n"] * 3
        pids = [descendants(host.pid)[-1] for host in hosts]
        status = ["nsenter", "-t", pids[1], "--pid", "--mount", "--wd", sys.executable]
        status += ["-m", "mesh", "status"]
        report = json.loads(run(*status, "--json").stdout)
        os.kill(pids[2], signal.SIGSTOP)
        table = run(*status).stdout.splitlines()
    assert [(r["rank"], r["host"], r["local"], r["bytes_moved"]) for r in report["ranks"]] == [
        (0, "alder", False, 1032),
        (1, "birch", True, 1024),
        (2, "cedar", False, 1024),
    ]
    assert report["ranks"][0].keys() == report["ranks"][1].keys() and not report["missing"]
    assert re.match(r" +0 +1  alder +waiting .* recv\(2 x float32, src=2, tag=0\) at ", table[2])
    assert re.match(r" +1 +1  birch +running +1 KiB  last: all_reduce", table[3])
    assert re.match(r" +2 +-  127.0.0.1  its host does not answer", table[4])
