"""A DataLoader over this rank's share of a dataset."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from mesh._runtime.ranks import place_in
from mesh._runtime.state import process
from mesh._train.preemption import protect_workers
from mesh._train.shares import Shares
from mesh._train.stream import StreamShare

_STATE_VERSION = 1


def data_loader(
    dataset: Any,
    batch_size: int,
    *,
    shuffle: bool = False,
    seed: int = 0,
    even: bool = True,
    group: dist.ProcessGroup | None = None,
    **loader_options: Any,
) -> ShareLoader:
    """A DataLoader that gives each sample to exactly one rank per epoch. `batch_size` is per rank.

    Each pass reshuffles. With `even`, all ranks take the same number of steps; without it, no batch
    is larger than `batch_size`. Other options go to torch's DataLoader.
    """
    if isinstance(batch_size, bool) or not hasattr(batch_size, "__index__"):
        raise TypeError(f"'batch_size' must be an integer, not {type(batch_size).__name__}")
    if batch_size < 1:
        raise ValueError(f"'batch_size' must be at least 1, not {batch_size}")
    for option in ("sampler", "batch_sampler"):
        if loader_options.pop(option, None) is not None:
            raise ValueError(f"data_loader divides the samples itself, and takes no '{option}'")
    if loader_options.get("in_order") is False:
        raise ValueError("in_order=False would keep the loader from being resumed")
    rank, ranks = place_in(group)
    if rank < 0:
        raise ValueError("this rank is not in the group; only its members call data_loader")
    streams = isinstance(dataset, IterableDataset)
    if not streams and (not hasattr(dataset, "__getitem__") or _length(dataset) is None):
        raise TypeError(
            f"'dataset' must have __getitem__ and __len__, or be an IterableDataset; "
            f"got {type(dataset).__name__}"
        )
    if streams and shuffle:
        raise ValueError(
            "an IterableDataset cannot be shuffled; let it shuffle itself, "
            "with the same seed on every rank"
        )
    if even and _length(dataset) is None:
        raise ValueError(
            "even=True needs the dataset's length, and this one has none. Give it __len__, or pass "
            "even=False and train inside `with mesh.join(model, optimizer):`"
        )
    drop_last = bool(loader_options.pop("drop_last", False))
    shares = Shares(rank, ranks, operator.index(batch_size), bool(even), drop_last)
    shares.may_grow = group is None and ranks == 1
    shares.require_enough(_length(dataset) or 0)
    return ShareLoader(dataset, shares, bool(shuffle), operator.index(seed), loader_options)


class _Position:
    """Where the loader stands. The same on all ranks after the same number of steps."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.epoch = 0
        self.step = 0
        self.begun = False  # Whether a pass over this epoch has been started.

    def go_to(self, epoch: int, step: int = 0) -> None:
        self.epoch, self.step, self.begun = epoch, step, False


class _Order(DistributedSampler[int]):
    """A DistributedSampler, so that Lightning and its like do not add one of their own."""

    def __init__(self, dataset: Any, shares: Shares, shuffle: bool, position: _Position) -> None:
        super().__init__(dataset, shares.ranks, shares.rank, shuffle)
        self._shares = shares
        self._position = position

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._position.epoch or self._position.begun:
            self._position.go_to(epoch)

    def batches(self) -> Iterator[list[int]]:
        order: Any = range(len(self.dataset))  # type: ignore[arg-type]
        if self.shuffle:
            # NumPy has frozen this generator, so a saved state means the same in every version.
            seed = self._position.seed % 2**64
            random = np.random.RandomState([seed >> 32, seed % 2**32, self._position.epoch])
            order = map(int, random.permutation(len(order)))
        return self._shares.batches(order)

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self.batches())

    def __len__(self) -> int:
        return sum(map(len, self.batches()))


class _RemainingBatches:
    def __init__(self, order: _Order, position: _Position) -> None:
        self._order = order
        self._position = position

    def __iter__(self) -> Iterator[list[int]]:
        return itertools.islice(self._order.batches(), self._position.step, None)


