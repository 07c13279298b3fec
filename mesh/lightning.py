"""Lightning on mesh: Trainer(strategy="mesh", devices=2), and the same for Fabric."""

from __future__ import annotations

import importlib.util

__all__ = ["MeshFabricStrategy", "MeshStrategy"]

if importlib.util.find_spec("lightning") is None:
    from mesh.pytorch_lightning import MeshFabricStrategy, MeshStrategy
else:
    from lightning.fabric.strategies import ddp as _fabric
    from lightning.pytorch import strategies as _trainer

    from mesh._integrations import strategies as _mesh

    class MeshStrategy(_mesh.ForTrainer, _trainer.DDPStrategy):  # type: ignore[no-redef]
        """Data-parallel training with mesh.distribute in place of DDP. Nothing is wrapped."""

    class MeshFabricStrategy(_mesh.ForFabric, _fabric.DDPStrategy):  # type: ignore[no-redef]
        """As MeshStrategy, for Fabric."""
