"""Saves loaders in the middle of their work, and shows what they yield after loading a state."""

import itertools

from torch.utils.data import IterableDataset

import mesh as mon

RANKS = 3
# A case has a dataset, the loader's options, and how many epochs and steps precede the saving.
CASES = {
    "in order": ("list", 23, {}, 0, 1),
    "shuffled": ("list", 29, {"shuffle": True, "seed": 7}, 2, 2),
    "shuffled, before the first step": ("list", 13, {"shuffle": True}, 0, 0),
    "shuffled, between epochs": ("list", 14, {"shuffle": True, "seed": 2**40 + 1}, 1, 0),
    "shuffled, after the last step": ("list", 12, {"shuffle": True, "seed": -3}, 0, 2),
    "uneven": ("list", 19, {"shuffle": True, "seed": 1, "even": False}, 1, 1),
    "drop_last": ("list", 23, {"shuffle": True, "seed": 2, "drop_last": True}, 1, 1),
    "stream": ("sized stream", 19, {}, 1, 1),
    "stream of unknown length": ("stream", 20, {"even": False}, 0, 2),
    "stream with drop_last": ("stream", 23, {"even": False, "drop_last": True}, 0, 1),
    "stream with workers": ("sized stream", 26, {"num_workers": 2}, 0, 1),
}


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


class SizedStream(Stream):
    def __len__(self):
        return self.length


DATASETS = {"list": range, "stream": Stream, "sized stream": SizedStream}


def record():
    """Each case carries its own recipe, so that a record outlasts changes to CASES."""
    by_rank = mon.spawn(_save_and_resume, nprocs=RANKS)
    return {
        name: case | {"resumed": [cases[name]["resumed"] for cases in by_rank]}
        for name, case in by_rank[0].items()
    }


def resume(case):
    """This rank's batches in the rest of the saved epoch and in the next, one line for each."""
    # The seed is left out, because it must come from the state.
    loader = _loader(case, {k: v for k, v in case["options"].items() if k != "seed"})
    loader.load_state_dict(case["state"])
    return [f"epoch {loader.epoch}: {[batch.tolist() for batch in loader]}" for _ in range(2)]


def state_after_loading(case):
    loader = _loader(case, case["options"])
    loader.load_state_dict(case["state"])
    return loader.state_dict()


def _save_and_resume(rank):
    mon.init()
    cases = {}
    for name, (dataset, length, options, epochs, steps) in CASES.items():
        case = {"dataset": dataset, "length": length, "options": {"batch_size": 2} | options}
        loader = _loader(case, case["options"])
        for _ in range(epochs):
            list(loader)
        list(itertools.islice(loader, steps))
        case["state"] = loader.state_dict()
        cases[name] = case | {"resumed": resume(case)}
    return cases


def _loader(case, options):
    return mon.data_loader(DATASETS[case["dataset"]](case["length"]), **options)
