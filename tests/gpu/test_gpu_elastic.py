"""Training on GPUs outlives a rank, and ends as one undisturbed process on the CPU does."""

import functools
import os
import time
from contextlib import closing

import pytest
import torch
from support import gpu
from support.elastic import Job, die
from support.ranks import RankFailed
from torch import nn

import mesh as mon

pytestmark = gpu.available
SAMPLES = torch.randn(48, 4, generator=torch.Generator().manual_seed(1))
BATCH, EPOCHS = 12, 2


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, foreach=False)


def train_alone():
    optimizer = make_optimizer(model := make_model())
    for batch in SAMPLES.split(BATCH) * EPOCHS:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def train(rank, variables, dies):
    os.environ.update(variables)
    gpu.install()
    mon.init(device="auto")
    model = mon.distribute(make_model(), device="auto")
    optimizer = make_optimizer(model)
    loader = mon.data_loader(SAMPLES, global_batch_size=BATCH)

    def find_gradients(batch, is_last):
        optimizer.zero_grad()
        loss = model(batch).square().mean() * loader.weight
        if is_last:
            # The others' backward returns, but this GPU never gives its gradients.
            model[0].weight.register_post_accumulate_grad_hook(lambda _: gpu.sleep(30))
        loss.backward()
        if is_last:
            time.sleep(0.1)
            die()

    def loop():
        while loader.epoch < EPOCHS:
            for index, batch in enumerate(loader):
                closure = functools.partial(find_gradients, batch, dies and index == 2)
                optimizer.step(closure if variables["CLOSURE"] else closure())

    mon.elastic(loop, model, optimizer, loader, min_ranks=int(variables["MIN_RANKS"]))
    return {name: value.cpu() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("route", gpu.routes())
def test_a_step_whose_gradients_were_cut_short_is_taken_again(route):
    is_replaced = route != "hosts"
    common, each, hosts = gpu.variables(route, 3)
    common |= {"MESH_OVERLAP": "0", "MIN_RANKS": str(2 + is_replaced)}
    common["CLOSURE"] = "1" * (route == "distinct")
    variables = [common | (each[rank] if each else {}) for rank in range(3)]
    with closing(Job(3, hosts)) as job:
        job.start(lambda rank: train(rank, variables[rank], rank == 2))
        with pytest.raises(RankFailed, match="ended"):
            job.results([2])
        if is_replaced:
            job.start(lambda rank: train(rank, variables[rank], False), on=[2])
        for result in job.results(range(2 + is_replaced)):
            torch.testing.assert_close(result, train_alone(), rtol=1e-4, atol=1e-5)
