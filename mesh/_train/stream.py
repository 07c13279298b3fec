"""This rank's batches of an iterable dataset."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from mesh._train.shares import Shares


class StreamShare(IterableDataset[list[Any]]):
    """Every worker of every rank reads the whole stream, and keeps the batches that are its own."""

    def __init__(
        self,
        dataset: IterableDataset[Any],
        shares: Shares,
        worker_init_fn: Callable[[int], None] | None,
    ) -> None:
        self._dataset = dataset
        self._shares = shares
        self._worker_init_fn = worker_init_fn

    @staticmethod
    def start_worker(worker_id: int) -> None:
        info = get_worker_info()
        assert info is not None and isinstance(info.dataset, StreamShare)
        if info.dataset._worker_init_fn is not None:
            with info.dataset._as_only_worker():
                info.dataset._worker_init_fn(worker_id)

    def __iter__(self) -> Iterator[list[Any]]:
        info = get_worker_info()
        first, workers = (info.id, info.num_workers) if info else (0, 1)
        batches = itertools.islice(self._shares.batches(self._dataset), first, None, workers)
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
