"""Random programs on live ranks, against a one-process reference."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.programs import (
    THRESHOLDS,
    collective_programs,
    message_programs,
    run_collectives,
    run_messages,
)
from support.ranks import NO_DIRECT_COPY, TINY
from support.tensors import (
    DTYPES,
    assert_same,
    flat,
    values,
)

import mesh as mon
from mesh._settings import Tuning

TIGHT = TINY | {"MESH_BUFFER_LIMIT": "2K"}
# (ranks, variables, hosts)
TINY_WORLDS = [
    *[(size, TINY, None) for size in (1, 2, 3, 4, 5)],
    (2, TIGHT | NO_DIRECT_COPY, None),
    (3, TINY | NO_DIRECT_COPY, None),
    (3, TIGHT, None),
    (4, TINY, [0, 0, 1, 1]),
    (5, TIGHT, [0, 1, 0, 2, 0]),
]


@settings(max_examples=500)
@given(collective_programs(TINY_WORLDS, THRESHOLDS))
def test_collectives_match_one_process(pool, program):
    (size, env, hosts), steps = program
    pool.run(size, env, hosts, run_collectives, steps, hosts is None)


REAL_THRESHOLDS = sorted(size for size in set(vars(Tuning()).values()) if size <= 1 << 20)


@settings(max_examples=25)
@given(collective_programs([(2, {}, None), (3, {}, None)], REAL_THRESHOLDS[:-2]))
def test_collectives_around_the_real_thresholds(pool, program):
    (size, env, hosts), steps = program
    pool.run(size, env, hosts, run_collectives, steps, True)


@settings(max_examples=300)
@given(message_programs(TINY_WORLDS, THRESHOLDS))
def test_messages_arrive_whole_and_in_order(pool, program):
    (size, env, hosts), messages, order_seed = program
    pool.run(size, env, hosts, run_messages, messages, order_seed, "MESH_BUFFER_LIMIT" not in env)


@settings(max_examples=20)
@given(message_programs([(2, {}, None), (2, NO_DIRECT_COPY, None)], REAL_THRESHOLDS))
def test_messages_around_the_real_thresholds(pool, program):
    (size, env, hosts), messages, order_seed = program
    pool.run(size, env, hosts, run_messages, messages, order_seed, True)


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 2)), min_size=1, max_size=4).filter(
        lambda dims: torch.Size([n * step for n, step in dims]).numel() < 200_000
    ),
    st.randoms(use_true_random=False),
    st.sampled_from(DTYPES),
)
def test_any_strided_view_is_read_and_written_as_torch_does(pool, dims, chance, dtype):
    order = chance.sample(range(len(dims)), len(dims))

    def body(rank):
        shape = torch.Size([n * step for n, step in dims])
        base = values(shape.numel(), dtype, 1).view(shape)

        def view_of(tensor):
            return tensor[tuple(slice(None, None, step) for _, step in dims)].permute(order)

        packed = torch.empty(view_of(base).numel(), dtype=dtype)
        mon.sendrecv(view_of(base), 0, packed, 0)
        assert_same(packed, flat(view_of(base)))
        target, expected = torch.zeros_like(base), torch.zeros_like(base)
        view_of(expected).copy_(view_of(base))
        mon.sendrecv(packed, 0, view_of(target), 0)
        assert_same(target, expected)

    pool.run(1, TINY, None, body)
