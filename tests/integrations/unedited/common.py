"""What these programs share. None of them knows of mesh."""

import json
import os
import sys

import torch
import torch.distributed as dist


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def make_samples():
    return torch.randn(32, 4, generator=torch.Generator().manual_seed(1))


def loss_of(model, batch):
    return (model(batch) - batch[:, :1]).square().mean()


def report(losses):
    """Writes this rank's losses, the backend's name, and what really carries CPU tensors."""
    carrier = type(dist.group.WORLD._get_backend(torch.device("cpu"))).__module__
    with open(os.path.join(sys.argv[1], f"{dist.get_rank()}.json"), "w") as file:
        json.dump([list(map(float, losses)), dist.get_backend(), carrier.split(".")[0]], file)
    dist.barrier()
