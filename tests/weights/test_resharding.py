"""DTensors go in with some placements, and come out with others."""

import contextlib
import copy
import itertools
import math
import os
import pickle
import sys

import hypothesis.strategies as st
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from support.actors import Runner, values
from support.weights import MIB, held_bytes, kept, received_bytes, share_store
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import mesh as mon
from mesh._weights import reader

MESHES = [[0, 1, 2, 3], [[0, 1], [2, 3]], [[0, 2], [1, 3]], [0, 1, 3], [1, 2], [[2], [3]]]
DTYPES = [torch.float32, torch.bfloat16, torch.float64]


@st.composite
def sides(draw, shapes):
    """The index of a mesh, and for each tensor its placements, or None, and its dtype."""
    mesh = draw(st.integers(0, len(MESHES) - 1))
    dims, tensors = torch.tensor(MESHES[mesh]).dim(), []
    for shape in shapes:
        placement = st.sampled_from([*map(Shard, range(len(shape))), Replicate()])
        placements = draw(st.one_of(*[st.tuples(*[placement] * dims)] * 3, st.none()))
        tensors.append((placements, draw(st.sampled_from(DTYPES))))
    return mesh, tensors


@st.composite
def transfers(draw):
    size = st.sampled_from([5, 1, 2, 3, 8, 37, 0])
    shapes = draw(st.lists(st.lists(size, max_size=3), min_size=1, max_size=3))
    return shapes, draw(sides(shapes)), draw(sides(shapes)), draw(st.booleans())


def spread(whole, mesh, placements):
    if placements is None:
        return whole
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def reshard(rank, shapes, source, target, ties):
    if not hasattr(kept, "meshes"):
        kept.meshes = [DeviceMesh("cpu", layout) for layout in MESHES]
        stores = [mon.WeightStore() if rank == 1 else None]
        mon.broadcast_object_list(stores, 1)
        kept.store, kept.count = stores[0], 0
    kept.count += 1
    torch.manual_seed(kept.count)
    mesh, state, outcome = kept.meshes[source[0]], {}, None
    for index, (shape, (placements, dtype)) in enumerate(zip(shapes, source[1], strict=True)):
        state[str(index)] = spread(torch.randn(shape).to(dtype), mesh, placements)
    if ties:
        state["tied"] = state["0"].detach()
    is_sharded = any(placements for placements, _ in source[1])
    if mesh.get_coordinate() is not None if is_sharded else rank == 0:
        outcome = kept.store.publish(state), {key: full(value) for key, value in state.items()}
    mon.all_gather_object(outcomes := [None] * 4, outcome)
    (version,) = {outcome[0] for outcome in outcomes if outcome}
    expected = next(outcome[1] for outcome in outcomes if outcome)

    mesh, found = kept.meshes[target[0]], {}
    for index, (shape, (placements, dtype)) in enumerate(zip(shapes, target[1], strict=True)):
        for key in [str(index), *(["tied"] if ties and index == 0 else [])]:
            found[key] = spread(torch.full(shape, math.nan, dtype=dtype), mesh, placements)
    assert kept.store.pull(found, min_version=version) == version
    for key, value in found.items():
        if not isinstance(value, DTensor) or mesh.get_coordinate() is not None:
            assert torch.equal(full(value), expected[key].to(value.dtype)), key
    mon.barrier()


@pytest.mark.parametrize("hosts", [None, [0, 1, 1, 2]], ids=["local", "hosts"])
@settings(max_examples=120)
@given(transfer=transfers())
def test_any_placements_give_the_full_tensor(pool, hosts, transfer):
    pool.run(4, None, hosts, reshard, *transfer)


@pytest.mark.parametrize("hidden", [12, 7])
def test_fsdp_over_tensor_parallelism_reaches_other_hosts_and_back(ranks, hidden):
    def make(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(5, hidden), torch.nn.Linear(hidden, 3))

    def parallelize(model, mesh):
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        return fully_shard(model, mesh=mesh["dp"])

    def check(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        whole, other = make(1), make(2)
        sharded = parallelize(copy.deepcopy(whole), mesh)
        assert kept.store.publish(sharded.state_dict()) == 1
        found = make(3)
        kept.store.pull(found.state_dict())
        torch.testing.assert_close(found.state_dict(), whole.state_dict(), rtol=0, atol=0)
        mon.barrier()
        if rank == 3:
            kept.store.publish(other.state_dict())
        kept.store.pull(sharded.state_dict(), min_version=2)
        expected = parallelize(other, mesh).state_dict()
        for key, value in sharded.state_dict().items():
            assert torch.equal(value.to_local(), expected[key].to_local())

    world = ranks(4, hosts=[0, 0, 1, 1])
    share_store(world)
    world.run(check)


@pytest.mark.skipif(os.environ.get("MESH_TRANSPORT") == "ucx", reason="UCX's sockets are its own")
def test_a_reader_fetches_only_its_columns_from_other_hosts(ranks):
    def transfer(rank):
        meshes = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3])
        whole = torch.arange(4.0 * MIB).view(2048, 2048)
        if rank < 2:
            kept.store.publish({"w": spread(whole, meshes[0], [Shard(0)])})
            return held_bytes() // MIB
        before, found = received_bytes(), spread(torch.zeros_like(whole), meshes[1], [Shard(1)])
        kept.store.pull({"w": found})
        assert torch.equal(found.to_local(), whole.chunk(2, 1)[rank - 2])
        return (received_bytes() - before) // MIB

    world = ranks(4, hosts=[0, 1, 2, 3])
    share_store(world)
    assert world.run(transfer) == [8] * 4


