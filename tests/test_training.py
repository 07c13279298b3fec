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
from support.ranks import TINY
from support.system import run
from torch import nn
from torch.utils.checkpoint import checkpoint

import mesh as mon
from mesh._train.inputs import move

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
