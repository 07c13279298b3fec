"""mon.distribute against one process that sees every rank's batch."""

import copy
import gc
import sys
import weakref
from collections import namedtuple
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import (
    CASES,
    SIZE,
    Autocast,
    Plain,
    assert_like_one_process,
    batch,
    train,
)
from support.ranks import TINY
from support.system import run
from torch import nn
from torch.utils.checkpoint import checkpoint

import mesh as mon
from mesh._train.inputs import move


def test_each_case_matches_one_process_and_replicas_stay_identical(trainers, subtests):
    world = trainers(SIZE)
    for case in CASES:
        with subtests.test(case.__name__):
            results = world.run(lambda rank, case: train(case, rank), case)
            assert_like_one_process(
                results, case, SIZE, 2e-3 if case is Autocast else case.tolerance
            )


class Graph(Plain):
    def __init__(self, nodes):
        super().__init__()
        self.nodes = nodes
        self.layers = nn.ModuleList(nn.Linear(8, 8, bias=index % 2 == 0) for index in range(4))

    def forward(self, x, rank, step):
        outputs = [self.a(x)]
        for layer, source, mode, skip in self.nodes:
            if (rank + step) % 4 not in skip:
                layer, value = self.layers[layer], outputs[source % len(outputs)].tanh()
                outputs.append(
                    layer(value) if mode is None else checkpoint(layer, value, use_reentrant=mode)
                )
        return sum(outputs[-2:])


NODES = st.tuples(
    st.integers(0, 3),
    st.integers(0, 9),
    st.sampled_from([None, None, False, True]),
    st.sets(st.integers(0, 3), max_size=2),
)


@settings(max_examples=40)
@given(
    st.lists(NODES, max_size=7),
    st.sets(st.integers(0, 3)),
    st.integers(2, 3),
    st.sampled_from("01"),
    st.booleans(),
    st.integers(1, 2),
)
def test_random_graphs_match_one_process(
    pool, nodes, frozen, size, overlap, set_to_none, micro_batches
):
    def make():
        model = Graph(nodes)
        model.set_to_none, model.micro_batches = set_to_none, micro_batches
        for index in frozen:
            model.layers[index].requires_grad_(False)
        return model

    results = pool.run(
        size, TINY | {"MESH_OVERLAP": overlap}, None, lambda rank: train(make, rank, size)
    )
    assert_like_one_process(results, make, size, 1e-5)


@pytest.mark.parametrize("how", ["compile, then distribute", "distribute, then compile"])
def test_torch_compile(ranks, how):
    def body(rank):
        torch.manual_seed(rank)
        model = nn.Linear(8, 2)
        steps = [
            lambda m: torch.compile(m, backend="aot_eager", fullgraph=True),
            lambda m: mon.distribute(m, device="cpu"),
        ]
        first, second = steps if how.startswith("compile") else steps[::-1]
        compiled = second(first(model))
        with mon.no_sync(compiled):
            compiled(batch(rank, 0)).sum().backward()
        compiled(batch(rank, 1)).sum().backward()
        return model.weight.grad[0]

    expected = sum(batch(rank, step).sum(0) for rank in range(2) for step in range(2)) / 2
    torch.testing.assert_close(ranks(2).run(body), [expected] * 2)


def test_two_models_with_two_optimizers(trainers):
    def gan(shares, distribute):
        torch.manual_seed(shares[0])
        maker, judge = distribute(nn.Linear(8, 8)), distribute(nn.Linear(8, 8))
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (maker, judge)]
        for step in range(6):
            optimizer = optimizers[step % 2]
            optimizer.zero_grad()
            # The ranks' backward passes reach the two models in opposite orders.
            outputs = [
                maker(judge(batch(r, step))) if r else judge(maker(batch(r, step))) for r in shares
            ]
            torch.stack(outputs).square().mean().backward()
            optimizer.step()
        return maker.state_dict(), judge.state_dict()

    results = trainers(2).run(lambda rank: gan([rank], mon.distribute))
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)
    torch.testing.assert_close(results[0], gan([0, 1], lambda model: model))


