"""What could make a synced gradient wrong in silence gives the true mean, or raises."""

import time
from contextlib import nullcontext

import pytest
import torch
from support.models import batch
from support.ranks import TINY
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mesh as mon


def vectors(count):
    return nn.ParameterList(torch.zeros(80) for _ in range(count))


def test_gradients_that_are_views_of_other_tensors(trainers):
    def body(rank):
        first = nn.ParameterList([torch.zeros(4, 30), torch.zeros(1, 30)])
        first[0].register_post_accumulate_grad_hook(lambda p: (p.grad.norm(), None)[1])
        mon.distribute(first)
        second = mon.distribute(nn.ParameterList([torch.zeros(4, 30), torch.zeros(())]))
        for _ in range(3):
            first.zero_grad(), second.zero_grad()
            x = torch.zeros(2, 60, requires_grad=True)
            given = torch.full((120,), rank + 1.0)
            total = x.view(-1) + first[0].view(-1) + second[1]
            total = total + torch.cat([first[1], torch.zeros(3, 30)]).view(-1)
            (total + second[0].view(-1) if rank == 0 else total).backward(given)
            found = [t.unique().item() for t in (*(p.grad for p in first), second[0].grad)]
            assert found == [1.5, 1.5, 0.5]
            assert x.grad.eq(rank + 1).all() and given.eq(rank + 1).all()

    trainers(2).run(body)


def test_gradients_that_the_user_keeps_in_a_flat_buffer_are_averaged_there(trainers):
    def body(rank):
        model, flat = mon.distribute(vectors(2)), torch.zeros(2, 80)
        model[0].grad = flat[0]
        model[1].grad = torch.zeros(80)
        model[1].grad.data = flat[1]
        for _ in range(3):
            flat.zero_()
            ((model[0] + 2 * model[1]) * rank).sum().backward()
        return flat.unique(dim=1).tolist()

    assert trainers(2).run(body) == [[[0.5], [1]]] * 2


class TwoInnerPasses(torch.autograd.Function):
    @staticmethod
    def forward(context, x, model, failure):
        context.model, context.failure = model, failure
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            for parameter in context.model:
                if parameter is context.model[2] and context.failure == "escapes":
                    raise ZeroDivisionError
                term = parameter * 1
                if parameter is context.model[0] and context.failure == "is caught":
                    x = torch.ones(1, requires_grad=True)
                    x.register_hook(lambda _: 1 / 0)
                    with pytest.raises(ZeroDivisionError):
                        (x * 1 + 0 * parameter).sum().backward()
                term.backward(gradient)
        return None, None, None


@pytest.mark.parametrize("failure", ["escapes", "is caught"])
def test_an_error_in_a_node_that_runs_inner_passes(trainers, failure):
    def body(rank):
        model, kept, seen = mon.distribute(vectors(3)), [], []
        for step in range(4):
            model.zero_grad()
            x = torch.ones(80, requires_grad=True)
            kept.append((TwoInnerPasses.apply(x, model, step == 1 and failure) * rank).sum())
            try:
                kept[-1].backward()
                seen.append([p.grad.unique().item() for p in model])
            except ZeroDivisionError:
                pass
        return seen

    assert trainers(2).run(body) == [[[0.5] * 3] * (3 if failure == "escapes" else 4)] * 2


def chain_backward(model, scale, fail_at=None):
    x = torch.ones(80)
    for index, parameter in enumerate(model):
        x = x + parameter
        if index == fail_at:
            x.register_hook(lambda _: 1 / 0)
    (x * scale).sum().backward()


@pytest.mark.parametrize("where", [{}, {"hosts": [0, 1]}], ids=["one host", "two hosts"])
@pytest.mark.parametrize("agree", "01")
def test_a_failed_backward_keeps_what_was_accumulated_however_late_a_rank_is(ranks, where, agree):
    def body(rank):
        model = mon.distribute(vectors(5))
        chain_backward(model, 1)
        for late in (None, 0, 1):
            model.zero_grad()
            with mon.no_sync(model):
                chain_backward(model, 10 * rank)
            time.sleep(0.1 * (rank == late))
            with pytest.raises(ZeroDivisionError):
                chain_backward(model, 100 * rank, fail_at=0)
            mon.barrier()
            chain_backward(model, rank)
            assert [p.grad.unique().item() for p in model] == [5.5] + [55.5] * 4

    ranks(2, TINY | {"MESH_OVERLAP": "1", "MESH_AGREE": agree}, **where).run(body)


def test_ranks_whose_backward_fails_at_different_points_go_on(trainers):
    def body(rank):
        model = mon.distribute(vectors(5))
        for fail_at in (None, [0, 3], [4, 1], None):
            model.zero_grad()
            if fail_at:
                with pytest.raises(ZeroDivisionError):
                    chain_backward(model, 100, fail_at[rank])
                mon.barrier()
                model.zero_grad()
            chain_backward(model, rank)
            assert [p.grad.unique().item() for p in model] == [0.5] * 5

    trainers(2).run(body)


