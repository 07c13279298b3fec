"""As mesh.lightning, for programs that import pytorch_lightning or lightning_fabric."""

from __future__ import annotations

from mesh._integrations import strategies as _mesh

try:
    from lightning_fabric.strategies import ddp as _fabric
    from pytorch_lightning import strategies as _trainer
except ImportError as error:
    raise ImportError("mesh's strategies need Lightning: pip install lightning") from error

__all__ = ["MeshFabricStrategy", "MeshStrategy"]


class MeshStrategy(_mesh.ForTrainer, _trainer.DDPStrategy):
    """Data-parallel training with mesh.distribute in place of DDP. Nothing is wrapped."""


class MeshFabricStrategy(_mesh.ForFabric, _fabric.DDPStrategy):
    """As MeshStrategy, for Fabric."""
