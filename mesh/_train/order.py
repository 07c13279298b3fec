"""The order in which a loader takes the samples of a dataset that has indices."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from mesh._train.draws import UserSampler
from mesh._train.position import Position
from mesh._train.shares import Shares, Step


class Order(DistributedSampler[int]):
    """A DistributedSampler, so that Lightning and its like do not add one of their own."""

    def __init__(
        self,
        dataset: Any,
        shares: Shares,
        shuffle: bool,
        position: Position,
        sampler: UserSampler | None,
    ) -> None:
        super().__init__(dataset, shares.ranks, shares.rank, shuffle)
        self._shares = shares
        self._position = position
        self._user_sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._position.epoch or self._position.begun:
            self._position.go_to(epoch)

    def steps(self, done: int) -> Iterator[Step]:
        """This rank's steps, after the first `done` samples of the epoch."""
        order, shares = self._order(), self._shares
        if self._user_sampler is not None and self._user_sampler.makes_batches:
            ends = itertools.accumulate(map(len, order))
            rest = (list(batch) for batch, end in zip(order, ends, strict=True) if end > done)
            return shares.divide(rest, done)
        shares.require_enough(len(order))
        samples = order[done:]
        return shares.divide(shares.cut(map(int, samples) if self.shuffle else samples), done)

    def _order(self) -> Sequence[Any]:
        position, length = self._position, len(self.dataset)  # type: ignore[arg-type]
        if self._user_sampler is not None:
            if position.draw is None:
                position.draw = self._user_sampler.draw(position.seed, position.epoch)
            return position.draw
        if not self.shuffle:
            return range(length)
        # NumPy has frozen this generator, so a saved state means the same in every version.
        seed = position.seed % 2**64
        random = np.random.RandomState([seed >> 32, seed % 2**32, position.epoch])
        return random.permutation(length)  # type: ignore[return-value]

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(step.batch[: step.own] for step in self.steps(0))

    def __len__(self) -> int:
        """This must not draw, which all ranks would have to do together."""
        sampler, shares = self._user_sampler, self._shares
        if sampler is None or self._position.draw is not None:
            return sum(step.own for step in self.steps(0))
        if sampler.makes_batches:
            raise TypeError("a rank's share of a batch_sampler is known only during a pass")
        return sum(step.own for step in shares.divide(shares.cut(range(len(sampler))), 0))


class Batches:
    """The batch sampler of the loader that does the work. It runs ahead when workers prefetch."""

    def __init__(self) -> None:
        self._steps: Iterator[Step] = iter(())
        self._handed_out: deque[Step] = deque()

    def start(self, steps: Iterator[Step]) -> deque[Step]:
        """The next pass takes these steps, and appends each to the returned queue."""
        self._steps, self._handed_out = steps, deque()
        return self._handed_out

    def __iter__(self) -> Iterator[list[Any]]:
        return _hand_out(self._steps, self._handed_out)

    def __reduce__(self) -> tuple[Any, ...]:
        return Batches, ()  # A pass cannot be copied, and the copy's first one starts anew.


def _hand_out(steps: Iterator[Step], handed_out: deque[Step]) -> Iterator[list[Any]]:
    for step in steps:
        handed_out.append(step)
        yield step.batch
