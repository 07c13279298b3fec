from datetime import timedelta

import torch
import torch.distributed as dist
from common import loss_of, make_model, make_samples, report

dist.init_process_group("gloo")
assert dist.get_backend() == dist.get_backend(dist.new_group([0, 1])) == dist.Backend.GLOO
dist.monitored_barrier(timeout=timedelta(seconds=60))
model = torch.nn.parallel.DistributedDataParallel(make_model())
optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
for batch in make_samples()[dist.get_rank() :: 2].split(4):
    optimizer.zero_grad()
    (loss := loss_of(model, batch)).backward()
    optimizer.step()
    losses.append(loss.item())
report(losses)
dist.destroy_process_group()
