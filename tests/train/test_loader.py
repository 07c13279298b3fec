import itertools
import json
import os
import random
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import mesh as mon


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


class SizedStream(Stream):
    def __len__(self):
        return self.length


class SelfSplittingStream(SizedStream):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, self.length, info.num_workers))


def loaders(size, dataset, batch_size, **options):
    """The loader of each rank. A loader never communicates, so one process can hold them all."""
    made = []
    for rank in range(size):
        with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(size)):
            made.append(mon.data_loader(dataset, batch_size, **options))
    return made


def epoch(loader):
    return [batch.tolist() for batch in loader]


def samples(epochs):
    return [sample for batches in epochs for batch in batches for sample in batch]


@settings(max_examples=300)
@given(
    st.integers(0, 60),
    st.integers(1, 5),
    st.integers(1, 7),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["plain", "shuffled", "stream"]),
)
def test_each_sample_appears_once(length, size, batch_size, even, drop_last, kind):
    assume(length >= size or not even)
    dataset = SizedStream(length) if kind == "stream" else range(length)
    made = loaders(
        size, dataset, batch_size, even=even, drop_last=drop_last, shuffle=kind == "shuffled"
    )
    epochs = [epoch(loader) for loader in made]
    assert [len(batches) for batches in epochs] == [len(loader) for loader in made]
    seen, sizes = samples(epochs), {len(batch) for batches in epochs for batch in batches}
    assert len(set(seen)) == len(seen) == length - drop_last * (length % (size * batch_size))
    assert sizes <= ({batch_size} if drop_last else set(range(1, batch_size + 1 + even)))
    assert len({len(batches) for batches in epochs}) == 1 or not (even or drop_last)


def test_each_pass_reshuffles_by_seed():
    first, again, other = (
        loaders(2, range(40), 4, shuffle=True, seed=seed)[0] for seed in (1, 1, 2)
    )
    passes = [epoch(first) for _ in range(3)]
    assert isinstance(first, DataLoader) and (first.dataset, first.batch_size) == (range(40), 4)
    assert passes[0] != passes[1] != passes[2] and epoch(other) != passes[0]
    next(iter(again))  # A pass that is left half-way counts too.
    assert epoch(again) == passes[1]
    again.sampler.set_epoch(0)
    assert epoch(again) == passes[0]


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
@pytest.mark.parametrize("dataset", [range(45), SizedStream(45)], ids=["map", "stream"])
def test_one_ranks_state_resumes_all_in_the_middle_of_an_epoch(dataset, workers):
    options = {"shuffle": isinstance(dataset, range), **workers}
    expected = [
        [epoch(loader) for _ in range(3)]
        for loader in loaders(2, dataset, 4, shuffle=options["shuffle"])
    ]
    states = []
    for loader in loaders(2, dataset, 4, **options):
        epoch(loader)
        list(itertools.islice(loader, 2))
        states.append(json.loads(json.dumps(loader.state_dict())))
    assert states[0] == states[1]
    for loader, passes in zip(loaders(2, dataset, 4, **options), expected, strict=True):
        loader.load_state_dict(states[0])
        assert (loader.epoch, epoch(loader), epoch(loader)) == (1, passes[1][2:], passes[2])


def test_a_stream_that_splits_itself_among_workers_loses_nothing():
    epochs = [epoch(loader) for loader in loaders(2, SelfSplittingStream(37), 3, num_workers=2)]
    assert sorted(samples(epochs)) == list(range(37))


def test_a_state_of_version_1_means_the_same_for_good():
    state = {
        "version": 1,
        "epoch": 2,
        "step": 1,
        "seed": 7,
        "world_size": 2,
        "batch_size": 2,
        "length": 12,
        "shuffle": True,
        "even": True,
        "drop_last": False,
    }
    loader = loaders(2, range(12), 2, shuffle=True)[1]
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    assert epoch(loader) == [[7, 4], [0, 6]]


def test_what_cannot_work_is_refused():
    state = loaders(2, range(12), 2)[0].state_dict()
    for call, text in [
        (
            lambda: loaders(2, range(13), 2)[0].load_state_dict(state),
            "saved with length=12, but this loader has length=13",
        ),
        (
            lambda: loaders(2, range(12), 2)[0].load_state_dict(state | {"version": 9}),
            "upgrade mesh",
        ),
        (lambda: loaders(2, range(12), 2)[0].load_state_dict(state | {"step": -1}), "damaged"),
        (lambda: loaders(4, range(3), 1), "too few to give each of 4 ranks"),
        (lambda: loaders(2, Stream(9), 2), "even=True needs the dataset's length"),
        (lambda: loaders(2, SizedStream(9), 2, shuffle=True), "cannot be shuffled"),
        (lambda: loaders(2, range(9), 0), "at least 1"),
        (lambda: loaders(2, range(12), 3)[0].load_state_dict(state), "saved with batch_size=2"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
    assert sorted(samples(map(epoch, loaders(2, Stream(9), 2, even=False)))) == list(range(9))


def test_a_group_shares_the_data_among_its_members(ranks):
    def body(rank):
        return torch.cat(
            list(mon.data_loader(torch.arange(6), 2, group=mon.new_group([0, 2])))
        ).tolist()

    assert ranks(3).run(body, on=[0, 2]) == [[0, 2, 4], [1, 3, 5]]


def test_the_epoch_may_be_set_after_the_iterator_is_taken():
    finished, resumed = (loaders(2, range(8), 2, shuffle=True)[0] for _ in range(2))
    list(itertools.islice(finished, len(finished)))
    resumed.load_state_dict(finished.state_dict())
    batches = iter(resumed)  # Lightning resumes in this order.
    resumed.sampler.set_epoch(1)
    assert epoch(batches) == epoch(finished)


@pytest.mark.parametrize("persistent", [False, True])
def test_the_workers_of_ranks_with_one_seed_draw_different_numbers(ranks, persistent):
    class Noise:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.tensor([torch.rand(()).item(), random.random(), np.random.rand()])

    def body(rank):
        torch.manual_seed(7)
        loader = mon.data_loader(Noise(), 2, num_workers=2, persistent_workers=persistent)
        return torch.cat([*loader, *loader]), torch.rand(())

    world = ranks(2)
    (first, next_of_first), (second, next_of_second) = world.run(body)
    assert len(torch.cat([first, second]).unique()) == 48 and next_of_first == next_of_second
    assert torch.equal(world.run(body)[1][0], second)
