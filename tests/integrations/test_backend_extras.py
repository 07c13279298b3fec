"""The less common parts of torch's interface for backends."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native

import mesh as mon


def premultiplying(factor):
    return native._make_nccl_premul_sum(factor)


def test_premul_sum_scales_each_ranks_part_and_leaves_inputs_alone(pool):
    def body(rank):
        own = torch.arange(6.0) + rank
        total = sum((other + 1) * (torch.arange(6.0) + other) for other in range(3))
        for factor in (rank + 1.0, torch.tensor([rank + 1.0])):
            op, part, given = premultiplying(factor), torch.zeros(2), own.clone()
            dist.all_reduce(everywhere := own.clone(), op, async_op=True).wait()
            dist.reduce(at_root := own.clone(), 1, op)
            assert torch.equal(everywhere, total)
            assert torch.equal(at_root, total if rank == 1 else own)
            for call in (
                lambda: dist.reduce_scatter_tensor(part, given, op, async_op=True),  # noqa: B023
                lambda: dist.reduce_scatter(part, list(given.chunk(3)), op, async_op=True),  # noqa: B023
            ):
                part.zero_()
                call().wait()
                assert torch.equal(part, total.chunk(3)[rank]) and torch.equal(given, own)
        with pytest.raises(ValueError, match="floating-point"):
            dist.all_reduce(torch.ones(1, dtype=torch.int32), premultiplying(2.0))

    pool.run(3, None, None, body)


def test_fsdp_divides_by_a_factor_of_the_users(ranks):
    def body(rank):
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(torch.nn.Linear(2, 4, bias=False), mesh=mon.device_mesh([0, 1]))
        model.set_gradient_divide_factor(8.0)
        model(torch.full((1, 2), 1.0 + 2 * rank)).sum().backward()
        return model.weight.grad.full_tensor().unique().tolist()

    assert ranks(2).run(body) == [[0.5]] * 2


def test_several_tensors_per_rank_give_what_gloo_gives(pool):
    def body(rank):
        results = []
        for group in (dist.group.WORLD, dist.new_group(backend="gloo")):
            lists = [
                [torch.tensor([rank + 1, 5 * index + 2]) for index in range(2)] for _ in range(6)
            ]
            for tensors, op in zip(lists, ("SUM", "PRODUCT", "MIN", "BXOR"), strict=False):
                (options := dist.AllreduceOptions()).reduceOp = getattr(dist.ReduceOp, op)
                group.allreduce(tensors, options).wait()
            options = dist.BroadcastOptions()
            options.rootRank, options.rootTensor = 2, 1
            group.broadcast(lists[4], options).wait()
            gathered = [[torch.zeros(2, dtype=torch.int64) for _ in range(6)] for _ in range(2)]
            group.allgather(gathered, lists[5]).wait()
            results.append((lists, gathered))
        torch.testing.assert_close(*results)

    pool.run(3, None, None, body)


def test_every_dtype_of_this_torch_travels(pool):
    def body(rank):
        for dtype in sorted(
            {d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str
        ):
            if not str(dtype).startswith("torch.q"):  # Those cannot be made by a view.
                raw = torch.full((16,), rank % 2, dtype=torch.uint8)
                mon.broadcast(raw.view(dtype), 1)
                assert raw.tolist() == [1] * 16, dtype
        if hasattr(torch, "bcomplex32"):
            parts = torch.tensor([1.0, rank], dtype=torch.bfloat16)
            mon.all_reduce(parts.view(torch.bcomplex32))
            assert parts.tolist() == [3, 3]

    pool.run(3, None, None, body)


@pytest.mark.parametrize("library", [mon, dist], ids=["mon", "dist"])
def test_gather_single(pool, library):
    if not hasattr(library, "gather_single"):
        pytest.skip("needs torch 2.14")

    def body(rank, gather_single=library.gather_single):
        whole = torch.zeros(3, 2) if rank == 1 else None
        gather_single(torch.tensor([rank, 7.0]), whole, 1, async_op=True).wait()
        if rank == 1:
            assert whole.tolist() == [[0, 7], [1, 7], [2, 7]]
            with pytest.raises(ValueError, match="6 elements"):
                gather_single(torch.ones(2), torch.zeros(5), 1)

    pool.run(3, None, None, body)


def test_a_group_splits_and_reports_its_error(ranks):
    def body(rank):
        world, cpu = dist.group.WORLD, torch.device("cpu")
        part = world.split_group([0, 2] if rank != 1 else [1], group_name=f"part{rank % 2}")
        part.allreduce([total := torch.tensor(rank + 1)]).wait()
        assert (part.rank(), int(total)) == [(0, 4), (0, 2), (1, 4)][rank]
        backend = part._get_backend(cpu)
        assert backend.supports_splitting and backend.get_error() == native.ErrorType.SUCCESS
        if rank == 0:
            backend._set_default_timeout(timedelta(seconds=0.05))
            with pytest.raises(mon.MeshTimeoutError, match=r"0\.05 s"):
                part.allreduce([total]).wait()
            assert backend.get_error() == native.ErrorType.TIMEOUT
        mon.barrier()

    ranks(3).run(body)
