"""Ranks that run different numbers of steps."""

from contextlib import nullcontext

import pytest
import torch
from support.models import Branches, Plain, batch

import mesh as mon


def uneven_run(counts, shares, distribute, join):
    torch.manual_seed(shares[0])
    model = distribute(Branches())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for _ in range(2):
        with join(model, optimizer, scheduler):
            for step in range(max(counts[rank] for rank in shares)):
                stepping = [rank for rank in shares if step < counts[rank]]
                optimizer.zero_grad()
                (
                    sum(model.losses(batch(r, step), r, step) for r in stepping) / len(stepping)
                ).backward()
                optimizer.step()
                scheduler.step()
    return (
        model.state_dict(),
        optimizer.state_dict()["state"],
        scheduler.get_last_lr(),
        [p.grad for p in model.parameters()],
    )


@pytest.mark.parametrize("counts", [(5, 6), (0, 4, 2)])
def test_join_leaves_weights_and_optimizer_state_equal(trainers, counts):
    results = trainers(len(counts)).run(
        lambda rank: uneven_run(counts, [rank], mon.distribute, mon.join)
    )
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
    torch.testing.assert_close(
        results[0], uneven_run(counts, range(len(counts)), lambda m: m, lambda *_: nullcontext())
    )


@pytest.mark.parametrize("short_rank_then", ["exits", "enters a barrier"])
def test_five_batches_against_six_without_join(trainers, short_rank_then):
    def body(rank):
        model = mon.distribute(Plain())
        for step in range(5):
            model.losses(batch(rank, step), rank, step).backward()
        if rank == 0 and short_rank_then == "exits":
            return mon.shutdown()
        with pytest.raises(mon.MeshError, match=r"(?s)rank 0.*mesh\.join"):
            mon.barrier() if rank == 0 else model.losses(batch(rank, 5), rank, 5).backward()

    trainers(2).run(body)


def test_a_collective_that_a_finished_rank_cannot_answer_names_join(trainers):
    def body(rank):
        model = mon.distribute(Plain())
        with (
            pytest.raises(mon.MismatchError, match=r"(?s)all_reduce.*mesh\.join block"),
            mon.join(model),
        ):
            for step in range(1 + rank):
                model.losses(batch(rank, step), rank, step).backward()
                mon.all_reduce(torch.ones(1))

    trainers(2).run(body)


@pytest.mark.parametrize("counts", [(3, 3), (2, 5), (4, 0, 2)])
def test_join_with_a_sharded_optimizer(ranks, counts):
    def train(shares):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        torch.manual_seed(0)
        model, alone = Plain(), len(shares) > 1
        if alone:
            optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        else:
            mon.distribute(model)
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        def closure():
            optimizer.zero_grad()
            losses = [model.losses(batch(r, step), r, step) for r in shares if step < counts[r]]
            (sum(losses) / len(losses)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01 * (1 + step))

        for _ in range(2):
            with nullcontext() if alone else mon.join(model, optimizer, scheduler):
                for step in range(max(counts[rank] for rank in shares)):
                    optimizer.step(closure) if step % 2 else (closure(), optimizer.step())
                    scheduler.step()
        return model.state_dict(), optimizer.param_groups[0]["lr"]

    results = ranks(len(counts)).run(lambda rank: train([rank]))
    torch.testing.assert_close(results, [results[0]] * len(counts), rtol=0, atol=0)
    torch.testing.assert_close(results[0], train(range(len(counts))))
