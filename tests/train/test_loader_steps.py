"""Steps that do not depend on the number of ranks: global batches, samplers and resuming."""

import dataclasses
import io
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
from released.records import each_release, stored
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
)

import mesh as mon


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))

    def __len__(self):
        return self.length


def in_world(size, function):
    """Calls it as each rank. Without a sampler, a loader never communicates."""
    results = []
    for rank in range(size):
        with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(size)):
            results.append(function())
    return results


def steps_of(shares):
    """The sorted samples of each step, from each rank's list of batches."""
    steps = itertools.zip_longest(*shares, fillvalue=[])
    return [sorted(sample for batch in step for sample in batch) for step in steps]


def take(loader, steps=None):
    return [batch.tolist() for batch in itertools.islice(loader, steps)]


@settings(max_examples=150)
@given(st.integers(0, 40), st.integers(1, 9), st.integers(1, 5), *[st.booleans()] * 3)
def test_a_global_batch_has_the_same_samples_at_any_size(length, size, ranks, streams, even, drops):
    dataset = Stream(length) if streams else range(length)

    def run():
        loader = mon.data_loader(
            dataset, global_batch_size=size, shuffle=not streams, even=even, drop_last=drops
        )
        batches = take(loader)
        assert len(batches) == len(loader)
        return batches

    (alone,), shares = in_world(1, run), in_world(ranks, run)
    assert [len(step) for step in alone] == [size] * (length // size) + (
        [length % size] if length % size and not drops else []
    )
    assert len({*itertools.chain(*alone)}) == sum(map(len, alone))
    assert steps_of(shares) == list(map(sorted, alone))
    for step in itertools.zip_longest(*shares, fillvalue=[]):
        assert max(map(len, step)) - min(map(len, step)) <= 1
    assert not even or len(set(map(len, shares))) == 1


@settings(max_examples=200)
@given(
    st.integers(5, 60),
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(0, 3)), min_size=2),
    st.sampled_from(["batch_size", "global_batch_size"]),
    st.booleans(),
)
def test_an_epoch_goes_on_under_any_number_of_ranks(length, runs, option, streams):
    """Each run has its ranks, its batch size, and the steps that it takes. The last takes all."""
    assume(all(a[0] != b[0] or a[1] == b[1] for a, b in itertools.pairwise(runs)))
    dataset, state, seen = Stream(length) if streams else range(length), None, []

    def run(size, steps):
        loader = mon.data_loader(dataset, shuffle=not streams, **{option: size})
        if state is not None:
            loader.load_state_dict(state)
        return take(loader, steps), json.dumps(loader.state_dict())

    for index, (ranks, size, steps) in enumerate(runs, 1):
        steps = None if index == len(runs) else steps
        shares, states = zip(*in_world(ranks, lambda: run(size, steps)), strict=True)  # noqa: B023
        assert len(set(states)) == len(set(map(len, shares))) == 1
        seen += itertools.chain(*steps_of(shares))
        if (state := json.loads(states[0]))["epoch"] == 1:
            break
    assert sorted(seen) == list(range(length))


@each_release
def test_a_stored_state_goes_on_under_another_number_of_ranks(release):
    checked = 0
    for name, case in stored(release, "loaders").items():
        state = case["state"]
        if state["length"] is None or state["drop_last"]:
            continue

        def resume(state=state):
            options = {key: state[key] for key in ("shuffle", "even")}
            loader = mon.data_loader(range(state["length"]), 2, **options)
            loader.load_state_dict(state)
            return take(loader)

        shares = [json.loads(lines[0].partition(": ")[2]) for lines in case["resumed"]]
        rest = itertools.chain(*steps_of(shares))
        found = itertools.chain(*steps_of(in_world(state["world_size"] + 1, resume)))
        assert sorted(found) == sorted(rest), name
        checked += 1
    assert checked > 1


