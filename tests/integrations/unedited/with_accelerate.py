import torch
from accelerate import Accelerator
from common import loss_of, make_model, make_samples, report

accelerator, model = Accelerator(cpu=True), make_model()
model, optimizer, loader = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=0.1),
    torch.utils.data.DataLoader(make_samples(), 4),
)
losses = []
for batch in loader:
    optimizer.zero_grad()
    accelerator.backward(loss := loss_of(model, batch))
    optimizer.step()
    losses += accelerator.gather(loss.detach()).tolist()
report(losses)
accelerator.end_training()
