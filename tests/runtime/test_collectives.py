import inspect
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.ranks import TINY
from support.system import MESH_RUN, may_unshare, run, shared_bytes
from support.tensors import assert_same, reduced, reductions_for, values

import mesh as mon

MIB = 1 << 20


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in mon.__all__
        if hasattr(dist, name)
        and getattr(mon, name) is not getattr(dist, name)
        and name not in ("Work", "ReduceOp", "device_mesh")
    ],
)
def test_a_name_shared_with_torch_takes_its_arguments(name):
    theirs = inspect.signature(getattr(dist, name)).parameters.values()
    theirs = [parameter for parameter in theirs if not parameter.name.startswith("_")]
    ours = list(inspect.signature(getattr(mon, name)).parameters.values())
    assert [(p.name, p.kind) for p in ours[: len(theirs)]] == [(p.name, p.kind) for p in theirs]
    for own, other in zip(ours, theirs, strict=False):
        assert own.default == ("sum" if own.name == "op" and name != "P2POp" else other.default)


def test_one_column_changes_and_the_others_stay(routed):
    def body(rank):
        matrix = torch.arange(12.0).view(4, 3) + 100 * rank
        expected = matrix.clone()
        mon.broadcast(matrix[:, 0], 1)
        mon.all_reduce(matrix[:, 2])
        expected[:, 0] = torch.arange(0.0, 12, 3) + 100
        expected[:, 2] = 2 * torch.arange(2.0, 12, 3) + 100
        assert torch.equal(matrix, expected)

    routed(2).run(body)


def test_reduce_scatter_of_1_and_3_with_avg_gives_2(routed):
    def body(rank):
        output = torch.empty(1)
        mon.reduce_scatter_tensor(output, torch.full((2,), 1.0 + 2 * rank), mon.ReduceOp.AVG)
        return output.item()

    assert routed(2).run(body) == [2, 2]


MISMATCHES = [
    (
        lambda: mon.all_reduce(torch.ones(100)),
        lambda: mon.all_reduce(torch.ones(200)),
        r"100 x float32.*200 x float32",
    ),
    (
        lambda: mon.all_reduce(torch.ones(1)),
        lambda: mon.all_reduce(mon.empty(MIB)),
        r"1 x float32.*1048576 x",
    ),
    (
        lambda: mon.broadcast(torch.ones(4), 0),
        lambda: mon.all_reduce(torch.ones(4)),
        r"broadcast\(.*all_reduce\(",
    ),
    (
        lambda: mon.all_reduce(torch.ones(4)),
        lambda: mon.all_reduce(torch.ones(4).int()),
        "float32.*int32",
    ),
    (
        lambda: mon.all_reduce(torch.ones(4)),
        lambda: mon.all_reduce(torch.ones(4), "max"),
        "op=sum.*op=max",
    ),
    (
        lambda: mon.broadcast(torch.ones(MIB), 0),
        lambda: mon.broadcast(torch.ones(MIB), 2),
        "src=0.*src=2",
    ),
    (
        mon.barrier,
        lambda: mon.all_reduce(torch.ones(4), async_op=True).wait(),
        r"barrier\(\).*all_reduce",
    ),
    (
        lambda: mon.all_to_all_single(torch.ones(3), torch.ones(3)),
        lambda: mon.all_to_all_single(torch.ones(3), torch.ones(3), [1, 1, 1], [2, 0, 1]),
        "do not fit together",
    ),
    (
        lambda: mon.all_gather_object([None] * 3, 1),
        lambda: mon.broadcast_object_list([1]),
        "all_gather_object.*broadcast_object_list",
    ),
    (
        lambda: mon.broadcast_object_list([1, 2]),
        lambda: mon.broadcast_object_list([1]),
        r"2 object.*1 object",
    ),
]


def test_every_member_raises_on_a_mismatch_and_the_next_call_works(routed):
    def body(rank):
        for most, odd_one, pattern in MISMATCHES:
            with pytest.raises(mon.MismatchError, match=f"(?s){pattern}"):
                odd_one() if rank == 2 else most()
            total = torch.ones(3)
            mon.all_reduce(total)
            assert total.tolist() == [3] * 3

    routed(3).run(body)


def test_narrow_floats_accumulate_in_float32_and_round_as_torch_does(ranks):
    narrow = [
        torch.float16,
        torch.bfloat16,
        torch.float8_e5m2,
        torch.float8_e4m3fn,
        torch.float8_e5m2fnuz,
        torch.float8_e4m3fnuz,
    ]

    def body(rank):
        for dtype in narrow:
            bits = torch.int16 if dtype.itemsize == 2 else torch.int8
            every = torch.arange(1 << 16).to(bits)
            inputs = [
                every[torch.randperm(1 << 16, generator=torch.Generator().manual_seed(r))].view(
                    dtype
                )
                for r in range(3)
            ]
            for op in reductions_for(dtype):
                result = inputs[rank].clone()
                mon.all_reduce(result, op)
                expected = reduced(inputs, op).float()
                if (
                    dtype == torch.float8_e4m3fn
                ):  # Versions of torch differ in whether it saturates.
                    expected = (
                        reduced([t.float() for t in inputs], op).clamp(-448, 448).to(dtype).float()
                    )
                assert_same(result.float(), expected)

    ranks(3).run(body)