class ShareLoader(DataLoader[Any]):
    """Has the attributes that users expect of a DataLoader; an inner one does the loading."""

    def __init__(
        self, dataset: Any, shares: Shares, shuffle: bool, seed: int, options: dict[str, Any]
    ) -> None:
        self._shares = shares
        self._shuffle = shuffle
        self._position = _Position(seed)
        self._workers_are_seeded = False
        self._streams = isinstance(dataset, IterableDataset)
        order = None if self._streams else _Order(dataset, shares, shuffle, self._position)
        super().__init__(
            dataset, shares.batch_size, sampler=order, drop_last=shares.drop_last, **options
        )
        if order is None:
            stream = StreamShare(dataset, shares, self.worker_init_fn)
            options = options | {
                "collate_fn": self.collate_fn,
                "worker_init_fn": StreamShare.start_worker,
            }
            self._inner: DataLoader[Any] = DataLoader(stream, batch_size=None, **options)
        else:
            self._inner = DataLoader(
                dataset, batch_sampler=_RemainingBatches(order, self._position), **options
            )
        self._start_worker = self._inner.worker_init_fn

    @property
    def epoch(self) -> int:
        """The number of the pass that is under way, or else of the next, from 0."""
        return self._position.epoch

    def __len__(self) -> int:
        self._shares.follow_world()
        return self._shares.steps(len(self.dataset))  # type: ignore[arg-type]

    def __iter__(self) -> Any:
        # A generator, so that nothing is settled before the first batch: Lightning takes its
        # iterator first, and sets the epoch afterwards.
        position = self._position
        if position.begun:  # The last pass was left half-way.
            position.go_to(position.epoch + 1)
        epoch, shares = position.epoch, self._shares
        shares.follow_world()
        in_step = self._shuffle and shares.ranks > 1 and (shares.even or shares.drop_last)
        self._seed_workers()
        self._inner.worker_init_fn = protect_workers(self._start_worker)
        # Steps are counted here, and not where the workers prefetch.
        for batch in itertools.islice(self._inner, position.step if self._streams else 0, None):
            if position.epoch == epoch:
                position.begun = True
                position.step += 1
            process.training.shuffled_epoch = epoch if in_step else None
            yield batch
        process.training.shuffled_epoch = None
        if position.epoch == epoch:
            position.go_to(epoch + 1)

    def _seed_workers(self) -> None:
        """Gives each rank's workers other seeds, also where all ranks were seeded alike.

        The first rank keeps torch's own. So do streams, which must be the same on every rank.
        """
        rank, kept = self._shares.rank, self.persistent_workers and self._workers_are_seeded
        if rank == 0 or self._streams or self.num_workers == 0 or kept:
            return
        # The inner loader would make this same draw, so the ranks' generators stay in step.
        drawn = int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))
        seed = np.random.SeedSequence([drawn, rank]).generate_state(1)[0]
        self._inner.generator = torch.Generator().manual_seed(int(seed))
        self._workers_are_seeded = True

    def state_dict(self) -> dict[str, Any]:
        """Where this loader stands, in plain values. One rank's copy serves all."""
        position = self._position
        return {
            "version": _STATE_VERSION,
            "epoch": position.epoch,
            "step": position.step,
            "seed": position.seed,
            **self._terms(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass yield what was left of the epoch in which the state was saved."""
        if not isinstance(state, Mapping) or "version" not in state:
            raise ValueError("this is not the state_dict of a mesh.data_loader")
        if state["version"] != _STATE_VERSION:
            raise ValueError(
                f"the state has version {state['version']!r}, and this mesh reads "
                f"version {_STATE_VERSION}; upgrade mesh"
            )
        for name, value in self._terms().items():
            if state.get(name) != value:
                raise ValueError(
                    f"the state was saved with {name}={state.get(name)}, but this loader has "
                    f"{name}={value}, so resuming would repeat or skip samples"
                )
        epoch, step, seed = (state.get(name) for name in ("epoch", "step", "seed"))
        if not (
            type(epoch) is int and type(step) is int and type(seed) is int and min(epoch, step) >= 0
        ):
            raise ValueError(f"the state is damaged: epoch={epoch!r}, step={step!r}, seed={seed!r}")
        self._position.seed = seed
        self._position.go_to(epoch, step)

    def _terms(self) -> dict[str, Any]:
        self._shares.follow_world()
        return {
            "world_size": self._shares.ranks,
            "batch_size": self._shares.batch_size,
            "length": _length(self.dataset),
            "shuffle": self._shuffle,
            "even": self._shares.even,
            "drop_last": self._shares.drop_last,
        }


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None
