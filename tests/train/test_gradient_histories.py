"""Random models and random histories of training, against one process."""

from contextlib import nullcontext

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.ranks import TINY
from torch import nn
from torch.utils.checkpoint import checkpoint

import mesh as mon

WEIGHTS, WIDTH = 6, 8


class Failure(Exception):
    pass


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        raise Failure


class Model(nn.Module):
    """Each layer names its weights, so some are shared between layers and some are unused."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers
        self.first = nn.Parameter(torch.ones(WIDTH))
        self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 4 for _ in range(WEIGHTS))

    def layer(self, x, form, one, other):
        one, other = self.weights[one], self.weights[other]
        if form == "sum of views":  # Autograd gives both weights views of one gradient.
            one = (one.view(-1) + other.view(-1)).view(WIDTH, WIDTH)
        elif form == "halves":  # And here, views of different parts of one.
            one = torch.cat([one, other]).view(2, WIDTH, WIDTH).prod(0)
        return (x @ one).tanh()

    def forward(self, x, rank, fail_at=None):
        x = x * self.first
        for index, (form, one, other, reentrant, skipping) in enumerate(self.layers):
            if index == fail_at:
                x = Fails.apply(x)
            if rank in skipping and fail_at is None:
                continue
            if reentrant is None:
                x = self.layer(x, form, one, other)
            else:
                # Plain torch adds to aliased gradients twice when an inner pass reaches them again.
                x = checkpoint(self.layer, x, "plain", one, other, use_reentrant=reentrant)
        return x.square().mean()


def change(model, kind, index, seed):
    old = model.weights[index]
    fresh = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(seed)) / 4
    if kind == "freeze":
        old.requires_grad_(not old.requires_grad)
    elif kind == "replace":
        model.weights[index] = nn.Parameter(fresh)
    elif kind == "tie":
        model.weights[index] = model.weights[index - 1]
    elif kind == "reload":
        model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    else:
        del old
        torch.__future__.set_overwrite_module_params_on_conversion(True)
        model.float()
        torch.__future__.set_overwrite_module_params_on_conversion(False)


def backward(model, rank, seed, fail_at):
    x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(100 * seed + rank))
    loss = model(x, rank, fail_at)
    try:
        loss.backward()
    except Failure:
        return loss  # The graph stays alive.


def play(layers, history, size, rank=None):
    """The gradients after each step. With no rank, each is the mean over separate local models."""
    torch.manual_seed(0)
    model, results, graphs = Model(layers), [], []
    if rank is not None:
        mon.distribute(model)
    for step, (changes, passes, set_to_none) in enumerate(history):
        model.zero_grad(set_to_none)
        for kind, index in changes:
            graphs.clear()  # They would keep replaced parameters alive, which hides the change.
            change(model, kind, index, step)
            model.zero_grad()  # A conversion unties weights, and would leave them one gradient.
        shares = []
        for member in range(size) if rank is None else [rank]:
            model.zero_grad(set_to_none)
            for number, (fail_at, paused) in enumerate([*passes, (None, False)]):
                with mon.no_sync(model) if paused and rank is not None else nullcontext():
                    fail_at = None if fail_at is None else fail_at % len(layers)
                    graphs.append(backward(model, member, 10 * step + number, fail_at))
                for p in model.parameters() if rank is None else []:
                    p.grad = None if p.grad is None else p.grad.clone()
            shares.append(
                [p.grad.clone() if p.grad is not None else 0 * p for p in model.parameters()]
            )
        results.append([sum(parts).detach() / len(shares) for parts in zip(*shares, strict=True)])
    return results


INDEX = st.integers(0, WEIGHTS - 1)
LAYERS = st.tuples(
    st.sampled_from(["plain", "sum of views", "halves"]),
    INDEX,
    INDEX,
    st.sampled_from([None, None, False, True]),
    st.sets(st.integers(0, 2), max_size=1),
)
STEPS = st.tuples(
    st.lists(
        st.tuples(st.sampled_from(["freeze", "replace", "tie", "reload", "convert"]), INDEX),
        max_size=1,
    ),
    st.lists(st.tuples(st.none() | st.integers(0, 5), st.booleans()), max_size=3),
    st.booleans(),
)


@settings(max_examples=150)
@given(
    st.lists(LAYERS, min_size=1, max_size=6),
    st.lists(STEPS, min_size=2, max_size=5),
    st.sampled_from([(2, "0", None), (2, "1", None), (3, "1", None), (2, "1", [0, 1])]),
)
def test_every_gradient_is_the_mean_over_the_ranks(pool, layers, history, world):
    size, overlap, hosts = world
    if any(reentrant for _, _, _, reentrant, _ in layers):
        layers = [("plain", *layer[1:]) for layer in layers]
    results = pool.run(
        size, TINY | {"MESH_OVERLAP": overlap}, hosts, lambda r: play(layers, history, size, r)
    )
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
    torch.testing.assert_close(results[0], play(layers, history, size), rtol=1e-4, atol=1e-5)
