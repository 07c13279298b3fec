"""The arguments after the folder are the package and the strategy."""

import importlib
import sys

import torch
from common import loss_of, make_model, make_samples, report

fabric = importlib.import_module(sys.argv[2]).Fabric(
    accelerator="cpu", devices=2, strategy=sys.argv[3]
)
fabric.launch()
model, losses = make_model(), []
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
for step, batch in enumerate(
    fabric.setup_dataloaders(torch.utils.data.DataLoader(make_samples(), 2))
):
    with fabric.no_backward_sync(model, enabled=step % 2 == 0):
        fabric.backward(loss := loss_of(model, batch))
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
    losses.append(fabric.all_reduce(loss.detach()))
report([*losses, fabric.all_reduce(torch.tensor(4 * fabric.global_rank))])
