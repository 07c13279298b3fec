"""Lets ranks run different numbers of steps: one that has finished answers the others' syncs."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Joinable
from torch.optim import Optimizer

from mesh._native import C
from mesh._runtime import object_collectives
from mesh._train.replicas import broadcast_gradients
from mesh._train.sync import Participation, Sync
from mesh._train.watch import closure_of

_FINISHED = -1


class _Turn(NamedTuple):
    event: int  # The index of a model to sync or, after the models, of a sharded optimizer to step.
    participation: Participation


class Join:
    def __init__(self, syncs: list[Sync], states: list[Any]) -> None:
        if any(sync.members is not syncs[0].members for sync in syncs):
            raise ValueError(
                "the models of one join must have been distributed over the same group"
            )
        if any(sync.announce is not None for sync in syncs):
            raise ValueError("this model is in a join block already")
        self._syncs = syncs
        self._members = syncs[0].members
        # Each member of a ZeroRedundancyOptimizer updates its own shard, and so takes every step.
        self._sharded = [s for s in states if isinstance(s, Joinable) and isinstance(s, Optimizer)]
        self._replicated = [state for state in states if state not in self._sharded]
        for optimizer in self._sharded:
            if dist.get_process_group_ranks(optimizer.join_process_group) != self._members.ranks:
                raise ValueError(
                    f"the {type(optimizer).__name__} of a join must be sharded over the same ranks "
                    "as its models are distributed over"
                )
        self._last_to_step = 0
        self._step_hooks = ExitStack()

    def __enter__(self) -> None:
        for sync in self._syncs:
            sync.stop_predicting()  # A finished rank could not know which buckets to start.
            sync.announce = self._announce_sync
        for event, optimizer in enumerate(self._sharded, len(self._syncs)):
            hook = functools.partial(self._announce_step, event)
            self._step_hooks.enter_context(optimizer.register_step_pre_hook(hook))

    def __exit__(self, error_type: object, *_: object) -> None:
        self._step_hooks.close()
        try:
            if error_type is None:
                self._answer_the_others()
                self._equalize()
        finally:
            for sync in self._syncs:
                sync.announce = None

    def _announce_sync(self, sync: Sync) -> Participation:
        turn = self._agree_on_turn(self._syncs.index(sync))
        assert turn is not None
        return turn.participation

    def _announce_step(self, event: int, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if (closure := closure_of(args, kwargs)) is not None:
            # Its backward() must come before the step, as the finished members expect.
            with torch.enable_grad():
                loss = closure()
            args, kwargs = args[:1], kwargs | {"closure": lambda: loss}
        turn = self._agree_on_turn(event)
        assert turn is not None
        self._share_step(optimizer, turn.participation)
        return args, kwargs

    def _agree_on_turn(self, own: int) -> _Turn | None:
        """What happens next, and who takes part; None once all members have finished."""
        events = C.gather_sizes(self._members, "join", -1, 0, own, None)
        stepping = [member for member, event in enumerate(events) if event != _FINISHED]
        if not stepping:
            return None
        self._last_to_step = stepping[0]
        return _Turn(events[stepping[0]], (len(stepping), stepping[0], own != _FINISHED))

    def _answer_the_others(self) -> None:
        while turn := self._agree_on_turn(_FINISHED):
            if turn.event < len(self._syncs):
                self._syncs[turn.event].synchronize(turn.participation)
            else:
                optimizer = self._sharded[turn.event - len(self._syncs)]
                self._share_step(optimizer, turn.participation)
                optimizer.step()

    def _share_step(self, optimizer: Optimizer, participation: Participation) -> None:
        """Finished members have not run the code that clips gradients or schedules the rate."""
        stepping, source, _ = participation
        if stepping < self._members.size:
            self._copy_options(optimizer, source)
            broadcast_gradients(_parameters_of(optimizer), self._members, source)

    def _equalize(self) -> None:
        """A member that was in the last sync has taken every step."""
        source = self._last_to_step
        for sync in self._syncs:
            sync.copy_from(source)
        for optimizer in self._sharded:
            self._copy_options(optimizer, source)
        is_source = self._members.me == source
        for holder in self._replicated:
            state = self._broadcast(holder.state_dict() if is_source else None, source)
            if not is_source:
                self._load(holder, state)

    def _load(self, holder: Any, state: Any) -> None:
        if isinstance(holder, Optimizer):
            # The state of a parameter that is each rank's own stays that rank's.
            local = {id(p) for sync in self._syncs for p in sync.local_parameters()}
            for index, parameter in enumerate(_parameters_of(holder) if local else []):
                if id(parameter) in local:
                    state["state"][index] = holder.state.get(parameter, {})
        holder.load_state_dict(state)

    def _copy_options(self, optimizer: Optimizer, source: int) -> None:
        own = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        for group, options in zip(
            optimizer.param_groups, self._broadcast(own, source), strict=True
        ):
            group.update(options)

    def _broadcast(self, value: Any, source: int) -> Any:
        box = [value]
        object_collectives.broadcast_object_list(box, group=self._members, group_src=source)
        return box[0]


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