def publish_rows(rank, values, count=10):
    if not hasattr(kept, "mesh"):
        kept.mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    states = ({"w": spread(torch.full((count,), 1.0 * v), kept.mesh, [Shard(0)])} for v in values)
    return [kept.store.publish(state) for state in states]


def pull_rows(rank, count=10):
    version = kept.store.pull({"w": (found := torch.zeros(count))}, min_version=0)
    return version, set(found.tolist())


@pytest.mark.parametrize("backend", ["mesh", "gloo"])
def test_ranks_do_not_wait_for_each_other(ranks, backend):
    world = ranks(2, init=False)
    world.run(lambda rank: dist.init_process_group(backend))
    share_store(world)
    world.run(publish_rows, [])
    assert world.run(publish_rows, range(1, 31), MIB, on=[0]) == [list(range(1, 31))]
    assert world.run(pull_rows, MIB) == [(0, {0})] * 2
    assert held_bytes(world.pid(0)) < 7 * MIB  # These are the oldest, the newest and a spare.
    assert world.run(publish_rows, range(1, 30), MIB, on=[1]) == [list(range(1, 30))]
    assert world.run(pull_rows, MIB) == [(1, {1})] * 2
    assert world.run(publish_rows, [30], MIB, on=[1]) == [[30]]
    assert world.run(pull_rows, MIB) == [(30, {30})] * 2


def test_a_call_that_fails_on_one_rank_mixes_no_versions(ranks):
    def fail_on_one(rank):
        state = {"w": spread(torch.full((10,), 2.0), kept.mesh, [Shard(0)])}
        if rank == 0:
            return kept.store.publish(state)
        with pytest.raises(TypeError, match="'step' is no tensor"):
            kept.store.publish(state | {"step": 2})

    world = ranks(2)
    share_store(world)
    world.run(publish_rows, [1])
    world.run(fail_on_one)
    assert world.run(publish_rows, [3], on=[1]) == [[3]]
    assert world.run(pull_rows) == [(1, {1})] * 2
    assert world.run(publish_rows, [3], on=[0]) == [[3]]
    assert world.run(pull_rows) == [(3, {3})] * 2


@pytest.mark.parametrize("backend", ["mesh", "gloo"])
@pytest.mark.programs
def test_a_failed_actor_call_mixes_no_versions(own_procs, backend):
    def step(self, store, value, failing_rank):
        kept.store = store
        if not dist.is_initialized():
            dist.init_process_group(backend)
        publish_rows(0, [])
        if dist.get_rank() == failing_rank:
            dist.barrier()
            raise ValueError("before publish")
        versions = publish_rows(0, [value - 0.5, value])
        dist.barrier()
        return versions

    trainers = own_procs(2).spawn("trainers", Runner)
    with mon.WeightStore() as kept.store:
        assert values(trainers.run.call(step, kept.store, 1, None)) == [[1, 2]] * 2
        with pytest.raises(mon.ActorError, match="before publish"):
            trainers.run.call(step, kept.store, 2, 1).get(60)
        with pytest.raises(mon.MeshTimeoutError, match=r"3 lacks the shards of 1 .* ranks \(1\)"):
            kept.store.pull({}, min_version=3, timeout=0)
        assert values(trainers.run.call(step, kept.store, 3, None)) == [[5, 6]] * 2
        assert pull_rows(0) == (6, {3})


def test_a_rank_that_dies_leaves_no_version_and_one_that_exits_later_does(ranks):
    world = ranks(3)
    share_store(world, creator=2)
    world.run(publish_rows, [1])
    world.run(publish_rows, [2], on=[0])
    world.kill(0)
    assert world.run(publish_rows, [2, 3], on=[1, 2]) == [[2, 3]] * 2
    assert world.run(pull_rows, on=[1]) == [(2, {2})]


