"""How an epoch's samples are cut into steps, and each step among the ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from mesh._runtime.ranks import place_in
from mesh._runtime.state import process
from mesh._runtime.world import is_initialized

Sample = TypeVar("Sample")


class Step(NamedTuple):
    """This rank's part in one step."""

    own: int  # It has this many of the step's samples.
    total: int
    end: int  # This many samples of the epoch are done after it.
    batch: Any


@dataclass
class Shares:
    """With neither size, a batch sampler makes the steps."""

    rank: int
    ranks: int
    batch_size: int | None
    global_batch_size: int | None
    even: bool
    drop_last: bool
    spans_world: bool = False
    may_grow: bool = False  # Made in a world of one, which Lightning may be about to enlarge.

    def follow_world(self) -> None:
        has_changed = process.session is not None and not process.session.is_launched_world
        if self.spans_world and (has_changed or (self.may_grow and is_initialized())):
            self.rank, self.ranks = place_in(None)

    @property
    def step_size(self) -> int:
        size = self.global_batch_size or self.ranks * (self.batch_size or 0)
        assert size, "a batch sampler's steps have no fixed size"
        return size

    def cut(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        """The samples of each step, of all ranks together."""
        stream, whole = iter(samples), self.step_size
        step = list(itertools.islice(stream, whole))
        while step and not (self.drop_last and len(step) < whole):
            # Looking ahead shows whether what follows is too little to be a step of its own.
            following = list(itertools.islice(stream, self.ranks if self._merges else 0))
            if self._merges and len(following) < self.ranks:
                step, following = step + following, []
            yield step
            step = following + list(itertools.islice(stream, whole - len(following)))

    def divide(self, steps: Iterable[list[Sample]], done: int) -> Iterator[Step]:
        """This rank takes every n-th sample of a step, as DistributedSampler does.

        A rank that has none, and must take the step, gets another's. That shows it what an empty
        batch looks like.
        """
        for samples in steps:
            own, done = samples[self.rank :: self.ranks], done + len(samples)
            if own or self.even:
                yield Step(len(own), len(samples), done, own or samples[:1])

    def weight(self, step: Step) -> float:
        stepping = self.ranks if self.even else min(self.ranks, step.total)
        return step.own * stepping / step.total

    def steps(self, length: int) -> int:
        full, rest = divmod(length, self.step_size)
        if self._merges:
            return full + (rest >= self.ranks)
        if not self.even and self.rank >= self.step_size:
            return 0
        return full + (not self.drop_last and rest > (0 if self.even else self.rank))

    def samples_in(self, steps: int, length: int | None) -> int:
        """How many samples the first steps of an epoch take."""
        taken = steps * self.step_size
        if length is None or steps == 0:
            return taken
        return length if length - taken < (self.ranks if self._merges else 0) else taken

    def require_enough(self, length: int) -> None:
        if self.even and self.batch_size and length < self.ranks:
            raise ValueError(
                f"the dataset has {length} sample(s), too few to give each of {self.ranks} ranks a "
                "step; use fewer ranks, or even=False"
            )

    @property
    def _merges(self) -> bool:
        """With a global batch size, the steps must not depend on the number of ranks."""
        return self.even and not self.drop_last and self.batch_size is not None
