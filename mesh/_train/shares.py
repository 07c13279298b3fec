"""How an epoch's samples are cut into steps, and each step among the ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from mesh._runtime.ranks import place_in
from mesh._runtime.world import is_initialized

Sample = TypeVar("Sample")


@dataclass
class Shares:
    rank: int
    ranks: int
    batch_size: int
    even: bool
    drop_last: bool
    may_grow: bool = False  # Made in a world of one, which Lightning may be about to enlarge.

    def follow_world(self) -> None:
        if self.may_grow and is_initialized():
            self.rank, self.ranks = place_in(None)

    def batches(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        """This rank's batches. It takes every n-th sample of a step, as DistributedSampler does."""
        stream = iter(samples)
        whole = self.ranks * self.batch_size
        step = list(itertools.islice(stream, whole))
        self.require_enough(len(step))
        while step and not (self.drop_last and len(step) < whole):
            # Looking ahead shows whether what follows is too little to be a step of its own.
            following = list(itertools.islice(stream, self.ranks if self._merges else 0))
            if self._merges and len(following) < self.ranks:
                step, following = step + following, []
            if batch := step[self.rank :: self.ranks]:
                yield batch
            step = following + list(itertools.islice(stream, whole - len(following)))

    def steps(self, length: int) -> int:
        full, rest = divmod(length, self.ranks * self.batch_size)
        return full + (not self.drop_last and rest > (self.ranks - 1 if self.even else self.rank))

    def require_enough(self, length: int) -> None:
        if self.even and length < self.ranks:
            raise ValueError(
                f"the dataset has {length} sample(s), too few to give each of {self.ranks} ranks a "
                "step; use fewer ranks, or even=False"
            )

    @property
    def _merges(self) -> bool:
        return self.even and not self.drop_last