@pytest.mark.parametrize("options", [{"global_batch_size": 7}, {"batch_size": 2}])
def test_the_weight_makes_the_gradient_the_mean_over_the_samples(ranks, options):
    inputs = torch.randn(23, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def gradient(model, indices, weight):
        model.zero_grad()
        (model(inputs[indices]).square().mean() * weight).backward()
        return model.weight.grad.clone()

    def train(rank):
        model = mon.distribute(torch.nn.Linear(3, 1).double())
        loader = mon.data_loader(range(23), shuffle=True, **options)
        steps = [(batch.tolist(), gradient(model, batch, loader.weight)) for batch in loader]
        return model.state_dict(), steps

    states, shares = zip(*ranks(3).run(train), strict=True)
    model = torch.nn.Linear(3, 1).double()
    model.load_state_dict(states[0])
    for step in zip(*shares, strict=True):
        expected = gradient(model, [index for batch, _ in step for index in batch], 1)
        for _, found in step:
            torch.testing.assert_close(found, expected)


def test_a_rank_without_a_sample_gets_an_empty_batch():
    def last_batch():
        samples = [({"x": torch.ones(2), "name": "a"}, 3, (torch.ones(()),), "b")] * 3
        loader = mon.data_loader(samples, global_batch_size=2)
        return list(loader)[-1], loader.weight

    (_, weight), ((fields, label, (single,), text), no_weight) = in_world(2, last_batch)
    assert (weight, no_weight) == (2, 0)
    assert (fields["x"].shape, label.shape, single.shape) == ((0, 2), (0,), (0,))
    assert len(fields["name"]) == len(text) == 0


class ShuffledByNumpy:
    def __iter__(self):
        return iter(np.random.permutation(20))

    def __len__(self):
        return 20


def own_generator(rank):
    return torch.Generator().manual_seed(rank + 1)


SAMPLERS = {
    "weighted": lambda rank: {
        "sampler": WeightedRandomSampler(range(1, 21), 25, generator=own_generator(rank)),
        "global_batch_size": 4,
    },
    "torch's seed": lambda rank: {"sampler": RandomSampler(range(20)), "global_batch_size": 3},
    "NumPy's seed": lambda rank: {"sampler": ShuffledByNumpy(), "global_batch_size": 3},
    "batches": lambda rank: {
        "batch_sampler": BatchSampler(
            RandomSampler(range(20), generator=own_generator(rank)), 6, False
        )
    },
}


def test_the_ranks_divide_what_a_sampler_draws_and_resume_it(ranks):
    def make(rank, kind, **options):
        torch.manual_seed(rank)
        np.random.seed(rank)
        random.seed(rank)
        return mon.data_loader(range(20), **SAMPLERS[kind](rank), **options)

    def undisturbed(rank, kind):
        loader = make(rank, kind)
        return [take(loader) for _ in range(3)], len(loader)

    def interrupted(rank, kind):
        take(loader := make(rank, kind))
        take(loader, 2)
        torch.save(loader.state_dict(), file := io.BytesIO())
        return file.getvalue()

    def resumed(rank, kind, saved):
        loader = make(rank + 7, kind, num_workers=1)
        loader.load_state_dict(json.loads(json.dumps(torch.load(io.BytesIO(saved)))))
        return take(loader), take(loader)

    two, three = ranks(2), ranks(3)
    for kind in SAMPLERS:
        shares, lengths = zip(*two.run(undisturbed, kind), strict=True)
        epochs = [steps_of(epoch) for epoch in zip(*shares, strict=True)]
        assert set(lengths) == {len(epochs[0])} and epochs[0] != epochs[1]
        options = SAMPLERS[kind](0)
        if kind == "batches":
            assert epochs == [list(map(sorted, options["batch_sampler"])) for _ in range(3)]
        elif kind == "weighted":
            batches = BatchSampler(options["sampler"], 4, False)
            assert epochs == [list(map(sorted, batches)) for _ in range(3)]
        else:
            assert sorted(itertools.chain(*epochs[0])) == list(range(20))
        shares = three.run(resumed, kind, two.run(interrupted, kind)[1])
        assert [steps_of(epoch) for epoch in zip(*shares, strict=True)] == [
            epochs[1][2:],
            epochs[2],
        ]


def test_options_that_do_not_go_together():
    divided = DistributedSampler(range(8), 2, 0)
    for options, error, text in (
        ({}, TypeError, "exactly one of 'batch_size', 'global_batch_size' and"),
        ({"batch_size": 1, "global_batch_size": 2}, TypeError, "exactly one of"),
        ({"global_batch_size": 0}, ValueError, "'global_batch_size' must be at least 1"),
        ({"batch_size": 1, "sampler": [0], "shuffle": True}, ValueError, "decides the order"),
        ({"batch_sampler": [[0]], "drop_last": True}, ValueError, "makes the batches"),
        ({"batch_size": 1, "sampler": itertools.count()}, TypeError, "__iter__ and __len__"),
        ({"batch_size": 1, "sampler": divided}, ValueError, "would divide them again"),
        ({"batch_sampler": BatchSampler(divided, 2, False)}, ValueError, "divide them again"),
    ):
        with pytest.raises(error, match=text):
            mon.data_loader(range(8), **options)
    with pytest.raises(ValueError, match="has no indices"):
        mon.data_loader(Stream(8), 1, sampler=[0])
    with pytest.raises(ValueError, match="saved with sampler=None"):
        state = mon.data_loader(range(8), 1).state_dict()
        mon.data_loader(range(8), 1, sampler=[0]).load_state_dict(state)


def test_the_length_of_a_share_draws_nothing_and_a_dataclass_is_emptied(ranks):
    @dataclasses.dataclass
    class Batch:
        values: torch.Tensor

    def body(rank):
        sampler, collate = (
            torch.utils.data.SequentialSampler(range(5)),
            lambda s: Batch(torch.tensor(s)),
        )
        loader = mon.data_loader(range(5), global_batch_size=4, sampler=sampler, collate_fn=collate)
        assert rank == 1 or len(loader.sampler) == 3
        return [batch.values.tolist() for batch in loader]

    assert ranks(2).run(body) == [[[0, 2], [4]], [[1, 3], []]]