def test_what_ranks_cannot_publish_together(ranks):
    def check(rank):
        mesh, alone = DeviceMesh("cpu", [0, 1]), [DeviceMesh("cpu", [r]) for r in (0, 1)]
        rows = spread(torch.ones(4, 4), mesh, [Shard(0)])
        with pytest.raises(ValueError, match=r"'g' has the placement Partial.*redistribute"):
            kept.store.publish({"g": DTensor.from_local(torch.ones(2), mesh, [Partial()])})
        with pytest.raises(ValueError, match="must contain all others"):
            kept.store.publish(
                {str(i): spread(torch.ones(2), alone[i], [Shard(0)]) for i in (0, 1)}
            )
        with pytest.raises(ValueError, match="cannot publish DTensors of a mesh with the ranks"):
            kept.store.publish({"w": spread(torch.ones(2), alone[1 - rank], [Shard(0)])})
        uneven = DTensor.from_local(
            torch.ones(1 + 2 * rank), mesh, [Shard(0)], shape=(4,), stride=(1,)
        )
        with pytest.raises(ValueError, match=r"has a local tensor of the shape \(\d,\)"):
            kept.store.publish({"w": uneven})
        other = spread(torch.ones(4, 4), mesh, [Shard(rank)])
        kept.store.publish({"rows": rows, "other": other, f"own{rank}": torch.ones(1)})
        with pytest.raises(mon.MismatchError, match="the publishers disagree about 'other'"):
            kept.store.pull({"other": torch.zeros(4, 4)})
        with pytest.raises(mon.MismatchError, match=r"only 1 of the 2 ranks .* the key 'own1'"):
            kept.store.pull({"own1": torch.zeros(1)})

    world = ranks(2)
    share_store(world)
    world.run(check)


@pytest.mark.parametrize("backend", ["mesh", "gloo"])
def test_ctrl_c_anywhere_in_one_ranks_call_mixes_no_versions(ranks, backend):
    def publish_or_fail(rank, value, step):
        state = {"w": spread(torch.full((10,), 1.0 * value), kept.mesh, [Shard(0)])}
        calls = itertools.count()

        def interrupt(frame, event, argument):
            # The first two calls, of publish() and of what counts it, have no handler yet.
            if event == "call" and next(calls) == step + 2:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt if rank == 1 else None)
            kept.store.publish(state)
            sys.setprofile(None)

    world = ranks(2, init=False)
    world.run(lambda rank: dist.init_process_group(backend))
    share_store(world)
    world.run(publish_rows, [0])
    for step in range(70):
        world.run(publish_or_fail, 2 * step + 1, step)
        assert len(world.run(pull_rows, on=[0])[0][1]) == 1, step
        (version,), same = world.run(publish_rows, [2 * step + 2])
        assert same == [version]
        assert world.run(pull_rows, on=[0]) == [(version, {2 * step + 2})], step


def test_a_restarted_world_never_finishes_the_old_ones_version(ranks):
    def start():
        def join(rank, port, pickled):
            # As under torchrun, torch's store outlives the ranks.
            store = dist.TCPStore("127.0.0.1", port)
            dist.init_process_group("fake", rank=rank, world_size=2, store=store)
            kept.store = pickle.loads(pickled)

        world = ranks(2, init=False)
        world.run(lambda rank: __import__("torch.testing._internal.distributed.fake_pg") and None)
        world.run(join, server.port, pickle.dumps(store))
        return world

    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with mon.WeightStore() as store:
        old = start()
        old.run(publish_rows, [1], on=[0])
        old.close()
        new = start()
        new.run(publish_rows, [2], on=[1])
        assert store.version == 0
        ((version,),) = new.run(publish_rows, [2], on=[0])
        assert new.run(pull_rows) == [(version, {2})] * 2


def test_ranks_may_close_their_handles_after_each_call(ranks):
    def publish_and_close(rank, value):
        with pickle.loads(pickled) as kept.store:
            return publish_rows(rank, [value])

    with mon.WeightStore() as store:
        pickled, world = pickle.dumps(store), ranks(2)
        world.run(publish_rows, [])
        for rank, value in ((0, 1), (0, 2), (1, 1), (0, 3), (1, 2), (1, 3)):
            assert world.run(publish_and_close, value, on=[rank]) == [[value]]
        assert store.pull({"w": (found := torch.zeros(10))}) == 3 and found.eq(3).all()


def test_a_stopped_server_is_given_up_once_for_all_shards_of_its_host(ranks):
    def pull(rank):
        kept.store.pull({"w": (found := torch.zeros(10))}, timeout=3)
        return set(found.tolist())

    def publish(rank):
        mesh = DeviceMesh("cpu", [1, 2, 3, 4, 5])
        rank and kept.store.publish({"w": spread(torch.ones(10), mesh, [Shard(0)])})

    world = ranks(6, hosts=[0, 1, 1, 1, 1, 1])
    share_store(world)
    world.run(lambda rank: kept.store.version, on=[1])
    world.run(publish)
    world.stop(1)
    assert world.run(pull, on=[0]) == [{1}]


def test_a_wait_ends_when_the_ranks_of_an_unfinished_version_have_all_ended(ranks):
    def wait_in_vain(rank):
        reader._SECONDS_WITHOUT_PUBLISHER = 0.1
        with pytest.raises(mon.PeerDiedError, match="its last publisher, rank 1"):
            kept.store.pull({})

    def publish(rank):
        mesh = DeviceMesh("cpu", [1, 2])
        rank == 1 and kept.store.publish({"w": spread(torch.ones(10), mesh, [Shard(0)])})

    world = ranks(3)
    share_store(world)
    world.run(publish)
    world.kill(1)
    world.run(wait_in_vain, on=[0])
