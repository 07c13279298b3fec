import random
import threading

import pytest
import torch
import torch.distributed as dist
from support.system import held_resources, shared_bytes

import mesh as mon


def total(group, library=mon):
    value = torch.full((10_000,), float(mon.get_rank()))
    library.all_reduce(value, group=group)
    return int(value.unique())


def test_overlapping_groups_are_made_in_any_order_and_used_from_threads(routed):
    specs = [
        ([0, 1], None),
        ([1, 2, 3], None),
        ([3, 0], None),
        ([0, 1], "second"),
        ([0, 1, 2, 3], None),
    ]

    def body(rank):
        own = [spec for spec in specs if rank in spec[0]]
        random.Random(rank).shuffle(own)
        wrong = []

        def use(members, name):
            group = mon.new_group(members, name=name)
            wrong.extend(total(group, library) != sum(members) for library in (mon, dist) * 10)

        threads = [threading.Thread(target=use, args=spec) for spec in own]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert wrong == [False] * 20 * len(own)

    routed(4).run(body)


def test_members_need_nothing_from_busy_or_dead_non_members(routed):
    world = routed(5)
    world.kill(0)
    world.run(lambda rank: mon.new_group([4, 1, 3]).size(), on=[1])  # It waits for nobody.
    world.run(lambda rank: mon.new_group([1, 3, 4]).size(), on=[3, 4])
    assert world.run(lambda rank: total(mon.new_group([1, 3, 4])), on=[1, 3, 4]) == [8] * 3


def test_groups_keep_their_messages_apart_and_take_global_ranks(routed):
    def body(rank):
        group = mon.new_group([1, 2])
        if rank == 0:
            assert group == dist.GroupMember.NON_GROUP_MEMBER and mon.get_world_size(group) == -1
            with pytest.warns(UserWarning, match="not in this group"):
                assert mon.recv(torch.ones(1), 1, group) == -1
            return mon.destroy_group(group)
        with pytest.raises(
            ValueError, match="dst=0 is not in this group, which has the global ranks 1, 2"
        ):
            mon.send(torch.ones(1), 0, group)
        if rank == 1:
            mon.send_object("world", 2)
            return mon.send_object("group", group=group, group_dst=1)
        return (
            mon.recv_object(group=group, return_src=True),
            mon.recv_object(1),
            mon.get_rank(group),
        )

    assert routed(3).run(body)[2] == (("group", 1), "world", 1)


def test_a_destroyed_group_is_refused_and_its_members_do_not_wait_for_it(routed):
    def body(rank):
        group = mon.new_group()
        if rank == 1:
            with pytest.raises(mon.MeshError, match="rank 0 has destroyed this group"):
                mon.barrier(group)
            with pytest.raises(mon.MeshError, match="rank 0 has destroyed this group"):
                mon.recv(torch.ones(1), 0, group)
        mon.destroy_group(group)
        for call in (mon.barrier, mon.destroy_group):
            with pytest.raises(ValueError, match="has been destroyed"):
                call(group)
        with pytest.raises(ValueError, match="not initialized"):  # In torch's own words.
            dist.all_reduce(torch.ones(1), group=group)
        return total(mon.new_group())

    assert routed(2).run(body) == [1, 1]


@pytest.mark.parametrize(("hosts", "count"), [(None, 1000), ([0, 0, 1], 100)])
def test_making_and_destroying_groups_leaks_nothing(ranks, hosts, count):
    def body(rank):
        mon.irecv(torch.ones(1), rank, tag=1)  # Starts the progress thread, which then stays.

        def churn(times):
            for index in range(times):
                group = mon.new_group()
                if index % 10:
                    mon.all_reduce(torch.ones(30_000), group=group, async_op=bool(index % 2))
                mon.destroy_group(group)
            mon.barrier()
            mon.send_object(None, (rank + 1) % 3), mon.send_object(None, (rank + 2) % 3)
            mon.recv_object(), mon.recv_object()
            return (
                held_resources(),
                shared_bytes("mesh-rank"),
                len(dist.distributed_c10d._world.pg_map),
            )

        return churn(20), churn(count)

    for early, late in ranks(3, hosts=hosts).run(body):
        assert (
            all(late[0][name] <= early[0][name] for name in late[0])
            and late[1] < early[1] + (2 << 20)
            and late[2] == early[2] == 1
        )


def test_a_device_mesh_keeps_its_order_and_needs_only_its_members(routed):
    def body(rank):
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        whole = torch.arange(16.0).view(4, 4)
        if rank in (1, 3):
            pair = mon.device_mesh([3, 1])
            assert torch.equal(
                distribute_tensor(whole, pair, [Shard(0)]).to_local(), whole.chunk(2)[rank == 1]
            )
        if rank == 0:
            return total(dist.new_group(backend="gloo"), dist)
        square = mon.device_mesh([[4, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
        sharded = distribute_tensor(whole, square, [Shard(0), Shard(1)])
        assert torch.equal(
            (sharded @ sharded).redistribute(square, [Replicate()] * 2).to_local(), whole @ whole
        )
        assert total(square["tp"].get_group()) == 5 and total(square.get_group("dp")) == 6 - 2 * (
            rank % 2
        )
        unnamed = mon.device_mesh([[1, 2], [3, 4]])
        assert unnamed.mesh_dim_names is None and list(unnamed.get_coordinate()) == [
            (rank - 1) // 2,
            (rank - 1) % 2,
        ]
        # torch's count of groups is untouched, so its other backends still agree on their names.
        return total(dist.new_group(backend="gloo"), dist)

    assert routed(5).run(body) == [10] * 5


def test_torchs_own_device_mesh_built_by_two_of_four_ranks(ranks):
    def body(rank):
        from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

        dist.init_process_group("mesh")
        if rank < 2:
            whole = torch.arange(4.0).view(2, 2)
            assert torch.equal(
                distribute_tensor(whole, DeviceMesh("cpu", [0, 1]), [Shard(0)]).full_tensor(), whole
            )
        dist.barrier()
        return total(dist.new_group([0, 1, 2, 3]), dist)

    assert ranks(4, init=False).run(body) == [6] * 4
