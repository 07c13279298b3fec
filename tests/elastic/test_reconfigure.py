"""torch's own interface for new members. `make test-newest` runs this on a torch that has it."""

import json
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import mesh as mon

pytestmark = pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="needs torch 2.14")


def start(rank):
    # No process waits for another yet, so each may have a store of its own.
    options = {"rank": rank, "world_size": 4, "enable_reconfigure": True}
    dist.init_process_group("mesh", store=dist.HashStore(), **options)
    assert dist._supports_reconfigure()
    with pytest.raises(mon.MeshError, match="reconfigure it first"):
        dist.all_reduce(torch.ones(1))


def reconfigure(world, members, uuid, kind=list):
    def body(rank, handles):
        dist._reconfigure(uuid, kind(handles)).wait()
        ours, theirs = torch.tensor(10**rank), torch.tensor(10**rank)
        dist.all_reduce(theirs)
        mon.all_reduce(ours)
        assert (mon.get_rank(), ours) == (dist.get_rank(), theirs)
        return dist.get_rank(), dist.get_world_size(), int(theirs)

    handles = world.run(lambda rank: dist._get_reconfigure_handle(), on=members)
    return world.run(body, handles, on=members)


@pytest.mark.parametrize("hosts", [None, [0, 1, 1, 2]])
def test_the_default_group_shrinks_grows_and_is_renumbered(ranks, hosts):
    world = ranks(4, hosts=hosts, init=False)
    world.run(start)
    assert reconfigure(world, [0, 1, 2], 1) == [(rank, 3, 111) for rank in range(3)]
    world.kill(0)

    def fails(rank):
        with pytest.raises(mon.PeerDiedError):
            dist.all_reduce(torch.ones(1))

    world.run(fails, on=[1, 2])
    assert reconfigure(world, [2, 1], 2) == [(0, 2, 110), (1, 2, 110)]
    assert sorted(reconfigure(world, [1, 2, 3], 3, set)) == [(rank, 3, 1110) for rank in range(3)]
    world.run(lambda rank: dist.destroy_process_group(), on=[1, 2, 3])
    assert world.run(lambda rank: mon.is_initialized(), on=[1, 2, 3]) == [False] * 3


def test_bad_handles_and_absent_members_are_named_and_a_later_attempt_works(ranks):
    def body(rank, theirs):
        own = dist._get_reconfigure_handle()
        for error, text, handles in [
            (ValueError, "does not come from", [own, "gloo:0"]),
            (ValueError, "does not come from", [own, json.dumps({})]),
            (ValueError, "twice", [own, own]),
            (mon.MeshError, "own handle is not among", [theirs]),
            (mon.MeshTimeoutError, "rank 1 never came", [own, theirs]),
            (mon.MeshError, "serves for one", [own]),
        ]:
            with pytest.raises(error, match=text):
                dist._reconfigure(1, handles, timeout=timedelta(seconds=0.2))

    world = ranks(2, init=False)
    world.run(start)
    world.run(body, world.run(lambda rank: dist._get_reconfigure_handle(), on=[1])[0], on=[0])
    assert reconfigure(world, [0, 1], 2) == [(0, 2, 11), (1, 2, 11)]


def test_other_groups_say_that_they_cannot_be_reconfigured(ranks):
    def body(rank):
        assert not dist._supports_reconfigure()
        with pytest.raises(mon.MeshError, match="enable_reconfigure=True"):
            dist._get_reconfigure_handle()

    ranks(1).run(body)
