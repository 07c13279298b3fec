"""The everyday calls of torch.distributed that mesh has no name of its own for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from mesh._runtime import world
from mesh._runtime.groups import destroy_group, new_group
from mesh._runtime.ranks import get_rank
from mesh._settings import Timeout


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: Timeout = None,
    world_size: int = -1,
    rank: int = -1,
    store: dist.Store | None = None,
    group_name: str = "",
    pg_options: object = None,
    device_id: torch.device | int | None = None,
    enable_reconfigure: bool = False,
) -> None:
    """As init(), with torch's arguments. The world runs on mesh whatever `backend` names.

    `enable_reconfigure` is ignored, as by any backend of torch's that lacks that mode.
    """
    if init_method is not None and store is not None:
        raise ValueError("give 'init_method' or 'store', not both")
    if init_method not in (None, "env://"):
        store, rank, world_size = next(dist.rendezvous(init_method, rank, world_size))
    world.init(
        rank=None if rank == -1 else rank,
        world_size=None if world_size == -1 else world_size,
        store=store,
        device=device_id,
        timeout=timeout,
    )


def destroy_process_group(group: Any = None) -> None:
    """As destroy_group(), or for the world as shutdown()."""
    if group is not None and group is not dist.group.WORLD:
        return destroy_group(group)
    return world.shutdown()


def _or_world(group: Any) -> Any:
    return dist.group.WORLD if group is None else group


def get_global_rank(group: Any, group_rank: int) -> int:
    """The global rank of the group's member `group_rank`."""
    return dist.get_global_rank(_or_world(group), group_rank)


def get_group_rank(group: Any, global_rank: int) -> int:
    """The place of a global rank in the group."""
    return dist.get_group_rank(_or_world(group), global_rank)


def new_subgroups(
    group_size: int | None = None,
    group: Any = None,
    timeout: Timeout = None,
    backend: str | None = None,
    pg_options: object = None,
    group_desc: str | None = None,
) -> tuple[Any, list[Any]]:
    """Divide the group into equal parts, by default into its hosts. Returns own part and all."""
    session = world.current_session("new_subgroups")
    ranks = dist.get_process_group_ranks(_or_world(group))
    if group_size is None:
        hosts = dict.fromkeys(session.hosts[rank] for rank in ranks)
        parts = [[rank for rank in ranks if session.hosts[rank] == host] for host in hosts]
    elif group_size < 1 or len(ranks) % group_size:
        raise ValueError(f"group_size={group_size} does not divide the {len(ranks)} rank(s)")
    else:
        parts = [ranks[first : first + group_size] for first in range(0, len(ranks), group_size)]
    return new_subgroups_by_enumeration(parts, timeout, backend, pg_options, group_desc)


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Sequence[Sequence[int]],
    timeout: Timeout = None,
    backend: str | None = None,
    pg_options: object = None,
    group_desc: str | None = None,
) -> tuple[Any, list[Any]]:
    """Make a group of each list of ranks. Returns this rank's group, or None, and all of them."""
    listed = [rank for ranks in ranks_per_subgroup_list for rank in ranks]
    if not listed or len(set(listed)) != len(listed):
        raise ValueError(
            f"the lists must name some ranks, and none twice: {ranks_per_subgroup_list}"
        )
    groups = [
        new_group(ranks, timeout, backend, pg_options, group_desc=group_desc)
        for ranks in ranks_per_subgroup_list
    ]
    own = (
        g for g, ranks in zip(groups, ranks_per_subgroup_list, strict=True) if get_rank() in ranks
    )
    return next(own, None), groups