def test_a_backward_that_one_rank_repeats_gives_the_mean_or_raises_on_all(trainers):
    def body(rank):
        model, seen = mon.distribute(vectors(5)), []
        for step in range(6):
            if rank == 0 and step in (1, 3):
                time.sleep(0.05)
                with pytest.raises(ZeroDivisionError):
                    chain_backward(model, 100, fail_at=0)
            model.zero_grad()
            try:
                chain_backward(model, rank)
                seen.append(torch.cat([p.grad for p in model]).unique().item())
            except mon.MeshError as error:
                assert "not valid" in str(error) and step in (1, 3)
                seen.append(None)
        return seen

    first, second = trainers(2).run(body)
    assert first == second and set(first) <= {0.5, None}


def test_a_step_on_the_gradients_of_a_failed_backward_raises(trainers):
    def body(rank):
        model = mon.distribute(vectors(3))
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for context in (mon.no_sync(model), nullcontext()):
            with pytest.raises(ZeroDivisionError), context:
                chain_backward(model, rank + 1, fail_at=0)
            with pytest.raises(mon.MeshError, match=r"last backward\(\) failed"):
                optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
        chain_backward(model, rank + 1)
        optimizer.step()
        return [p.unique().item() for p in model]

    assert trainers(2).run(body) == [[-1.5] * 3] * 2


def test_changes_after_which_no_hook_would_fire(ranks):
    def hooks_cleared(model):
        for parameter in model.parameters():
            parameter._post_accumulate_grad_hooks.clear()

    def head_inserted(model):
        model.requires_grad_(False).insert(1, nn.Linear(2, 1))

    def lazy_head(model):
        model.requires_grad_(False).append(nn.LazyLinear(1))(batch(0, 0))

    def body(rank):
        for change in (hooks_cleared, head_inserted, lazy_head):
            model = mon.distribute(nn.Sequential(nn.Linear(8, 2)))
            model(batch(rank, 0)).sum().backward()
            change(model)
            model(batch(rank, 1)).sum().backward()
            with pytest.raises(mon.MeshError, match=r"Call distribute\(model\) again"):
                torch.optim.SGD(model.parameters()).step()

        model = mon.distribute(nn.Linear(8, 1))
        weights = {name: value.clone() for name, value in model.state_dict().items()}
        model.to("meta").to_empty(device="cpu").load_state_dict(weights)
        model(torch.full((8,), float(rank))).backward()
        return model.weight.grad.unique().item()

    assert ranks(2).run(body) == [0.5] * 2


def test_a_withdrawn_bucket_outlasts_the_groups_timeout(ranks):
    def body(rank):
        model = mon.distribute(vectors(5), group=mon.new_group(timeout=1))
        chain_backward(model, 1)
        with pytest.raises(ZeroDivisionError):
            chain_backward(model, 1, fail_at=3 * rank)
        time.sleep(1.2)
        mon.barrier()
        model.zero_grad()
        chain_backward(model, rank)
        return torch.cat([p.grad for p in model]).unique().item()

    assert ranks(2, TINY | {"MESH_OVERLAP": "1"}).run(body) == [0.5] * 2


def test_compiled_autograd_is_refused(ranks):
    def body(rank):
        from torch._dynamo import compiled_autograd

        loss = mon.distribute(nn.Linear(8, 1))(batch(rank, 0)).sum()
        with (
            pytest.raises(mon.MeshError, match="compiled autograd"),
            compiled_autograd._enable(lambda graph: graph),
        ):
            loss.backward()

    ranks(2).run(body)


class Experts(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.gate = nn.Linear(1, 1, bias=False)
        self.expert = nn.Linear(1, 1 + rank, bias=False)
        self.register_buffer("load", torch.tensor(rank))
        nn.init.constant_(self.expert.weight, 10.0 + rank)
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
            self, ["expert.weight", "load"]
        )

    def forward(self, x):
        return self.gate(x).sum() + self.expert(x).sum()


@pytest.mark.parametrize("nested", [False, True])
def test_what_is_marked_for_ddp_to_ignore_stays_each_ranks_own(trainers, nested):
    def body(rank):
        layer = Experts(rank)
        model = mon.distribute(nn.Sequential(layer) if nested else layer)
        expert, layer.expert = layer.expert.weight, nn.Sequential(layer.expert)  # A new name.
        optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=1e-9)
        with mon.join(model, optimizer):
            model(torch.tensor([1.0 + 2 * rank])).backward()
            optimizer.step()
        own = (expert, expert.grad, optimizer.state[expert]["momentum_buffer"], layer.load)
        return layer.gate.weight.grad.item(), [tensor.unique().item() for tensor in own]

    assert trainers(2).run(body) == [(2, [9, 1, 1, 0]), (2, [8, 3, 3, 1])]
