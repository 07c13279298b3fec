import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mesh as mon


def make(shape, options):
    torch.manual_seed(0)
    norm = [nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d][len(shape)]
    model = nn.Sequential(nn.PReLU(), norm(3, **options)).double()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def run(model, batches, rows, factor):
    """Two steps, and then an evaluation."""
    results = []
    for batch in batches:
        own = batch[rows].clone().requires_grad_()
        output = model(own)
        (output * output.detach().sin()).sum().mul(factor).backward()
        results += [output.detach(), own.grad / factor]
    if model[1].track_running_stats:
        results.append(model.eval()(batches[0][rows]).detach())
    return results, [p.grad for p in model.parameters()], model.state_dict()


@settings(max_examples=25)
@given(
    counts=st.lists(st.integers(0, 4), min_size=3, max_size=3).filter(lambda c: sum(c) > 1),
    shape=st.lists(st.integers(1, 3), max_size=3),
    options=st.fixed_dictionaries(
        {
            "affine": st.booleans(),
            "track_running_stats": st.booleans(),
            "momentum": st.sampled_from([0.1, None]),
        }
    ),
)
def test_it_equals_batch_norm_on_all_samples_in_one_process(pool, counts, shape, options):
    generator = torch.Generator().manual_seed(0)
    batches = torch.randn(2, sum(counts), 3, *shape, generator=generator).double()
    rows = [slice(sum(counts[:rank]), sum(counts[: rank + 1])) for rank in range(3)]

    def body(rank):
        model = mon.SyncBatchNorm.convert_sync_batchnorm(make(shape, options))
        return run(mon.distribute(model), batches, rows[rank], 3)

    results, *rest = run(make(shape, options), batches, slice(None), 1)
    for own_rows, (own, *own_rest) in zip(rows, pool.run(3, None, None, body), strict=True):
        torch.testing.assert_close(own, [result[own_rows] for result in results])
        torch.testing.assert_close(own_rest, rest)


def test_low_precision_a_large_mean_subgroups_and_ddp(pool):
    data = torch.randn(3, 8, 2, generator=torch.Generator().manual_seed(0))

    def expect(whole, rank):
        return nn.BatchNorm1d(2).double()(whole.flatten(0, 1).double()).view(-1, 8, 2)[rank]

    def body(rank):
        layer, far = mon.SyncBatchNorm(2), data + 10_000
        torch.testing.assert_close(layer(far[rank]).double(), expect(far, rank), atol=2e-3, rtol=0)
        low = data.bfloat16()
        torch.testing.assert_close(copy.deepcopy(layer)(low[rank]), expect(low, rank).bfloat16())
        wrapped = nn.parallel.DistributedDataParallel(layer)
        torch.testing.assert_close(wrapped(data[rank]), expect(data, rank).float())
        if rank < 2:
            pair = mon.SyncBatchNorm(2, process_group=mon.new_group([0, 1]))
            torch.testing.assert_close(pair(data[rank]), expect(data[:2], rank).float())
        with pytest.raises(ValueError, match="all ranks have 1"):
            layer(data[0, : int(rank == 0)])
        with pytest.raises(ValueError, match=r"shape \(N, 2, ...\), not \(8, 3\)"):
            layer(torch.ones(8, 3))

    pool.run(3, None, None, body)
