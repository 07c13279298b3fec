"""A DataLoader over this rank's share of a dataset."""

from __future__ import annotations

import dataclasses
import operator
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from mesh._runtime.ranks import place_in
from mesh._runtime.state import process
from mesh._train.draws import UserSampler
from mesh._train.order import Batches, Order
from mesh._train.position import Position
from mesh._train.preemption import protect_workers
from mesh._train.shares import Shares, Step
from mesh._train.stream import StreamShare

Bookmark = tuple[dict[str, Any], list[str]]  # This has a position's fields, and generators' states.


def data_loader(
    dataset: Any,
    batch_size: int | None = None,
    *,
    global_batch_size: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    even: bool = True,
    group: dist.ProcessGroup | None = None,
    sampler: Any = None,
    batch_sampler: Any = None,
    **loader_options: Any,
) -> ShareLoader:
    """A DataLoader that gives each sample to exactly one rank per epoch.

    Give one of `batch_size`, which is per rank, `global_batch_size` and `batch_sampler`. With the
    last two, each step has the same samples at any number of ranks. Each pass reshuffles, or draws
    anew from the sampler. With `even`, all ranks take the same number of steps; without it, no
    batch is larger than `batch_size`. Other options go to torch's DataLoader.
    """
    if sum(one is not None for one in (batch_size, global_batch_size, batch_sampler)) != 1:
        raise TypeError(
            "data_loader needs exactly one of 'batch_size', 'global_batch_size' and 'batch_sampler'"
        )
    sizes = _size(batch_size, "batch_size"), _size(global_batch_size, "global_batch_size")
    if loader_options.get("in_order") is False:
        raise ValueError("in_order=False would keep the loader from being resumed")
    rank, ranks = place_in(group)
    if rank < 0:
        raise ValueError("this rank is not in the group; only its members call data_loader")
    drop_last = bool(loader_options.pop("drop_last", False))
    if batch_sampler is not None and (sampler is not None or drop_last):
        raise ValueError(
            "a 'batch_sampler' makes the batches, so 'sampler' and 'drop_last' do not go with it"
        )
    if group is dist.group.WORLD:
        group = None  # The object does not outlast a change of ranks.
    drawn = None
    if sampler is not None:
        drawn = UserSampler(sampler, "sampler", group)
    elif batch_sampler is not None:
        drawn = UserSampler(batch_sampler, "batch_sampler", group)
    _check_dataset(dataset, bool(shuffle), drawn)
    length = _length(dataset if drawn is None else drawn)
    if even and batch_size is not None and length is None:
        raise ValueError(
            "even=True needs the dataset's length, and this one has none. Give it __len__, or pass "
            "even=False and train inside `with mesh.join(model, optimizer):`"
        )
    shares = Shares(rank, ranks, *sizes, bool(even), drop_last)
    shares.spans_world = group is None
    shares.may_grow = group is None and ranks == 1
    shares.require_enough(length or 0)
    return ShareLoader(dataset, shares, bool(shuffle), operator.index(seed), drawn, loader_options)


def _size(size: Any, name: str) -> int | None:
    if size is None:
        return None
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"'{name}' must be an integer, not {type(size).__name__}")
    if size < 1:
        raise ValueError(f"'{name}' must be at least 1, not {size}")
    return operator.index(size)


def _check_dataset(dataset: Any, shuffle: bool, sampler: UserSampler | None) -> None:
    if sampler is not None and shuffle:
        raise ValueError(
            f"the '{sampler.option}' decides the order, so 'shuffle' does not go with it"
        )
    if not isinstance(dataset, IterableDataset):
        if not hasattr(dataset, "__getitem__") or _length(dataset) is None:
            raise TypeError(
                f"'dataset' must have __getitem__ and __len__, or be an IterableDataset; "
                f"got {type(dataset).__name__}"
            )
    elif sampler is not None:
        raise ValueError(f"an IterableDataset has no indices for a '{sampler.option}' to draw")
    elif shuffle:
        raise ValueError(
            "an IterableDataset cannot be shuffled; let it shuffle itself, "
            "with the same seed on every rank"
        )


