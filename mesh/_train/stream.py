"""This rank's batches of an iterable dataset."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from mesh._train.shares import Shares, Step


class StreamShare(IterableDataset[Step]):
    """Every worker of every rank reads the whole stream, and keeps the batches that are its own."""

    def __init__(
        self,
        dataset: IterableDataset[Any],
        shares: Shares,
        done: int,
        collate_fn: Callable[[list[Any]], Any],
        worker_init_fn: Callable[[int], None] | None,
    ) -> None:
        """The first `done` samples are skipped."""
        self._dataset = dataset
        self._shares = shares
        self._done = done
        self._collate_fn = collate_fn
        self._worker_init_fn = worker_init_fn

    @staticmethod
    def start_worker(worker_id: int) -> None:
        info = get_worker_info()
        assert info is not None and isinstance(info.dataset, StreamShare)
        if info.dataset._worker_init_fn is not None:
            with info.dataset._as_only_worker():
                info.dataset._worker_init_fn(worker_id)

    def collate(self, step: Step) -> Step:
        return step._replace(batch=self._collate_fn(step.batch))

    def _steps(self) -> Iterator[Step]:
        rest = itertools.islice(self._dataset, self._done, None)
        yield from self._shares.divide(self._shares.cut(rest), self._done)

    def __iter__(self) -> Iterator[Step]:
        info = get_worker_info()
        first, workers = (info.id, info.num_workers) if info else (0, 1)
        batches = itertools.islice(self._steps(), first, None, workers)
        while True:
            with self._as_only_worker():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    @contextmanager
    def _as_only_worker(self) -> Iterator[None]:
        """A dataset that splits itself among workers would otherwise lose samples."""
        real = get_worker_info()
        if real is not None:
            alone = copy.copy(real)
            for name, value in (("id", 0), ("num_workers", 1), ("dataset", self._dataset)):
                object.__setattr__(alone, name, value)  # It is frozen.
            torch_worker._worker_info = alone
        try:
            yield
        finally:
            torch_worker._worker_info = real
