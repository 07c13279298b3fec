"""Collectives on many pretended hosts, where most pairs of ranks never talk to each other."""

import math
import time
import warnings

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.programs import collective_programs, run_collectives
from support.ranks import TINY
from support.tensors import DTYPES, assert_same, reduced, reductions_for, values

import mesh as mon

KIB = 1 << 10
SMALL = {
    "MESH_TUNING": "ring_bytes=16K,eager_bytes=512,frame_bytes=128,stage_bytes=8K,slice_bytes=192,"
    "shared_bytes=128,piggyback_bytes=4K,network_piece_bytes=2K,network_bytes=8K"
}
# With these settings: the largest blocks of which so many fit into one message, and the rest.
THRESHOLDS = sorted(
    {4 * KIB // blocks // 16 * 16 - 16 for blocks in (1, 2, 3, 4, 5, 6, 7, 8, 16, 18, 32, 36, 72)}
    | {128, KIB, 2 * KIB, 4 * KIB, 8 * KIB}
)
# (ranks, variables, hosts). Their subgroups have every smaller number of hosts.
ONE_EACH = (7, SMALL, list(range(7)))
UNEVEN = (7, SMALL, [0, 1, 0, 2, 3, 0, 3])
PAIRS = (6, TINY, [0, 0, 1, 1, 2, 2])


def run_in_subgroup(rank, members, steps):
    if rank in members:
        group = mon.new_group(members)
        run_collectives(members.index(rank), steps, False, group)
        mon.destroy_group(group)


@st.composite
def subgroup_programs(draw, worlds, thresholds):
    world = draw(st.sampled_from(worlds))
    size = draw(st.sampled_from(range(world[0], 1, -1)))
    members = sorted(draw(st.permutations(range(world[0])))[:size])
    return world, members, draw(collective_programs([(size,)], thresholds))[1]


@settings(max_examples=200)
@given(subgroup_programs([ONE_EACH, UNEVEN, PAIRS], THRESHOLDS))
def test_collectives_in_any_subgroup_match_one_process(pool, program):
    world, members, steps = program
    pool.run(*world, run_in_subgroup, members, steps)


@settings(max_examples=12)
@given(subgroup_programs([(3, {}, [0, 1, 2])], [8 * KIB, 64 * KIB, 256 * KIB, 1024 * KIB]))
def test_collectives_around_the_real_thresholds(pool, program):
    world, members, steps = program
    pool.run(*world, run_in_subgroup, members, steps)


@pytest.mark.parametrize("world", [ONE_EACH, UNEVEN], ids=["one each", "uneven"])
def test_every_dtype_and_reduction_at_a_small_and_a_large_size(pool, world):
    # torch computes little in these, so their answers come from a wider type.
    wider = {torch.complex32: torch.complex64}
    wider |= dict.fromkeys([torch.uint16, torch.uint32, torch.uint64], torch.int64)
    for name in ("e5m2", "e4m3fn", "e5m2fnuz", "e4m3fnuz"):
        wider[getattr(torch, f"float8_{name}")] = torch.float32

    def body(rank):
        warnings.filterwarnings("ignore", "ComplexHalf support is experimental")
        for dtype in [*DTYPES, *wider]:
            wide = wider.get(dtype, dtype)
            for count in (5, 5000 // dtype.itemsize):
                # Sums and products of seven of these are exact in every dtype, in any order.
                low = -1 if dtype.is_signed else 0
                generator = torch.Generator().manual_seed(count)
                inputs = list(torch.randint(low, 2, (7, count), generator=generator).to(wide))
                for op in reductions_for(dtype):
                    data = inputs[rank].to(dtype, copy=True)
                    mon.all_reduce(data, op)
                    assert_same(data.to(wide), reduced(inputs, op).to(dtype).to(wide))

    pool.run(*world, body)


@pytest.mark.parametrize("world", [ONE_EACH, UNEVEN], ids=["one each", "uneven"])
@pytest.mark.parametrize("count", [100, 20_000])
def test_a_narrow_float_has_the_same_bits_everywhere_and_few_roundings(pool, world, count):
    def body(rank):
        data = values(count, torch.bfloat16, rank).abs()
        mon.all_reduce(data, "avg")
        return data

    results = pool.run(*world, body)
    assert all(torch.equal(result, results[0]) for result in results)
    exact = sum(values(count, torch.bfloat16, rank).abs().double() for rank in range(7)) / 7
    hosts = len(set(world[2]))
    roundings = math.ceil(math.log2(hosts)) + (hosts != 7)
    assert ((results[0] - exact).abs() / exact).max() <= (1 + 2**-8) ** roundings - 1


CALLS = {
    r"barrier\(\)": lambda data: mon.barrier(),
    r"all_reduce\(4 x": lambda data: mon.all_reduce(data[:4]),
    r"all_reduce\(7000 x": lambda data: mon.all_reduce(data),
    r"reduce\(4 x float32, op=sum, dst=1": lambda data: mon.reduce(data[:4], 1),
    r"broadcast\(4 x float32, src=0": lambda data: mon.broadcast(data[:4], 0),
    r"broadcast\(4 x float32, src=6": lambda data: mon.broadcast(data[:4], 6),
    r"broadcast\(7000 x": lambda data: mon.broadcast(data, 0),
    r"all_gather\(1 x": lambda data: mon.all_gather_into_tensor(data[:7], torch.ones(1)),
    r"reduce_scatter\(1 x": lambda data: mon.reduce_scatter_tensor(data[:1], torch.ones(7)),
    r"all_to_all\(": lambda data: mon.all_to_all_single(data[:7], torch.ones(7)),
}


@settings(max_examples=60)
@given(
    st.sampled_from([ONE_EACH, UNEVEN]),
    st.lists(st.sampled_from(list(CALLS)), min_size=2, max_size=2, unique=True),
    st.integers(0, 6),
)
def test_every_member_names_a_mismatch_before_any_output_is_written(pool, world, calls, odd_rank):
    def body(rank):
        data = torch.full((7000,), 2.0 + rank)
        with pytest.raises(mon.MismatchError, match=f"rank {odd_rank}: {calls[1]}") as caught:
            CALLS[calls[rank == odd_rank]](data)
        assert data.eq(2 + rank).all()
        mon.all_reduce(data[:1])
        assert data[0] == 35
        return str(caught.value)

    assert len(set(pool.run(*world, body))) == 1


def test_sizes_of_all_to_all_that_one_pair_disagrees_on_are_a_mismatch(pool):
    def body(rank):
        outputs = [torch.zeros(1) for _ in range(7)]
        inputs = [torch.ones(2 if (rank, to) == (1, 6) else 1) for to in range(7)]
        with pytest.raises(mon.MismatchError, match="do not fit together"):
            mon.all_to_all(outputs, inputs)
        return torch.cat(outputs).sum().item()

    assert pool.run(*ONE_EACH, body) == [0] * 7


def test_small_collectives_and_groups_connect_few_ranks(ranks):
    def body(rank):
        group = mon.new_group()
        data = torch.ones(16)
        mon.all_reduce(data, group=group)
        mon.all_to_all_single(data, data.clone(), group=group)
        mon.destroy_group(group)
        mon.barrier()
        sockets = psutil.Process().net_connections("tcp")
        return data.unique().item(), sum(socket.status == "ESTABLISHED" for socket in sockets)

    # Four partners and one more neighbour, with two sockets where both sides dialled at once.
    for total, sockets in ranks(16, hosts=range(16)).run(body):
        assert total == 16 and 4 <= sockets <= 10


@pytest.mark.parametrize(("count", "victim"), [(1, 1), (1, 5), (100_000, 4)])
def test_every_member_names_a_rank_that_dies_in_the_first_collective(ranks, count, victim):
    def body(rank):
        with pytest.raises(mon.PeerDiedError) as caught:
            mon.all_reduce(torch.ones(count))
        return caught.value.rank, time.monotonic()

    world = ranks(7, hosts=[0, 1, 2, 3, 4, 4, 5])
    survivors = [rank for rank in range(7) if rank != victim]
    world.start(body, on=survivors)
    assert world.is_busy(0, 0.1)
    world.kill(victim)
    killed = time.monotonic()
    for culprit, noticed in world.results(on=survivors):
        assert culprit == victim and noticed - killed < 10


@pytest.mark.parametrize("name", ["all_reduce", "broadcast", "all_gather", "reduce_scatter"])
def test_every_member_names_a_rank_that_dies_during_large_collectives(ranks, name):
    def body(rank):
        part, whole = torch.ones(20_000), torch.ones(100_000)
        call = {
            "all_reduce": lambda: mon.all_reduce(whole, "max"),
            "broadcast": lambda: mon.broadcast(whole, 1),
            "all_gather": lambda: mon.all_gather_into_tensor(whole, part),
            "reduce_scatter": lambda: mon.reduce_scatter_tensor(part, whole, "max"),
        }[name]
        with pytest.raises(mon.PeerDiedError) as caught:
            while True:
                call()
                assert part.eq(1).all() and whole.eq(1).all()
        return caught.value.rank

    world = ranks(5, SMALL, hosts=range(5))
    world.start(body)
    assert world.is_busy(0, 0.15)
    world.kill(3)
    assert world.results(on=[0, 1, 2, 4]) == [3] * 4


@pytest.mark.parametrize(("timing_out", "late"), [(4, 1), (1, 4)])
def test_a_timeout_names_the_late_rank_and_not_those_in_between(ranks, timing_out, late):
    def body(rank):
        with pytest.raises(mon.MeshTimeoutError) as caught:
            mon.barrier(timeout=2 if rank == timing_out else None)
        return str(caught.value)

    present = [rank for rank in range(7) if rank != late]
    errors = ranks(7, hosts=[0, 1, 2, 3, 3, 4, 5]).run(body, on=present)
    assert f"waiting for rank {late}." in errors[present.index(timing_out)]
    assert all(f"rank {timing_out} timed out" in error for error in errors)
