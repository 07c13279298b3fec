"""Lets ranks run different numbers of steps: one that has finished answers the others' syncs."""

from __future__ import annotations

from typing import Any

from mesh import _collectives as collectives
from mesh._native import C
from mesh._train.sync import Participation, Sync

_FINISHED = -1


class Join:
    def __init__(self, syncs: list[Sync], states: list[Any]) -> None:
        if any(sync.members is not syncs[0].members for sync in syncs):
            raise ValueError(
                "the models of one join must have been distributed over the same group"
            )
        if any(sync.announce is not None for sync in syncs):
            raise ValueError("this model is in a join block already")
        self._syncs = syncs
        self._states = states
        self._members = syncs[0].members
        self._last_to_step = 0

    def __enter__(self) -> None:
        for sync in self._syncs:
            sync.stop_predicting()  # A finished rank could not know which buckets to start.
            sync.announce = self._announce

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self._answer_the_others()
                self._equalize()
        finally:
            for sync in self._syncs:
                sync.announce = None

    def _announce(self, sync: Sync) -> Participation:
        turn = self._meet(self._syncs.index(sync))
        assert turn is not None
        return turn[1]

    def _meet(self, own: int) -> tuple[Sync, Participation] | None:
        """Which model is synced next, and by whom; None once all members have finished."""
        models = C.gather_sizes(self._members, "join", -1, 0, own, None)
        stepping = [member for member, model in enumerate(models) if model != _FINISHED]
        if not stepping:
            return None
        self._last_to_step = stepping[0]
        return self._syncs[models[stepping[0]]], (len(stepping), stepping[0], own != _FINISHED)

    def _answer_the_others(self) -> None:
        while turn := self._meet(_FINISHED):
            turn[0].synchronize(turn[1])

    def _equalize(self) -> None:
        """A member that was in the last sync has taken every step."""
        source = self._last_to_step
        for sync in self._syncs:
            sync.copy_from(source)
        is_source = self._members.me == source
        for holder in self._states:
            box = [holder.state_dict() if is_source else None]
            collectives.broadcast_object_list(box, group=self._members, group_src=source)
            if not is_source:
                holder.load_state_dict(box[0])
