"""The arguments after the folder are the package and the strategy."""

import importlib
import sys

import torch
from common import loss_of, make_model, make_samples, report

lightning, losses = importlib.import_module(sys.argv[2]), []


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, batch):
        losses.append(loss := loss_of(self.model, batch))
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy=sys.argv[3],
    max_epochs=2,
    accumulate_grad_batches=2,
    **quiet,
)
trainer.fit(Module(), torch.utils.data.DataLoader(make_samples(), 4))
report([loss.item() for loss in losses])