def test_dtypes_that_torch_barely_computes_in(routed):
    def body(rank):
        for dtype in (np.uint16, np.uint32, np.uint64):
            top = np.iinfo(dtype).max
            for op, expected in (("sum", top - 2), ("product", 2), ("max", top), ("bxor", 1)):
                data = torch.from_numpy(np.array([top - rank], dtype))
                mon.all_reduce(data, op)
                assert data.numpy()[0] == expected, (dtype, op)
        data = torch.view_as_complex(torch.tensor([[1.0, 2 + rank]]).half())
        mon.all_reduce(data, "product")
        assert torch.view_as_real(data).tolist() == [[-5, 5]]

    routed(2).run(body)


def test_inexact_sums_are_the_same_bits_on_every_rank(routed):
    def body(rank):
        data = values(100_000, torch.float32, rank)
        mon.all_reduce(data)
        return data

    results = routed(5).run(body)
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(
        results[0], sum(values(100_000, torch.float32, rank) for rank in range(5))
    )


@pytest.mark.parametrize("count", [2, 1000])
def test_inputs_may_overlap_outputs(routed, count):
    def body(rank):
        def rows():
            return torch.arange(3.0).view(3, 1).repeat(1, count) + 10 * rank

        for index in (rank, (rank + 1) % 3):
            data = rows()
            mon.all_gather_into_tensor(data, data[index])
            assert data.unique(dim=1).flatten().tolist() == [
                10 * r + (r + index - rank) % 3 for r in range(3)
            ]
            data = rows()
            mon.reduce_scatter_tensor(data[index], data)
            assert data[index].eq(30 + 3 * rank).all()
        data = rows()
        mon.all_to_all_single(data, data)
        assert data.unique(dim=1).flatten().tolist() == [10 * r + rank for r in range(3)]

    routed(3, TINY).run(body)


def test_a_later_call_sees_the_result_of_an_earlier_asynchronous_one(routed):
    def body(rank):
        column = torch.ones(1000, 2)[:, 0]
        for _ in range(5):
            mon.all_reduce(column, async_op=True)
        mon.all_reduce(column)
        return column.unique().tolist()

    assert routed(2).run(body) == [[64]] * 2


def test_object_collectives(routed):
    def body(rank):
        def item(owner):
            return {"rank": owner, "data": torch.full((owner * 50_000,), owner)}

        everyone = [item(owner) for owner in range(3)]
        box = [item(rank), rank]
        mon.broadcast_object_list(box, src=2)
        torch.testing.assert_close(box, [item(2), 2])
        box = [None] * 3
        mon.all_gather_object(box, item(rank))
        torch.testing.assert_close(box, everyone)
        box = [None] * 3 if rank == 1 else None
        mon.gather_object(item(rank), box, group_dst=1)
        torch.testing.assert_close(box, everyone if rank == 1 else None)
        box = [None]
        mon.scatter_object_list(box, everyone if rank == 0 else None)
        torch.testing.assert_close(box, [item(rank)])

    routed(3).run(body)


def test_threads_may_share_a_group(ranks):
    def body(rank):
        totals = [torch.ones(5000) for _ in range(200)]
        threads = [
            threading.Thread(target=lambda part=totals[i::4]: [mon.all_reduce(t) for t in part])
            for i in range(4)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return torch.stack(totals).unique().tolist()

    assert ranks(2).run(body) == [[2], [2]]


def test_staging_stays_within_16_mib_per_rank_at_8_ranks(ranks):
    def body(rank):
        data = torch.ones(8 * MIB)
        mon.all_reduce(data)
        mon.all_to_all_single(torch.empty_like(data), data)
        for step in range(1, 8):
            mon.sendrecv(data[:MIB], (rank + step) % 8, data[-MIB:], (rank - step) % 8)
        mon.barrier()
        return (shared_bytes("mesh-rank") + shared_bytes("mesh-heap")) / 8

    assert 0 < max(ranks(8, {"MESH_DIRECT_COPY": "0"}).run(body)) <= 16 * MIB


def test_32_ranks_pass_a_ring_and_reduce(ranks):
    def body(rank):
        data = torch.full((100_000,), float(rank))
        mon.send(data, (rank + 1) % 32)
        mon.recv(data, (rank - 1) % 32)
        assert data[-1] == (rank - 1) % 32
        mon.all_reduce(data)
        outputs = list(torch.empty(32, 3))
        mon.all_to_all(outputs, list(torch.full((32, 3), float(rank))))
        assert [output[0] for output in outputs] == list(range(32))
        return data.unique().tolist()

    assert ranks(32).run(body) == [[496]] * 32


@pytest.mark.skipif(not may_unshare("--mount"), reason="this user may not make a mount namespace")
@pytest.mark.programs
def test_four_ranks_reduce_256_mib_with_a_64_mb_dev_shm(script):
    program = script("""
        import shutil, torch, mesh as mon
        assert shutil.disk_usage("/dev/shm").total == 64 << 20
        mon.init()
        for data in (torch.ones(64 << 20), mon.empty(64 << 20).fill_(1)):
            mon.all_reduce(data)
            print(data.min().item(), data.max().item())
    """)
    limit = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    result = run("unshare", "--mount", "sh", "-c", limit, "sh", *MESH_RUN, "-n", 4, program)
    assert result.stdout.splitlines() == ["4.0 4.0"] * 8