class ShareLoader(DataLoader[Any]):
    """Has the attributes that users expect of a DataLoader; an inner one does the loading."""

    def __init__(
        self,
        dataset: Any,
        shares: Shares,
        shuffle: bool,
        seed: int,
        sampler: UserSampler | None,
        options: dict[str, Any],
    ) -> None:
        self._shares = shares
        self._shuffle = shuffle
        self._user_sampler = sampler
        self._options = options
        self._position = Position(seed)
        self._weight = 1.0
        self._workers_are_seeded = False
        self._streams = isinstance(dataset, IterableDataset)
        self._order = None
        if not self._streams:
            self._order = Order(dataset, shares, shuffle, self._position, sampler)
        largest = shares.batch_size or -(-(shares.global_batch_size or 1) // shares.ranks)
        super().__init__(
            dataset, largest, sampler=self._order, drop_last=shares.drop_last, **options
        )
        self._batches = Batches()
        self._inner: DataLoader[Any] | None = None
        self._stream_terms: tuple[int, ...] = ()

    @property
    def epoch(self) -> int:
        """The number of the pass that is under way, or else of the next, from 0."""
        return self._position.epoch

    @property
    def weight(self) -> float:
        """The factor for this rank's mean loss on the latest batch.

        With it, the synced gradient is the mean over the step's samples, however they are shared.
        """
        return self._weight

    def __len__(self) -> int:
        self._shares.follow_world()
        if (sampler := self._user_sampler) is None:
            return self._shares.steps(len(self.dataset))  # type: ignore[arg-type]
        return len(sampler) if sampler.makes_batches else self._shares.steps(len(sampler))

    def __iter__(self) -> Any:
        # A generator, so that nothing is settled before the first batch: Lightning takes its
        # iterator first, and sets the epoch afterwards.
        position, training = self._position, process.training
        self._leave_open_pass()
        if training.batch_observer is not None:
            training.batch_observer.before_batch(self, True)
        epoch, shares, changes = position.epoch, self._shares, training.changes_of_ranks
        shares.follow_world()
        in_step = self._shuffle and shares.ranks > 1 and (shares.even or shares.drop_last)
        # Steps are counted here, and not where the workers prefetch.
        for step in self._load(position.done):
            if position.epoch == epoch:
                position.begun = True
                position.step += 1
                position.done = step.end
            training.shuffled_epoch = epoch if in_step else None
            self._weight = shares.weight(step)
            if training.batch_observer is not None:
                training.batch_observer.after_batch(self)
            try:
                yield step.batch if step.own else _emptied(step.batch)
            except GeneratorExit:
                if training.batch_observer is not None:
                    training.batch_observer.after_leaving(self)
                raise
            if changes != training.changes_of_ranks:
                raise RuntimeError(
                    "this pass over the loader began before the ranks changed. Start it inside the "
                    "function 'train' of elastic(), so that each call starts a new one"
                )
            if training.batch_observer is not None:
                training.batch_observer.before_batch(self, False)
        training.shuffled_epoch = None
        if position.epoch == epoch:
            position.go_to(epoch + 1)

    def _leave_open_pass(self) -> None:
        if self._position.begun:  # The last pass was left half-way.
            self._position.go_to(self._position.epoch + 1)

    def _bookmark(self) -> Bookmark:
        """As state_dict(), but cheap enough for every step."""
        generators = [] if self._user_sampler is None else self._user_sampler.generator_states()
        return vars(self._position).copy(), generators

    def _return_to(self, bookmark: Bookmark) -> None:
        vars(self._position).update(bookmark[0], begun=False)
        if self._user_sampler is not None:
            self._user_sampler.load_generator_states(bookmark[1])

    def _load(self, done: int) -> Iterator[Step]:
        if self._order is None:
            return iter(self._stream_loader(done))
        if self._inner is None:
            self._inner = DataLoader(self.dataset, batch_sampler=self._batches, **self._options)
        steps = self._batches.start(self._order.steps(done))
        self._inner.worker_init_fn = protect_workers(self._options.get("worker_init_fn"))
        self._seed_workers(self._inner)
        return (steps.popleft()._replace(batch=batch) for batch in self._inner)

    def _stream_loader(self, done: int) -> DataLoader[Any]:
        # Persistent workers have their own copies of these.
        terms = (done, self._shares.rank, self._shares.ranks)
        if self._inner is None or terms != self._stream_terms:
            assert isinstance(self.dataset, IterableDataset)
            stream = StreamShare(
                self.dataset, self._shares, done, self.collate_fn, self.worker_init_fn
            )
            options: dict[str, Any] = self._options | {"collate_fn": stream.collate}
            self._inner = DataLoader(stream, batch_size=None, **options)
            self._stream_terms = terms
        self._inner.worker_init_fn = protect_workers(StreamShare.start_worker)
        return self._inner

    def _seed_workers(self, inner: DataLoader[Any]) -> None:
        """Gives each rank's workers other seeds, also where all ranks were seeded alike.

        The first rank keeps torch's own. So do streams, which must be the same on every rank.
        """
        rank, kept = self._shares.rank, self.persistent_workers and self._workers_are_seeded
        if rank == 0 or self.num_workers == 0 or kept:
            return
        # The inner loader would make this same draw, so the ranks' generators stay in step.
        drawn = int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))
        seed = np.random.SeedSequence([drawn, rank]).generate_state(1)[0]
        inner.generator = torch.Generator().manual_seed(int(seed))
        self._workers_are_seeded = True

    def state_dict(self) -> dict[str, Any]:
        """Where this loader stands, in plain values. One rank's copy serves all."""
        generators = [] if self._user_sampler is None else self._user_sampler.generator_states()
        return self._position.to_state(self._terms(), self._shares, generators)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass yield what was left of the epoch in which the state was saved.

        The state may come from another number of ranks.
        """
        self._position.load_state(state, self._terms(), self._shares)
        if self._user_sampler is not None:
            self._user_sampler.load_generator_states(state.get("generators", []))

    def _terms(self) -> dict[str, Any]:
        self._shares.follow_world()
        return {
            "world_size": self._shares.ranks,
            "batch_size": self._shares.batch_size,
            "global_batch_size": self._shares.global_batch_size,
            "length": _length(self.dataset),
            "shuffle": self._shuffle,
            "even": self._shares.even,
            "drop_last": self._shares.drop_last,
            "sampler": None if self._user_sampler is None else self._user_sampler.option,
        }


def _emptied(batch: Any) -> Any:
    """A batch of one sample, without that sample."""
    if isinstance(batch, (torch.Tensor, np.ndarray)):
        return batch[:0] if batch.ndim else batch
    if isinstance(batch, Mapping):
        emptied = {key: _emptied(value) for key, value in batch.items()}
        return emptied if isinstance(batch, dict) else type(batch)(emptied)  # type: ignore[call-arg]
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(
            batch, **{name: _emptied(getattr(batch, name)) for name in names}
        )
    if not isinstance(batch, (list, tuple)):
        if hasattr(batch, "__dict__"):
            warnings.warn(
                f"mesh: this rank has no sample in this step, and cannot empty a "
                f"{type(batch).__name__}. It gets another rank's sample, with loader.weight 0",
                RuntimeWarning,
                stacklevel=3,
            )
        return batch
    # A sequence has either the fields of a sample, or a value that could not be stacked.
    if len(batch) == 1 and not _has_batch_dimension(batch[0]):
        return batch[:0]
    fields = map(_emptied, batch)
    return type(batch)(*fields) if hasattr(batch, "_fields") else type(batch)(fields)


def _has_batch_dimension(value: Any) -> bool:
    return any(
        isinstance(leaf, (torch.Tensor, np.ndarray)) and leaf.shape[:1] == (1,)
        for leaf in tree_leaves(value)
    )


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None
