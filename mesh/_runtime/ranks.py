"""This process's rank and the world's size, before and after init()."""

from __future__ import annotations

import operator

import torch.distributed as dist

from mesh._bootstrap.placement import Placement, own_local_job, read_placement
from mesh._runtime.state import process


def get_rank(group: dist.ProcessGroup | None = None) -> int:
    """This process's rank in the group, or -1 if it is no member. Works before init()."""
    return _answer("get_rank", current_placement().rank) if group is None else dist.get_rank(group)


def get_world_size(group: dist.ProcessGroup | None = None) -> int:
    """The number of ranks in the group, or -1 for a non-member. Works before init()."""
    if group is None:
        return _answer("get_world_size", current_placement().world_size)
    return dist.get_world_size(group)


def place_in(group: dist.ProcessGroup | None) -> tuple[int, int]:
    """The rank and the size, for callers that can cope with a later change."""
    if group is not None:
        return dist.get_rank(group), dist.get_world_size(group)
    placement = current_placement()
    return placement.rank, placement.world_size


def _answer(getter: str, value: int) -> int:
    if process.session is None or process.session.placement.world_size == 1:
        process.early_answers.add((getter, value))
    return value


def take_early_answers() -> list[tuple[str, int]]:
    answers = sorted(process.early_answers)
    process.early_answers.clear()
    return answers


def get_local_rank() -> int:
    """This process's rank among those of its host. Works before init()."""
    placement = current_placement()
    return placement.rank if placement.local_rank is None else placement.local_rank


def choose_placement(rank: int | None, world_size: int | None) -> Placement:
    rank, world_size = (None if n is None else operator.index(n) for n in (rank, world_size))
    if dist.is_initialized():
        for name, given, actual in (
            ("rank", rank, dist.get_rank()),
            ("world_size", world_size, dist.get_world_size()),
        ):
            if given not in (None, actual):
                raise ValueError(
                    f"{name}={given} contradicts torch.distributed, which has {actual}"
                )
        return current_placement()
    try:
        found = read_placement()
    except ValueError:
        if rank is None or world_size is None:
            raise
        found = Placement()
    if rank is None and world_size not in (None, found.world_size, 1):
        raise ValueError(f"world_size={world_size} needs 'rank' too, since no launcher has set it")
    if world_size is None:
        world_size = found.world_size
    if rank is None:
        rank = found.rank if world_size == found.world_size else 0
    if not 0 <= rank < world_size:
        raise ValueError(f"rank={rank} is out of range for world_size={world_size}")
    if (rank, world_size) == (found.rank, found.world_size):
        return found
    same_job = world_size == found.world_size
    return Placement(
        rank, world_size, None, (found.local_job or own_local_job()) if same_job else None
    )


def current_placement() -> Placement:
    if process.session is not None:
        return process.session.placement
    if process.replacement is not None:
        return process.replacement.placement
    if dist.is_initialized():
        return Placement(
            dist.get_rank(), dist.get_world_size(), launcher_local_rank(dist.get_rank())
        )
    return read_placement()


def launched_rank() -> int:
    """The number by which the launcher knows this process, whatever its rank is by now."""
    try:
        return read_placement().rank
    except ValueError:
        return 0


def launcher_local_rank(rank: int) -> int | None:
    try:
        found = read_placement()
    except ValueError:
        return None
    return found.local_rank if found.rank == rank and found.world_size > 1 else None
