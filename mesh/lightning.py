"""Lightning on mesh: Trainer(strategy=mesh.lightning.MeshStrategy(), devices=2)."""

from __future__ import annotations

import os
import warnings
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import torch

import mesh
from mesh._runtime import ranks as _ranks
from mesh._runtime import world as _world
from mesh._settings import Timeout

try:
    from lightning.fabric.utilities.seed import reset_seed
    from lightning.pytorch.strategies import DDPStrategy
except ImportError as error:
    raise ImportError("mesh.lightning needs Lightning: pip install lightning") from error

__all__ = ["MeshStrategy"]

_NEED_DDP = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")


class MeshStrategy(DDPStrategy):
    """Data-parallel training with mesh.distribute in place of DDP. The module is not wrapped."""

    strategy_name = "mesh"

    def __init__(self, *, timeout: Timeout = None, **plugins: Any) -> None:
        """`plugins` are Lightning's own: accelerator, cluster_environment and so on."""
        if refused := [name for name in _NEED_DDP if plugins.get(name) is not None]:
            raise TypeError(
                f"MeshStrategy cannot honour {', '.join(refused)}, because it does not use DDP. "
                'To keep DDP and run it on mesh, use DDPStrategy(process_group_backend="mesh")'
            )
        if (backend := plugins.pop("process_group_backend", None)) not in (None, _world.BACKEND):
            raise TypeError(f"MeshStrategy runs on mesh: remove process_group_backend={backend!r}")
        super().__init__(process_group_backend=_world.BACKEND, **plugins)
        if self._ddp_kwargs:
            raise TypeError(
                f"MeshStrategy needs none of DDP's flags: remove {', '.join(self._ddp_kwargs)}"
            )
        self._mesh_timeout = timeout

    def setup_distributed(self) -> None:
        reset_seed()
        self.set_world_ranks()
        cluster = self.cluster_environment
        assert cluster is not None
        actual = {"get_rank": self.global_rank, "get_world_size": self.world_size}
        for getter, answer in _ranks.take_early_answers():
            if answer != actual[getter]:
                warnings.warn(
                    f"mesh.{getter}() answered {answer} before Lightning started the other "
                    f"ranks, and is now {actual[getter]}. Start the script with "
                    f"`mesh run -n {self.world_size}`, which "
                    "gives the final values from the first line",
                    RuntimeWarning,
                    stacklevel=2,
                )
        if mesh.is_initialized() and mesh.get_world_size() == 1 < self.world_size:
            mesh.shutdown()  # The script called init() while it was still alone.
        if self.world_size > 1:
            os.environ.setdefault("MASTER_ADDR", cluster.main_address)
            os.environ.setdefault("MASTER_PORT", str(cluster.main_port))
        mesh.init(
            rank=self.global_rank,
            world_size=self.world_size,
            device=self.root_device,
            timeout=self._mesh_timeout,
        )
        if mesh.get_world_size() != self.world_size:
            raise mesh.MeshError(
                f"mesh has {mesh.get_world_size()} ranks, but the Trainer has {self.world_size}"
            )

    def configure_ddp(self) -> None:
        assert self.model is not None
        mesh.distribute(self.model)

    @contextmanager
    def block_backward_sync(self) -> Generator[None]:
        assert self.model is not None
        with mesh.no_sync(self.model):
            yield

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        averages = isinstance(reduce_op, str) and reduce_op.lower() in ("mean", "avg")
        if averages and isinstance(tensor, torch.Tensor) and not tensor.is_floating_point():
            # mesh refuses to round a mean in silence. Lightning does round it, on other backends.
            total = super().reduce(tensor, group, "sum")
            return total.copy_(total / mesh.get_world_size(group))
        return super().reduce(tensor, group, reduce_op)
