"""Every private name of torch.distributed that mesh uses."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# torch has no way to say "no timeout". The engine takes this for one.
_CENTURY = timedelta(days=36525)


def to_timedelta(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, _CENTURY.total_seconds()))


def default_store() -> dist.Store:
    store: dist.Store = c10d._get_default_store()
    return store


def is_registered(group: dist.ProcessGroup) -> bool:
    return group in c10d._world.pg_map


def registered_groups() -> list[dist.ProcessGroup]:
    return list(c10d._world.pg_map)


def register_group(
    ranks: list[int],
    name: str,
    backend: str,
    options: object,
    timeout: timedelta,
    description: str | None,
) -> dist.ProcessGroup:
    """As dist.new_group, but under our name, so that torch's count of groups stays as it is."""
    helper: Any = c10d._new_process_group_helper
    group: dist.ProcessGroup = helper(
        len(ranks),
        ranks.index(dist.get_rank()),
        ranks,
        dist.Backend(backend),
        default_store(),
        name,
        backend_options=options,
        timeout=timeout,
        group_desc=description,
    )[0]
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def cpu_backend(group: dist.ProcessGroup) -> object:
    cpu = torch.device("cpu")
    backend = group._get_backend(cpu) if cpu in group._device_types else None
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.


def backends_by_device(backend: str) -> dict[str, str]:
    config = c10d.BackendConfig(dist.Backend(backend))
    return {device: str(name) for device, name in config.get_device_backend_map().items()}


def rename_backend(group: dist.ProcessGroup, name: str) -> None:
    """Makes get_backend() and get_backend_config() answer as if the group had been made so."""
    c10d._world.pg_map[group] = (name, c10d._world.pg_map[group][1])
    c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(dist.Backend(name)))


def wrap(function: str, wrapper: Callable[[Any], Any]) -> None:
    """Replaces a function of torch's. This is only for the drop-in mode."""
    setattr(c10d, function, wrapper(getattr(c10d, function)))


def functional_collectives() -> Any:
    from torch.distributed import _functional_collectives

    return _functional_collectives


def await_functional(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor behind the result of a functional collective."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def device_mesh_from_groups(
    groups: list[dist.ProcessGroup],
    device_type: str,
    layout: torch.Tensor,
    names: tuple[str, ...] | None,
) -> DeviceMesh:
    from torch.distributed.device_mesh import DeviceMesh

    # from_group insists on names, which a DeviceMesh itself does not need.
    stand_ins = tuple(map(str, range(len(groups))))
    made = DeviceMesh.from_group(groups, device_type, layout, mesh_dim_names=names or stand_ins)
    made._mesh_dim_names = names
    return made
