"""Deaths that are felt through other ranks, or during start-up."""

import time

import pytest
import torch
import torch.distributed as dist

import mesh as mon
from mesh._runtime.world import end_session


def culprit_of(call, *args, **options):
    with pytest.raises(mon.PeerDiedError) as caught:
        call(*args, **options)
    return caught.value.rank


def test_a_death_is_named_along_a_chain_of_waits_and_the_survivors_go_on(routed):
    def wait(rank):
        pair = mon.new_group([0, 1])
        if rank == 0:
            return culprit_of(mon.barrier, pair)
        if rank == 1:
            return culprit_of(dist.recv, torch.empty(1), 2)
        return culprit_of(mon.recv_object, rank + 1)

    def go_on(rank):
        mon.send_object(rank, (rank + 1) % 4)
        mon.all_reduce(
            total := torch.tensor(mon.recv_object((rank - 1) % 4)), group=mon.new_group(range(4))
        )
        return total.item()

    world, survivors = routed(5), range(4)
    world.start(wait, on=survivors)
    assert world.is_busy(0, 0.3)
    world.kill(4)
    assert world.results(on=survivors) == [4] * 4
    assert world.run(go_on, on=survivors) == [6] * 4


@pytest.mark.parametrize("crashed", [False, True])
def test_a_rank_that_leaves_because_of_a_death_passes_the_name_on(ranks, crashed):
    world = ranks(3)
    world.kill(2)
    world.run(lambda rank: (culprit_of(mon.recv_object, 2), end_session(crashed)), on=[1])
    assert world.run(lambda rank: culprit_of(mon.recv_object, 1), on=[0]) == [2]


def test_a_server_that_hears_of_a_death_does_not_fail_its_clients(ranks):
    def body(rank):
        if rank == 0:
            return mon.recv_object(1)
        culprit = culprit_of(mon.recv_object)
        time.sleep(0.1)
        mon.send_object(culprit, 0)

    world = ranks(3)
    world.start(body, on=[0, 1])
    assert world.is_busy(0, 0.1)
    world.kill(2)
    assert world.results(on=[0, 1]) == [2, None]


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_dies_before_init_is_named(ranks, victim):
    world = ranks(3, init=False)
    survivors = [rank for rank in range(3) if rank != victim]
    world.start(lambda rank: culprit_of(mon.init), on=survivors[:1])
    world.kill(victim)
    world.environment.note_end(victim)  # As the launcher does.
    world.start(lambda rank: culprit_of(mon.init), on=survivors[1:])
    assert world.results(on=survivors) == [victim] * 2


def test_the_launcher_tells_of_a_rank_that_left_without_init():
    def body(rank):
        return rank or culprit_of(mon.init)

    assert mon.spawn(body, nprocs=2) == [1, 1]