def test_what_must_not_communicate_does_not(trainers):
    def body(rank):
        model = mon.distribute(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
        for step in range(2):
            model(batch(rank, step)).square().sum().backward()
        kept = [model[0].weight.grad, model[0].bias.grad.numpy()]
        before = copy.deepcopy(kept)
        model.zero_grad()
        if rank == 1:
            torch.autograd.grad(model(batch(0, 0)).sum(), list(model.parameters()))
            copy.deepcopy(model)(batch(0, 0)).sum().backward()
            model.eval()(batch(0, 0))
        model.train()(batch(rank, 2)).square().sum().backward()
        torch.testing.assert_close(kept, before, rtol=0, atol=0)
        return model.state_dict()

    first, second = trainers(2).run(body)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["1.num_batches_tracked"] == 3


def test_a_saved_model_loads_without_mesh(ranks, tmp_path):
    def body(rank):
        model = mon.distribute(nn.Sequential(nn.Linear(8, 2)), device="cpu")
        model(batch(rank, 0)).sum().backward()
        torch.save(model, tmp_path / f"{rank}.pt")

    ranks(2).run(body)
    program = (
        "import sys, torch; sys.modules['mesh'] = None; "
        "print(torch.load('1.pt', weights_only=False)(torch.ones(8)).shape)"
    )
    assert run(sys.executable, "-c", program, cwd=tmp_path).stdout == "torch.Size([2])\n"


def test_a_dropped_model_is_freed_and_a_dropped_container_keeps_syncing(trainers):
    def body(rank):
        part = nn.Linear(8, 1)
        mon.distribute(nn.ModuleList([part, nn.Linear(2, 2)]))
        gc.collect()
        part(torch.full((8,), float(rank))).backward()
        gradient, reference = part.weight.grad.unique().tolist(), weakref.ref(part.weight)
        del part
        gc.collect()
        return gradient, reference()

    assert trainers(2).run(body) == [([0.5], None)] * 2


def test_parameters_added_with_different_values_become_the_first_ranks(trainers):
    def body(rank):
        model = mon.distribute(Plain())
        for step in range(3):
            if step == 2:
                model.b.bias = nn.Parameter(torch.full((8,), float(rank)))
            model.losses(batch(rank, step), rank, step).backward()
        return model.b.bias.detach(), model.b.bias.grad

    first, second = trainers(2).run(body)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first[0].eq(0).all()


def test_a_cache_of_each_ranks_own_size_is_left_alone(trainers):
    def body(rank):
        model = nn.Linear(8, 1)
        model.register_buffer("cache", torch.zeros(1), persistent=False)
        model.register_buffer("positions", torch.full((3,), rank).expand(2, 3))
        mon.distribute(model)
        for step in range(3):
            model.cache = torch.full((1 + rank * step,), 7.0 + rank)
            model(batch(rank, step)).sum().backward()
        return model.cache.tolist(), model.positions.unique().tolist()

    assert trainers(2).run(body) == [([7], [0]), ([8] * 3, [0])]


def test_models_that_differ_are_refused_by_name(trainers):
    def body(rank):
        with pytest.raises(
            mon.MismatchError,
            match=r"rank 0 has the parameter '1.weight' of shape \[2, 8\].*rank 1 has .*\[3, 8\]",
        ):
            mon.distribute(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2 + rank)))
        with pytest.raises(ValueError, match="run the model once"):
            mon.distribute(nn.LazyLinear(2))
        model = mon.distribute(Plain())
        if rank == 1:
            model.extra = nn.Parameter(torch.ones(1))
        with pytest.raises(mon.MismatchError, match="'extra'"):
            model.losses(batch(rank, 0), rank, 0).backward()

    trainers(2).run(body)


def test_an_optimizer_inside_backward_is_refused(ranks):
    def body(rank):
        model = mon.distribute(nn.Linear(8, 1))
        model.weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
        with pytest.raises(mon.MeshError, match="would drift"):
            model(batch(rank, 0)).sum().backward()
        model = nn.Linear(8, 1)
        optimizer = torch.optim.SGD([model.bias])
        model.bias.register_post_accumulate_grad_hook(lambda p: optimizer.step())
        with pytest.raises(mon.MeshError, match="would drift"):
            mon.distribute(model)(batch(rank, 0)).sum().backward()

    ranks(2).run(body)


