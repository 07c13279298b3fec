"""Ranks train one classifier together. Run with: mesh run -n 2 examples/digits.py"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import mesh as mon

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--global-batch", type=int, default=60, help="shared equally by the ranks")
parser.add_argument("--save", metavar="FILE", help="where to write the final weights")
options = parser.parse_args()

mon.init()
first = mon.get_rank() == 0

images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
images = images.float() / 16
train, test = TensorDataset(images[:1500], labels[:1500]), (images[1500:], labels[1500:])
loader = mon.data_loader(train, max(1, options.global_batch // mon.get_world_size()), shuffle=True)

torch.manual_seed(mon.get_rank())  # It does not matter: every rank starts from rank 0's weights.
model = mon.distribute(nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for epoch in range(options.epochs):
    mean_loss = torch.zeros(())
    for batch, targets in loader:
        loss = nn.functional.cross_entropy(model(batch), targets)
        optimizer.zero_grad()
        loss.backward()  # Afterwards every .grad is the mean over the ranks.
        optimizer.step()
        mean_loss += loss.detach() / len(loader)
    mon.all_reduce(mean_loss, "avg")
    if first:
        print(f"epoch {epoch + 1:2}/{options.epochs}  loss {mean_loss:.4f}")

if first:
    accuracy = (model(test[0]).argmax(1) == test[1]).float().mean()
    print(f"accuracy on {len(test[1])} held-out digits: {accuracy:.1%}")
    if options.save:
        torch.save(model.state_dict(), options.save)
