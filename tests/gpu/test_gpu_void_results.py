"""Garbage from a collective that was cut short never passes for a result, on any rank."""

import signal
import time

import pytest
import torch
import torch.distributed as dist
from support import gpu
from support.gpu import filled, warm_up
from support.ranks import RankFailed

import mesh as mon
from mesh._runtime.world import current_session

pytestmark = gpu.available


def confirm():
    current_session("a test").engine.confirm_gpu_results()


@pytest.mark.parametrize("ends_by", ["death", "timeout"])
def test_it_does_not_reach_another_group(on_gpus, ends_by):
    def enqueue(rank):
        first, second = mon.new_group([0, 1]), mon.new_group([0, 2])
        for group in [first] * (rank != 2) + [second] * (rank != 1):
            mon.all_reduce(filled(0), group=group)
        mon.barrier()
        data = filled(1)
        gpu.sleep(30 * (rank == 1))
        if rank != 2:
            mon.all_reduce(data, group=first, timeout=1 if ends_by == "timeout" else None)
        if rank != 1:
            mon.all_reduce(data, group=second)

    def look(rank):
        with pytest.raises(mon.MeshError, match="are not valid"):
            confirm()

    world = on_gpus(3)
    world.run(enqueue)
    if ends_by == "death":
        world.kill(1)
    world.run(look, on=[0, 2])


@pytest.mark.parametrize("is_sent_late", [False, True])
def test_it_does_not_travel_in_a_message(on_gpus, is_sent_late):
    def enqueue(rank):
        group = mon.new_group([0, 1])
        if rank != 2:
            mon.all_reduce(filled(0), group=group)
        if rank != 1:
            mon.sendrecv(filled(0), 2 - rank, filled(0), 2 - rank)
        mon.barrier()
        gpu.kept = filled(1)
        gpu.sleep(30 * (rank == 1))
        if rank != 2:
            mon.all_reduce(gpu.kept, group=group)
        if rank == 0 and not is_sent_late:
            mon.isend(gpu.kept, 2)

    def look(rank):
        torch.accelerator.synchronize()
        if rank == 0:
            mon.isend(gpu.kept, 2)  # Its error tells nobody, since nobody waits for it.
        with pytest.raises(mon.MeshError, match="the results of all_reduce"):
            mon.send(gpu.kept, 2) if rank == 0 else mon.recv(filled(0), 0)

    world = on_gpus(3)
    world.run(enqueue)
    world.kill(1)
    world.run(look, on=[0 if is_sent_late else 2])


def test_a_work_reports_it_in_every_way_and_after_its_group_is_gone(on_gpus):
    def enqueue(rank):
        warm_up(rank)
        mon.all_reduce(filled(0), group=(group := mon.new_group()))
        gpu.sleep(30 * rank)
        gpu.kept = group, dist.all_reduce(filled(1), group=group, async_op=True)
        gpu.kept[1].wait()

    def look(rank):
        group, work = gpu.kept
        torch.accelerator.synchronize()
        mon.destroy_group(group)
        for report in (work.wait, work.get_future().wait):
            with pytest.raises(RuntimeError, match="are not valid"):
                report()

    world = on_gpus(2)
    world.run(enqueue)
    world.kill(1)
    world.run(look, on=[0])


def capture_in_group(rank):
    mon.all_reduce(data := filled(1), group=(group := mon.new_group()))
    gpu.kept = gpu.capture(lambda: mon.all_reduce(data, group=group)), group, data
    mon.barrier()


@pytest.mark.parametrize("route", gpu.nccl_routes())
def test_a_replay_that_ended_while_the_rank_was_stopped_is_not_confirmed(ranks, route):
    def replay(rank):
        gpu.kept[0]()
        with pytest.raises(mon.PeerDiedError, match="are not valid"):
            confirm()

    world = ranks(3, gpus=route)
    world.run(capture_in_group)
    world.start(replay, on=[0, 1])
    time.sleep(0.2)
    world.stop(1)
    world.kill(2)
    world.results(on=[0])
    world.signal(1, signal.SIGCONT)
    world.results(on=[1])


@pytest.mark.parametrize("route", gpu.nccl_routes())
def test_a_death_frees_a_replay_whose_group_is_being_destroyed(ranks, route):
    def replay_and_destroy(rank):
        gpu.kept[0]()
        mon.destroy_group(gpu.kept[1])
        return torch.accelerator.synchronize() or "freed"

    world = ranks(2, gpus=route)
    world.run(capture_in_group)
    world.start(replay_and_destroy, on=[0])
    time.sleep(0.3)
    world.kill(1)
    assert world.results(on=[0]) == ["freed"]


@gpu.simulated_only
def test_a_rank_that_cannot_tell_the_others_ends_before_they_get_garbage(ranks):
    def enqueue(rank):
        mon.all_reduce(filled(0))
        mon.barrier()
        gpu.sleep(30 * (rank == 2))
        mon.all_reduce(filled(1), timeout=0.5 if rank == 0 else None)

    def look(rank):
        if rank == 0:  # This waits for the stream, and holds the engine's lock meanwhile.
            mon.isend(filled(1), 0)
            return mon.recv(torch.empty(200), 0)
        with pytest.raises(mon.PeerDiedError, match="are not valid"):
            confirm()

    world = ranks(3, gpus="distinct")
    world.run(enqueue)
    world.start(look, on=[0, 1])
    world.results(on=[1])
    with pytest.raises(RankFailed, match="ended"):
        world.results(on=[0])


@pytest.mark.parametrize("route", gpu.nccl_routes()[:1])
def test_a_rank_that_was_stopped_keeps_the_order_of_launches(ranks, route):
    def prepare(rank):
        gpu.groups = [mon.new_group(timeout=10) for _ in range(4)]
        for group in gpu.groups:
            mon.all_reduce(filled(0), group=group, async_op=True).wait()
        mon.barrier()

    def start(rank):
        gpu.kept = []
        for group in gpu.groups:
            gpu.kept.append((data := filled(1), mon.all_reduce(data, group=group, async_op=True)))
            gpu.kept[-1][1].is_completed()
            time.sleep(0.005)

    def finish(rank):
        for _, work in gpu.kept:
            work.wait()
        confirm()
        return [data[0].item() for data, _ in gpu.kept]

    world = ranks(2, gpus=route)
    world.run(prepare)
    world.run(start, on=[0])
    world.stop(0)
    world.run(start, on=[1])
    time.sleep(1.3)
    world.signal(0, signal.SIGCONT)
    assert world.run(finish) == [[2] * 4] * 2