def test_training_goes_on_after_a_backward_that_raised_on_every_rank(trainers):
    def body(rank):
        model = mon.distribute(Plain())
        for step in range(4):
            model.zero_grad()
            x = batch(rank, step).requires_grad_()
            if step == 2:
                x.register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError) if step == 2 else nullcontext():
                model.losses(x, rank, step).backward()
        alone = copy.deepcopy(model)
        alone.zero_grad()
        alone.losses(torch.cat([batch(0, 3), batch(1, 3)]), 0, 0).backward()
        torch.testing.assert_close(
            [p.grad for p in model.parameters()], [p.grad for p in alone.parameters()]
        )

    trainers(2).run(body)


def test_inputs_move_inside_containers():
    @dataclass(frozen=True)
    class Batch:
        images: torch.Tensor
        name: str

    pair, one = namedtuple("Pair", "left right"), torch.ones(1)
    original = {
        "list": [one, (one, 3)],
        "batch": Batch(one, "x"),
        "pair": pair(one, None),
        "plain": [1],
    }
    moved = move(original, torch.device("meta"))
    tensors = [moved["list"][0], moved["list"][1][0], moved["batch"].images, moved["pair"].left]
    assert all(tensor.is_meta for tensor in tensors) and moved["plain"] is original["plain"]
    assert original["batch"].images is one and move(original, torch.device("cpu")) is original


def test_gradients_of_another_dtype_or_of_none(trainers):
    class Ignores(torch.autograd.Function):
        @staticmethod
        def forward(context, x, unused):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient, None

    def body(rank):
        model = nn.ParameterList(torch.ones(60).bfloat16() for _ in range(9))
        for parameter in list(model)[2:]:
            parameter.grad_dtype = torch.float32
        mon.distribute(model)
        for _ in range(2):
            model.zero_grad()
            Ignores.apply(sum(list(model)[1:]) * rank, model[0]).sum().backward()
        return [None if p.grad is None else (p.grad.dtype, p.grad.unique().item()) for p in model]

    assert trainers(2).run(body) == [[None, (torch.bfloat16, 0.5), *[(torch.float32, 0.5)] * 7]] * 2


def test_changes_that_bypass_registration_are_synced_or_raise(ranks):
    def body(rank):
        model = mon.distribute(nn.Sequential(nn.Linear(8, 2, bias=False)))
        model[0].weight.data = torch.randn(3, 8)
        model(batch(rank, 0)).sum().backward()
        model.requires_grad_(False).insert(1, nn.Linear(3, 1))
        optimizer = torch.optim.SGD(model.parameters())
        with pytest.raises(mon.MeshError, match=r"Call distribute\(model\) again"):
            for step in range(2):
                model(batch(rank, step)).sum().backward()
                optimizer.step()
        return model[0].weight

    assert torch.equal(*ranks(2).run(body))


def test_models_that_share_a_trunk_and_heads_that_only_no_sync_reached(trainers):
    def body(rank):
        trunk, heads = Plain(), [nn.Linear(8, 1), nn.Linear(8, 1)]
        models = [mon.distribute(nn.ModuleList([trunk, head])) for head in heads]
        for step in range(4):
            with mon.no_sync(models[0]), mon.no_sync(models[1]):
                heads[0](batch(rank, step)).sum().backward()
            heads[1](
                trunk(batch(rank, step), rank, step) if step % 2 else batch(rank, step)
            ).sum().backward()
        return [p.grad for model in models for p in model.parameters()]

    torch.testing.assert_close(*trainers(2).run(body), rtol=0, atol=0)


def test_a_stray_backward_on_one_rank_never_passes_for_a_later_one(trainers):
    def body(rank):
        model = mon.distribute(nn.Linear(100, 1))
        seen = []
        for step in range(5):
            model.zero_grad()
            try:
                mon.barrier() if (step, rank) == (2, 0) else model(
                    torch.full((100,), float(step))
                ).backward()
                seen.append(model.weight.grad.unique().item())
            except mon.MeshError:
                seen.append(None)
        return seen

    first, second = trainers(2).run(body)
    assert first == second and first in ([0, 1, None, 3, 4], [0, 1, None, None, 4])


def test_a_loader_that_one_rank_peeked_at_is_reported(ranks):
    def body(rank):
        model, loader = (
            mon.distribute(nn.Linear(8, 1)),
            mon.data_loader(torch.ones(8, 8), 2, shuffle=True),
        )
        if rank == 0:
            next(iter(loader))
        with pytest.warns(RuntimeWarning, match="different epochs"):
            for x in loader:
                model(x).sum().backward()

    ranks(2).run(body)
