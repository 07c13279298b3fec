"""Where a loader stands, and the state_dict that says so."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from mesh._train.draws import Draw
from mesh._train.shares import Shares

_NEWEST_VERSION = 2
# A state must agree with its loader in these, or the same position would mean other samples.
_FIXED_TERMS = ("length", "shuffle", "even", "drop_last", "sampler")


class Position:
    """This is the same on all ranks after the same number of steps."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.go_to(0)

    def go_to(self, epoch: int) -> None:
        self.epoch = epoch
        self.step = 0
        self.done = 0  # The ranks together have had this many samples of the epoch.
        self.begun = False  # Whether a pass over this epoch has been started.
        self.draw: Draw | None = None  # The user's sampler has drawn this for the epoch.

    def to_state(
        self, terms: dict[str, Any], shares: Shares, generators: list[str]
    ) -> dict[str, Any]:
        """Version 1 is written wherever it can express the position, so older mesh can read it."""
        state = {"version": 1, "epoch": self.epoch, "step": self.step, "seed": self.seed, **terms}
        is_plain = shares.batch_size and terms["sampler"] is None
        if is_plain and self.done == shares.samples_in(self.step, terms["length"]):
            del state["sampler"], state["global_batch_size"]
            return state
        return state | {
            "version": 2,
            "done": self.done,
            "draw": self.draw,
            "generators": generators,
        }

    def load_state(self, state: Mapping[str, Any], terms: dict[str, Any], shares: Shares) -> None:
        """Changes nothing if it raises."""
        if not isinstance(state, Mapping) or "version" not in state:
            raise ValueError("this is not the state_dict of a mesh.data_loader")
        if state["version"] not in range(1, _NEWEST_VERSION + 1):
            raise ValueError(
                f"the state has version {state['version']!r}, and this mesh reads up to "
                f"version {_NEWEST_VERSION}; upgrade mesh"
            )
        # A batch size may follow the number of ranks. Otherwise a change is likely a mistake.
        is_same_world = state.get("world_size") == terms["world_size"]
        checks_batch_size = is_same_world and state.get("batch_size") and terms["batch_size"]
        for name in (*_FIXED_TERMS, *(["batch_size"] if checks_batch_size else [])):
            if state.get(name) != terms[name]:
                raise ValueError(
                    f"the state was saved with {name}={state.get(name)}, but this loader has "
                    f"{name}={terms[name]}, so it is not the state of this run"
                )
        epoch, step = _count(state, "epoch"), _count(state, "step")
        if type(seed := state.get("seed")) is not int:
            raise ValueError(f"the state is damaged: seed={seed!r}")
        if state["version"] == 1:
            ranks, batch_size = _count(state, "world_size", 1), _count(state, "batch_size", 1)
            saver = dataclasses.replace(
                shares, ranks=ranks, batch_size=batch_size, global_batch_size=None
            )
            done = saver.samples_in(step, terms["length"])
        else:
            done = _count(state, "done")
        self.go_to(epoch)
        self.seed, self.step, self.done, self.draw = seed, step, done, state.get("draw")


def _count(state: Mapping[str, Any], name: str, least: int = 0) -> int:
    if type(value := state.get(name)) is not int or value < least:
        raise ValueError(f"the state is damaged: {name}={value!r}")
    return value
