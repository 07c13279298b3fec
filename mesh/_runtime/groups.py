"""Groups that their members make alone."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from mesh._runtime import c10d
from mesh._runtime.state import process
from mesh._runtime.world import BACKEND, current_session
from mesh._settings import Timeout, to_seconds

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def new_group(
    ranks: Iterable[int] | None = None,
    timeout: Timeout = None,
    backend: str | None = None,
    pg_options: object = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: torch.device | None = None,
    sort_ranks: bool = True,
    *,
    name: str | None = None,
) -> Any:
    """A process group of these global ranks. Only its members need to call this, and none waits.

    The members pair their calls up by ranks, by name, and by how many such groups they made before.
    A non-member gets torch's NON_GROUP_MEMBER. The arguments between `timeout` and `sort_ranks` are
    there for torch's signature; none of them is needed. As in init_process_group, the group runs on
    mesh also if `backend` is "gloo" or "nccl".
    """
    session = current_session("new_group")
    if backend not in (None, BACKEND, "gloo", "nccl"):
        raise ValueError(
            f"mesh.new_group runs on mesh; for backend={backend!r} use torch's new_group"
        )
    if name is not None and not isinstance(name, str):
        raise TypeError(f"'name' must be a string, not {type(name).__name__}")
    world_size = session.placement.world_size
    members = _checked_ranks(range(world_size) if ranks is None else ranks, world_size)
    if sort_ranks:
        members.sort()
    duration = c10d.to_timedelta(to_seconds(timeout, session.timeout))
    if session.placement.rank not in members:
        return dist.GroupMember.NON_GROUP_MEMBER
    with process.groups_lock:
        torch_name = f"mesh-{session.peek_context(members, name):016x}"
        return c10d.register_group(members, torch_name, BACKEND, name, duration, group_desc or name)


def destroy_group(group: Any) -> None:
    """Let the group's pending calls finish, and free it. This does not wait for other members."""
    session = current_session("destroy_group")
    if type(group) is int and group == dist.GroupMember.NON_GROUP_MEMBER:
        return
    if group is None or group is dist.group.WORLD:
        raise ValueError("the world is not destroyed as a group: call mesh.shutdown()")
    communicator = session.communicator(group)
    assert communicator is not None
    session.close(communicator)
    with process.groups_lock:
        dist.destroy_process_group(group)


def device_mesh(
    ranks: Any, *, mesh_dim_names: Sequence[str] | None = None, device_type: str = "cpu"
) -> DeviceMesh:
    """A DeviceMesh of these global ranks, in a list or nested lists. Only they call this."""
    session = current_session("device_mesh")
    try:
        layout = torch.as_tensor(ranks, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"'ranks' must be a list of ranks, or nested lists of equal lengths: {error}"
        ) from None
    if layout.dim() == 0:
        raise TypeError("'ranks' must be a list of ranks, not a single one")
    members = _checked_ranks(layout.flatten().tolist(), session.placement.world_size)
    names = None if mesh_dim_names is None else tuple(mesh_dim_names)
    if names is not None and (len(names) != layout.dim() or len(set(names)) != len(names)):
        raise ValueError(f"'mesh_dim_names' must be {layout.dim()} different names, not {names}")
    rank = session.placement.rank
    if rank not in members:
        raise ValueError(
            f"rank {rank} is not in the mesh {layout.tolist()}; only its members call device_mesh"
        )
    place = (layout == rank).nonzero()[0].tolist()
    groups = []
    for dim in range(layout.dim()):
        line = layout[(*place[:dim], slice(None), *place[dim + 1 :])].tolist()
        groups.append(
            new_group(line, sort_ranks=False, name=f"dimension {dim} of {layout.tolist()}")
        )
    return c10d.device_mesh_from_groups(groups, device_type, layout.int(), names)


def _checked_ranks(ranks: Iterable[int], world_size: int) -> list[int]:
    try:
        members = [operator.index(rank) for rank in ranks]
    except TypeError:
        raise TypeError(f"'ranks' must be a list of integers, not {ranks!r}") from None
    if not members:
        raise ValueError("'ranks' is empty, but a group needs at least one rank")
    if len(set(members)) != len(members):
        raise ValueError(f"'ranks' names a rank twice: {members}")
    for rank in members:
        if not 0 <= rank < world_size:
            raise ValueError(f"rank {rank} is out of range: the world has {world_size} rank(s)")
    return members
