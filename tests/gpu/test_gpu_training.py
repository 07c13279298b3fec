"""Training on GPUs gives the result of one process on the CPU."""

import copy
import sys

import pytest
import torch
from support import gpu
from support.ranks import TINY
from support.system import EXAMPLES, MESH_RUN, run
from torch import nn

import mesh as mon

pytestmark = gpu.available


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 3), nn.Linear(3, 2))
        self.sometimes = nn.Linear(2, 2)
        self.register_buffer("seen", torch.zeros(2))

    def forward(self, batch, extra):
        output = self.layers(batch["x"])
        return (self.sometimes(output) if extra else output).square().mean()


def batch(rank, step):
    return {"x": torch.randn(4, 6, generator=torch.Generator().manual_seed(10 * step + rank))}


def compare_training(rank, wrap, steps=(4, 4)):
    torch.manual_seed(0)
    alone = Net()
    net = copy.deepcopy(alone)
    model = wrap(net)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, foreach=False) for m in (alone, net)]
    for step in range(max(steps)):
        stepping = [r for r in (0, 1) if step < steps[r]]
        optimizers[0].zero_grad()
        (sum(alone(batch(r, step), r == step % 3) for r in stepping) / len(stepping)).backward()
        optimizers[0].step()

    def train():
        for step in range(steps[rank]):
            optimizers[1].zero_grad()
            inputs = batch(rank, step)
            if model is not net:
                inputs = {"x": inputs["x"].to(mon.get_device())}
            model(inputs, rank == step % 3).backward()
            optimizers[1].step()

    if steps[0] == steps[1]:
        train()
    else:
        with mon.join(model, optimizers[1]):
            train()
    for ours, theirs in zip(net.parameters(), alone.parameters(), strict=True):
        assert ours.device == mon.get_device()
        torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-4, atol=1e-5)


def distribute(net):
    return mon.distribute(net, device="auto")


@pytest.mark.parametrize("overlap", ["auto", "0"])
def test_distribute_moves_the_inputs_and_averages_on_the_gpu(on_gpus, overlap):
    def body(rank):
        with torch.Stream(mon.get_device()):
            compare_training(rank, distribute)

    on_gpus(2, {"MESH_OVERLAP": overlap}).run(body)


def test_join(on_gpus):
    on_gpus(2).run(compare_training, distribute, (2, 4))


def test_a_model_may_lie_partly_on_the_cpu(ranks):
    def body(rank):
        model = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 1).to(mon.get_device())])
        mon.distribute(model)
        for _ in range(3):
            model.zero_grad()
            hidden = model[0](torch.full((2,), rank + 1.0))
            model[1](hidden.to(mon.get_device())).sum().backward()
        expected = model[0](torch.full((2,), 1.5))
        torch.testing.assert_close(model[1].weight.grad.cpu()[0], expected)
        torch.testing.assert_close(model[0].weight.grad[:, 0], 1.5 * model[1].weight.cpu()[0])

    ranks(2, TINY, gpus="shared").run(body)


def test_models_on_different_devices_sync_in_one_order(ranks):
    def body(rank):
        models = [mon.distribute(nn.Linear(1, 1), device=place) for place in ("auto", "cpu")]
        for _ in range(10):
            ordered = models[:: 1 - 2 * rank]
            sum(model(torch.full((1,), float(rank))).sum().cpu() for model in ordered).backward()
        return [model.weight.grad.item() for model in models]

    assert ranks(2, TINY, gpus="shared").run(body) == [[5, 5]] * 2


@gpu.real_only
def test_torchs_ddp_runs_on_the_backend(on_gpus):
    def wrap(net):
        return nn.parallel.DistributedDataParallel(
            net.to(mon.get_device()), find_unused_parameters=True
        )

    on_gpus(2).run(compare_training, wrap)


@gpu.real_only
def test_a_cpu_script_runs_unchanged_and_leaves_cuda_alone(script):
    path = script("""
        import torch, mesh as mon
        mon.init()
        model = mon.distribute(torch.nn.Linear(4, 1))
        model(torch.ones(4)).sum().backward()
        print(model.weight.grad.device, torch.cuda.is_initialized())
    """)
    assert run(*MESH_RUN, "-n", 2, path).stdout == "cpu False\n" * 2
    run(*MESH_RUN, "-n", 2, EXAMPLES / "ring.py")
    assert "passed" in run(sys.executable, "-m", "mesh", "doctor").stdout
