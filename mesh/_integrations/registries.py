"""Enters mesh in Lightning's lists of strategies, once the program imports Lightning."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from mesh._integrations.after_import import after_import

# Each of Lightning's modules has a registry, for which one of mesh's modules has a class.
_REGISTRIES = [
    ("lightning.pytorch.strategies", "StrategyRegistry", "mesh.lightning", "MeshStrategy"),
    ("lightning.fabric.strategies", "STRATEGY_REGISTRY", "mesh.lightning", "MeshFabricStrategy"),
    ("pytorch_lightning.strategies", "StrategyRegistry", "mesh.pytorch_lightning", "MeshStrategy"),
    (
        "lightning_fabric.strategies",
        "STRATEGY_REGISTRY",
        "mesh.pytorch_lightning",
        "MeshFabricStrategy",
    ),
]


def register_strategies() -> None:
    for entry in _REGISTRIES:
        after_import(entry[0], functools.partial(_register, *entry))


def _register(their_module: str, registry: str, own_module: str, name: str) -> None:
    def make() -> Any:
        return getattr(importlib.import_module(own_module), name)()

    # The registry is missing if Lightning is being imported, and a plugin of it has imported mesh.
    if (found := getattr(sys.modules[their_module], registry, None)) is not None:
        found.register("mesh", make, description="mesh.distribute in place of DDP", override=True)
