"""What the user's sampler draws for an epoch, made the same on all ranks."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from mesh._runtime.ranks import place_in
from mesh._runtime.state import process

Draw = Sequence[Any]  # These are indices, or for a batch sampler lists of them.


class UserSampler:
    def __init__(self, sampler: Any, option: str, group: dist.ProcessGroup | None) -> None:
        """`option` is "sampler" or "batch_sampler"."""
        self.option = option
        self._sampler = sampler
        self._group = group
        # A BatchSampler has another sampler inside.
        self._parts = [sampler, *([sampler.sampler] if hasattr(sampler, "sampler") else [])]
        if not hasattr(sampler, "__iter__") or not hasattr(sampler, "__len__"):
            raise TypeError(
                f"'{option}' must have __iter__ and __len__, since an epoch is drawn at once; "
                f"got {type(sampler).__name__}"
            )
        if any(isinstance(p, DistributedSampler) and p.num_replicas > 1 for p in self._parts):
            raise ValueError(
                "data_loader divides the samples among the ranks, and a DistributedSampler would "
                "divide them again; leave it out, and pass shuffle=True"
            )

    def __len__(self) -> int:
        return len(self._sampler)

    @property
    def makes_batches(self) -> bool:
        return self.option == "batch_sampler"

    def draw(self, seed: int, epoch: int) -> Draw:
        """The group's first rank draws for all, so their own seeds do not matter."""
        rank, ranks = place_in(self._group)
        shares = ranks > 1 and process.session is not None
        drawn: list[Any] = [None, None]
        if rank == 0 or not shares:
            drawn = [self._draw_here(seed, epoch), self.generator_states()]
        if shares:
            # Importing it loads the extension.
            from mesh._runtime.object_collectives import broadcast_object_list

            broadcast_object_list(drawn, group=self._group, group_src=0)
            # Any rank's state_dict can then draw the next epoch.
            self.load_generator_states(drawn[1])
        return tuple(drawn[0])

    def _draw_here(self, seed: int, epoch: int) -> Draw:
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        with _seeded_global_generators(seed, epoch):
            if not self.makes_batches:
                return list(map(_to_plain, self._sampler))
            batches = (list(map(_to_plain, batch)) for batch in self._sampler)
            return [batch for batch in batches if batch]

    def generator_states(self) -> list[str]:
        return [generator.get_state().numpy().tobytes().hex() for generator in self._generators()]

    def load_generator_states(self, states: list[str]) -> None:
        for generator, state in zip(self._generators(), states, strict=False):
            generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(part, "generator", None) for part in self._parts)
        return [generator for generator in found if isinstance(generator, torch.Generator)]


def _to_plain(index: Any) -> Any:
    """torch.load refuses NumPy's integers, and JSON refuses tensors too."""
    return index.tolist() if isinstance(index, (np.generic, torch.Tensor)) else index


@contextmanager
def _seeded_global_generators(seed: int, epoch: int) -> Iterator[None]:
    """A sampler that uses them draws the same after a resume, and leaves them as they were."""
    own = int(np.random.SeedSequence([seed % 2**64, epoch]).generate_state(1)[0])
    saved = torch.get_rng_state(), np.random.get_state(), random.getstate()
    torch.default_generator.manual_seed(own)
    np.random.seed(own)
    random.seed(own)
    try:
        yield
    finally:
        torch.set_rng_state(saved[0])
        np.random.set_state(saved[1])
        random.setstate(saved[2])
