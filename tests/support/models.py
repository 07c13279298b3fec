"""Models and training loops that gradient sync must get right, and their one-process answers."""

import copy
from contextlib import nullcontext

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mesh as mon

SIZE = 3


def batch(rank, step):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * rank + step))


class Plain(nn.Module):
    """A case says how to compute one rank's loss, and may change any other part of the loop."""

    tolerance = 1e-6
    set_to_none = True
    micro_batches = 1

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, rank, step):
        return self.c(self.b(self.a(x).tanh()).tanh())

    def losses(self, x, rank, step):
        return self(x, rank, step).square().mean()

    def before_step(self, step, optimizer):
        pass

    def after_backward(self):
        pass


class Branches(Plain):
    def forward(self, x, rank, step):
        return (self.a, self.b)[(rank + step) % 3 == 0](x) if step % 4 else self.c(x)


class GradientsZeroedInPlace(Branches):
    set_to_none = False


class Accumulated(Branches):
    micro_batches = 3


class FrozenTiedAndMixed(Plain):
    tolerance = 2e-2

    def __init__(self):
        super().__init__()
        self.a.bias.requires_grad_(False)
        self.b.weight = self.a.weight
        self.c.double()
        self.narrow = nn.Parameter(torch.randn(8).bfloat16())
        self.phase = nn.Parameter(torch.randn(8, dtype=torch.cfloat))
        self.count = nn.Parameter(torch.tensor(3), requires_grad=False)
        self.nothing = nn.Parameter(torch.empty(0))

    def forward(self, x, rank, step):
        return (
            self.c((self.b(self.a(x).tanh()) * self.narrow * self.phase).abs().double())
            + self.nothing.sum()
        )


class SparseEmbeddings(Plain):
    def __init__(self):
        super().__init__()
        self.table, self.sometimes, self.also_dense = (
            nn.Embedding(20, 8, sparse=True) for _ in range(3)
        )

    def forward(self, x, rank, step):
        ids = torch.tensor([rank, step, 7, 7])
        x = x + self.table(ids) + (self.sometimes(ids) if rank == 1 else 0)
        return self.a(
            x + (self.also_dense.weight.sum() / 50 if rank == 0 else self.also_dense(ids))
        )

    def after_backward(self):
        assert self.table.weight.grad.is_sparse and self.sometimes.weight.grad.is_sparse


class TwoForwardsWithBatchNorm(Plain):
    def __init__(self):
        super().__init__()
        self.b = nn.BatchNorm1d(8)

    def losses(self, x, rank, step):
        return super().losses(x, rank, step) + super().losses(x * 2 + 1, rank, step)


class CustomMethod(Plain):
    forward = None

    def losses(self, x, rank, step):
        return self.b(x).square().mean()


class Checkpointed(Plain):
    reentrant = False

    def forward(self, x, rank, step):
        def twice(x):
            return checkpoint(self.b, self.b(x).tanh(), use_reentrant=self.reentrant)

        x = self.a(x) if step % 2 else x.requires_grad_()
        for layer in (self.b, twice, self.c, self.b)[: 4 - rank]:
            x = checkpoint(layer, x.tanh(), use_reentrant=self.reentrant)
        return x


class CheckpointedReentrantly(Checkpointed):
    reentrant = True


class Clipped(Plain):
    def after_backward(self):
        nn.utils.clip_grad_norm_(self.parameters(), 0.05)


class Autocast(Plain):
    def losses(self, x, rank, step):
        with torch.autocast("cpu", torch.bfloat16):
            return self(x, rank, step).float().square().mean()


class ChannelsLast(Plain):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 6, 2).to(memory_format=torch.channels_last)

    def forward(self, x, rank, step):
        return self.conv(x.view(1, 2, 4, 4)) if rank or step % 2 else self.a(x)


class ViewsOfOneGradient(Plain):
    def forward(self, x, rank, step):
        weight = (
            self.a.weight.view(-1) + self.b.weight.view(-1) * (2 if rank else 1)
            if rank
            else self.a.weight.view(-1) + self.b.weight.view(-1)
        )
        return x @ weight.view(8, 8)


class UnfrozenLater(Plain):
    def __init__(self):
        super().__init__()
        self.a.requires_grad_(False)

    def before_step(self, step, optimizer):
        self.a.requires_grad_(step >= 2)
        self.b.requires_grad_(step != 3), self.c.requires_grad_(step != 3)


class NewHeadOnAFrozenBody(CustomMethod):
    def before_step(self, step, optimizer):
        if step == 2:
            torch.manual_seed(5)
            self.b = nn.Linear(8, 3)
            optimizer.add_param_group({"params": self.b.parameters()})
        if step == 4:
            self.load_state_dict(copy.deepcopy(self.state_dict()), assign=True)
            optimizer.add_param_group({"params": self.parameters()})


class ConvertedLater(Plain):
    def before_step(self, step, optimizer):
        if step == 3:
            self.double()
            optimizer.state.clear()

    def losses(self, x, rank, step):
        return super().losses(x.to(self.a.weight.dtype), rank, step)


CASES = [
    Plain,
    Branches,
    GradientsZeroedInPlace,
    Accumulated,
    FrozenTiedAndMixed,
    SparseEmbeddings,
    TwoForwardsWithBatchNorm,
    CustomMethod,
    Checkpointed,
    CheckpointedReentrantly,
    Clipped,
    Autocast,
    ChannelsLast,
    ViewsOfOneGradient,
    UnfrozenLater,
    NewHeadOnAFrozenBody,
    ConvertedLater,
]


def train(make, rank=None, size=SIZE):
    """With no rank, as one process. Returns the gradients of each step and the final weights."""
    torch.manual_seed(rank or 0)
    model = make()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # Made before distribute.
    if rank is not None:
        assert mon.distribute(model) is model
    history = []
    for step in range(6):
        model.before_step(step, optimizer)
        optimizer.zero_grad(model.set_to_none)
        for micro in range(model.micro_batches):
            shares = range(size) if rank is None else [rank]
            loss = sum(model.losses(batch(r, step + micro), r, step + micro) for r in shares) / len(
                shares
            )
            accumulates = rank is not None and micro < model.micro_batches - 1
            with mon.no_sync(model) if accumulates else nullcontext():
                loss.backward()
        model.after_backward()
        history.append(
            {
                name: p.grad.to_dense().clone()
                for name, p in model.named_parameters()
                if p.grad is not None
            }
        )
        optimizer.step()
    return history, dict(model.named_parameters()), dict(model.named_buffers())


def assert_like_one_process(results, make, size, tolerance):
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
    torch.testing.assert_close(
        results[0][:2], train(make, None, size)[:2], rtol=tolerance, atol=tolerance
    )
