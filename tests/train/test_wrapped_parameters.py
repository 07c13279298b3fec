"""distribute() on models whose parameters are DTensors, or other wrapper subclasses."""

import pytest
import torch
from torch import nn

import mesh as mon


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.plain, self.up, self.down, self.rare = (nn.Linear(4, 4) for _ in range(4))
        self.never = nn.Linear(4, 4)

    def forward(self, x, uses_rare):
        x = self.down(self.up(self.plain(x)).tanh())
        return (self.rare(x) if uses_rare else x).square().mean()


def batch_of(replica, step):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * step + replica))


def train(model, replicas, steps=(0, 1, 2)):
    """Only the second replica uses `rare`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for step in steps:
        optimizer.zero_grad()
        losses = [model(batch_of(replica, step), replica == 1) for replica in replicas]
        (sum(losses) / len(replicas)).backward()
        optimizer.step()
    assert model.never.weight.grad is None


@pytest.mark.parametrize("overlap", "01")
def test_tensor_parallel_inside_data_parallel_matches_one_process(ranks, overlap):
    def body(rank):
        from torch.distributed.tensor import DTensor, Replicate
        from torch.distributed.tensor.parallel import (
            ColwiseParallel,
            RowwiseParallel,
            parallelize_module,
        )

        grid = mon.device_mesh([[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel(), "never": ColwiseParallel()}
        plan["rare"] = ColwiseParallel(output_layouts=Replicate())
        model = parallelize_module(Net(seed=rank // 2), grid["tp"], plan)
        with pytest.raises(mon.MismatchError, match=r"shard \[0\] of.*hold the same shards"):
            mon.distribute(model)
        mon.distribute(model, group=grid["dp"].get_group())
        train(model, [rank // 2])
        with mon.join(model):
            train(model, [rank // 2], range(3, 3 + rank // 2))
        return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]

    train(expected := Net(seed=0), [0, 1])
    train(expected, [1], [3])
    for result in ranks(4, {"MESH_OVERLAP": overlap}).run(body):
        torch.testing.assert_close(result, list(expected.parameters()))


def test_each_inner_tensor_of_a_wrapper_is_averaged(ranks):
    def body(rank):
        from torch.testing._internal.two_tensor import TwoTensor

        def pair(value):
            return TwoTensor(torch.full((2,), value), torch.full((2,), 10 * value))

        model = nn.Module()
        model.weight, model.buffer = nn.Parameter(pair(rank + 1.0)), nn.Buffer(pair(rank + 5.0))
        mon.distribute(model)
        model.buffer.add_(rank)
        with mon.no_sync(model):
            (model.weight * rank).sum().backward()
        model.weight.square().sum().backward()
        found = (model.weight, model.weight.grad, model.buffer)
        return [(tensor.a[0].item(), tensor.b[0].item()) for tensor in found]

    assert ranks(2).run(body) == [[(1, 10), (2.5, 20.5), (5, 50)]] * 2
