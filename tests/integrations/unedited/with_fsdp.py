import torch
import torch.distributed as dist
from common import loss_of, make_model, make_samples, report
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

model = fully_shard(make_model(), mesh=init_device_mesh("cpu", (2,)))
optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
for batch in make_samples()[dist.get_rank() :: 2].split(4):
    optimizer.zero_grad()
    (loss := loss_of(model, batch)).backward()
    optimizer.step()
    losses.append(loss.item())
report(losses)
dist.destroy_process_group()
