"""MoCo's batch shuffle in Lightning. Run with: mesh run -n 2 examples/lightning_moco.py

The key encoder sees samples shuffled across the ranks, so that its BatchNorm statistics cannot give
away which key belongs to which query. With plain `python`, the same module trains on one device.
"""

import copy

import lightning
import torch
from torch import nn

import mesh as mon
from mesh.lightning import MeshStrategy


def shuffle_across_ranks(batch: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """This rank's part of all the ranks' samples, taken in the given order."""
    everyone = batch.new_empty(len(order), *batch.shape[1:])
    mon.all_gather_into_tensor(everyone, batch)
    return everyone[order.view(mon.get_world_size(), -1)[mon.get_rank()]]


class MoCo(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.ranks = mon.get_world_size()  # Known before any Trainer exists.
        self.query = nn.Sequential(
            nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 16)
        )
        self.key = copy.deepcopy(self.query).requires_grad_(False)

    @torch.no_grad()
    def encode_keys(self, views: torch.Tensor) -> torch.Tensor:
        for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
            key.lerp_(query, 0.1)
        order = torch.randperm(len(views) * self.ranks)
        mon.broadcast(order, src=0)
        keys = self.key(shuffle_across_ranks(views, order))
        return shuffle_across_ranks(keys, order.argsort())

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        first, second = (batch + 0.1 * torch.randn_like(batch) for _ in range(2))
        queries, keys = (
            nn.functional.normalize(x) for x in (self.query(first), self.encode_keys(second))
        )
        # Each query must pick its own key, which works only if the order was restored.
        loss = nn.functional.cross_entropy(queries @ keys.T / 0.1, torch.arange(len(batch)))
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch))
        return loss

    def on_train_epoch_end(self) -> None:
        loss = self.trainer.callback_metrics["loss"]
        if torch.distributed.get_rank() == 0:
            print(f"epoch {self.current_epoch + 1}: loss {loss:.3f}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.query.parameters(), lr=0.01)


if __name__ == "__main__":
    samples = torch.randn(1024, 16, generator=torch.Generator().manual_seed(0))
    trainer = lightning.Trainer(
        strategy=MeshStrategy(),
        accelerator="cpu",
        devices=mon.get_world_size(),
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(MoCo(), mon.data_loader(samples, 32, shuffle=True, drop_last=True))
