"""What mesh changes in Lightning's DDP strategies, whichever of its two packages they come from."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from mesh._errors import MeshError
from mesh._runtime import ranks, world
from mesh._settings import Timeout
from mesh._train.api import distribute, no_sync

if TYPE_CHECKING:
    _Strategy = Any
else:
    _Strategy = object

_NEED_DDP = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")


class _OnMesh(_Strategy):  # type: ignore[misc]
    strategy_name = "mesh"

    def __init__(self, *, timeout: Timeout = None, **plugins: Any) -> None:
        """`plugins` are Lightning's own: accelerator, cluster_environment and so on."""
        if refused := [name for name in _NEED_DDP if plugins.get(name) is not None]:
            raise TypeError(
                f"MeshStrategy cannot honour {', '.join(refused)}, because it does not use DDP. "
                'To keep DDP and run it on mesh, use DDPStrategy(process_group_backend="mesh")'
            )
        if (backend := plugins.pop("process_group_backend", None)) not in (None, world.BACKEND):
            raise TypeError(f"MeshStrategy runs on mesh: remove process_group_backend={backend!r}")
        super().__init__(process_group_backend=world.BACKEND, **plugins)
        if self._ddp_kwargs:
            raise TypeError(
                f"MeshStrategy needs none of DDP's flags: remove {', '.join(self._ddp_kwargs)}"
            )
        self._mesh_timeout = timeout

    def _fabric_module(self, name: str) -> Any:
        is_unified = any(base.__module__.startswith("lightning.") for base in type(self).__mro__)
        return importlib.import_module(f"lightning{'.' if is_unified else '_'}fabric.{name}")

    def _start_mesh(self) -> None:
        cluster = self.cluster_environment
        actual = {"get_rank": self.global_rank, "get_world_size": self.world_size}
        for getter, answer in ranks.take_early_answers():
            if answer != actual[getter]:
                warnings.warn(
                    f"mesh.{getter}() answered {answer} before Lightning started the other "
                    f"ranks, and is now {actual[getter]}. Start the script with "
                    f"`mesh run -n {self.world_size}`, which "
                    "gives the final values from the first line",
                    RuntimeWarning,
                    stacklevel=3,
                )
        if world.is_initialized() and ranks.get_world_size() == 1 < self.world_size:
            world.shutdown()  # The script called init() while it was still alone.
        if self.world_size > 1:
            os.environ.setdefault("MASTER_ADDR", cluster.main_address)
            os.environ.setdefault("MASTER_PORT", str(cluster.main_port))
        world.init(
            rank=self.global_rank,
            world_size=self.world_size,
            device=self.root_device,
            timeout=self._mesh_timeout,
        )
        if ranks.get_world_size() != self.world_size:
            raise MeshError(
                f"mesh has {ranks.get_world_size()} ranks, but Lightning has {self.world_size}"
            )


def _reduce(reduce: Callable[..., Any], tensor: Any, group: Any, reduce_op: Any) -> Any:
    averages = isinstance(reduce_op, str) and reduce_op.lower() in ("mean", "avg")
    if averages and isinstance(tensor, torch.Tensor) and not tensor.is_floating_point():
        # mesh refuses to round a mean in silence. Lightning does round it, on other backends.
        total = reduce(tensor, group, "sum")
        return total.copy_(total / ranks.get_world_size(group))
    return reduce(tensor, group, reduce_op)


class ForTrainer(_OnMesh):
    def setup_distributed(self) -> None:
        """Starts mesh, in place of torch's process group."""
        self._fabric_module("utilities.seed").reset_seed()
        self.set_world_ranks()
        self._start_mesh()

    def configure_ddp(self) -> None:
        """Distributes the module, and leaves it unwrapped."""
        distribute(self.model)

    @contextmanager
    def block_backward_sync(self) -> Generator[None]:
        """Only accumulates the gradients in this block."""
        with no_sync(self.model):
            yield

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Reduces a tensor over the ranks, as Lightning's own strategies do."""
        return _reduce(super().reduce, tensor, group, reduce_op)


class _SyncControl:
    def no_backward_sync(self, module: Any, enabled: bool) -> AbstractContextManager[None]:
        return no_sync(module) if enabled else nullcontext()


class ForFabric(_OnMesh):
    def __init__(self, *, timeout: Timeout = None, **plugins: Any) -> None:
        """`plugins` are Fabric's own: accelerator, cluster_environment and so on."""
        super().__init__(timeout=timeout, **plugins)
        self._backward_sync_control: Any = _SyncControl()

    def _setup_distributed(self) -> None:
        self._set_world_ranks()
        self._start_mesh()

    def setup_module(self, module: torch.nn.Module) -> Any:
        """Distributes the module, and leaves it unwrapped."""
        return distribute(module)

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Reduces a tensor over the ranks, as Fabric's own strategies do."""
        return _reduce(super().all_reduce, tensor, group, reduce_op)
