"""Follows the training loop, so that it can be put back to a point between two steps.

A *commit* is such a point: the loop has taken an optimizer step, and asks for its next batch. The
start of an epoch is one too, unless gradients of the last epoch are still being accumulated.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from mesh import _gpu
from mesh._elastic.snapshot import Buffers, Followers, Snapshot
from mesh._elastic.states import States
from mesh._runtime.state import process

# A look for replacements is a system call, which a very short step would notice.
_LOOK_SECONDS = 0.1
_REOPENED = (
    "the ranks changed after a pass over the loader was left early, so the next pass goes on with "
    "the rest of that epoch"
)


class Progress(NamedTuple):
    """The greater one is further ahead."""

    steps: int
    commits: int  # These have come since the last step.


@dataclass
class _Schedule:
    scheduler: LRScheduler
    saved: int = 0  # This is its count at the last commit.
    follows_steps: bool | None = None  # Whether every iteration so far has stepped it.


class Commits:
    def __init__(self, states: States, between_steps: Callable[[], None]) -> None:
        """`between_steps` is called now and then where it may raise without a step being lost."""
        self._states = states
        self._between_steps = between_steps
        self._steps = self._commits = 0
        self.moved_at = time.monotonic()  # The loop last committed or stepped then.
        self._next_look = self.failed_at = 0.0
        self._has_loader = bool(states.loaders)
        self._has_optimizer = bool(states.optimizers)
        self._schedules = [
            _Schedule(other)
            for other in states.others
            if isinstance(other, LRScheduler) and not isinstance(other, ReduceLROnPlateau)
        ]
        self.restart(self.progress)

    @property
    def progress(self) -> Progress:
        return Progress(self._steps, self._commits)

    def restart(self, progress: Progress) -> None:
        """The states are now those of a rank that had come this far."""
        self._steps, self._commits = progress
        self._steps_at_restart = self._steps
        self._buffers, self._snapshot = Buffers(self._states), Snapshot(self._states)
        self._followers = Followers(self._states)
        self._save()

    @contextmanager
    def following(self) -> Iterator[None]:
        self.moved_at = time.monotonic()
        process.training.batch_observer = self
        with ExitStack() as stack:
            stack.callback(setattr, process.training, "batch_observer", None)
            # Optimizers that were not passed may be inside one of the other states.
            for one in self._states.optimizers:
                stack.enter_context(one.register_step_post_hook(self._after_step))
            if not self._states.optimizers:
                stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            if not self._states.loaders:
                stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            if _gpu.count():
                stack.enter_context(register_optimizer_step_pre_hook(_confirm_before_step))
            yield

    def before_batch(self, loader: Any, starts_pass: bool) -> None:
        if self._states.loaders and loader not in self._states.loaders:
            return
        self._has_loader = True
        # Without an optimizer, nothing says where a step ends but the next batch.
        if not self._has_optimizer and self._has_batches:
            _confirm_gpu_results()
            self._steps, self._commits, self._has_stepped = self._steps + 1, 0, True
        if self._has_stepped:
            for schedule in self._schedules:
                if schedule.follows_steps is not False:
                    schedule.follows_steps = schedule.scheduler.last_epoch == schedule.saved + 1
        elif self._has_batches or not starts_pass:
            return
        self._commits += 1
        self._save()
        if self.moved_at >= self._next_look:
            self._look()

    def after_batch(self, loader: Any) -> None:
        if not self._states.loaders or loader in self._states.loaders:
            self._has_batches = True

    def after_leaving(self, loader: Any) -> None:
        if loader in self._states.loaders:
            self._left_at = time.monotonic()

    def roll_back(self, has_returned: bool) -> list[str]:
        """Puts the states back to the last commit, unless a step has counted since.

        Returns a warning for each way in which the run may now differ from an undisturbed one.
        """
        # An error that unwinds the loop leaves the pass too, but only after it has been raised.
        missed, doubts = [], [_REOPENED] * (self._left_at < self.failed_at and not has_returned)
        self._snapshot.restore_modes()
        if self._has_loader and not self._has_stepped:
            self._snapshot.restore()
            self._buffers.restore()
            self._followers.restore()
        elif self._has_loader and not has_returned:
            missed = self._finish_iteration()
        elif not has_returned:
            self._buffers.restore()
        for scaler in self._scalers():
            scaler._per_optimizer_states.clear()  # It would refuse a second unscale_().
        self._states.clear_gradients()
        self._save()
        self._snapshot.restore()  # Otherwise a loader would take its open pass for abandoned.
        return doubts + ([_explain_missed(missed, self._states)] if missed else [])

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        """Without a loader, a rank leaves here. That is like a failure of the gradient sync."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._before_step)(optimizer)  # type: ignore[no-any-return]
        is_first = optimizer is next(iter(self._states.optimizers), optimizer)
        if is_first and not self._has_loader and self.moved_at >= self._next_look:
            self._look()
        return None

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._after_step)(optimizer)  # type: ignore[no-any-return]
        self._steps, self._commits = self._steps + 1, 0
        self._has_optimizer = self._has_stepped = True
        if self._has_loader:
            self._stepped_optimizers.append(optimizer)
        else:
            self.moved_at = time.monotonic()
            self._buffers.save()
        return None

    def _save(self) -> None:
        self._has_stepped = self._has_batches = False
        self._left_at = math.inf
        self._stepped_optimizers: list[Optimizer] = []
        self._snapshot.save()
        for schedule in self._schedules:
            schedule.saved = schedule.scheduler.last_epoch
        if self._buffers.exist:
            self._buffers.save()
        if self._followers.exist:
            self._followers.save()
        self.moved_at = time.monotonic()

    def _look(self) -> None:
        """Takes at least one step first, so that no stream of replacements can stall the job."""
        if self._steps > self._steps_at_restart:
            self._next_look = self.moved_at + _LOOK_SECONDS
            self._between_steps()

    def _scalers(self) -> list[Any]:
        scalers = (s for s in self._states.others if isinstance(s, torch.amp.GradScaler))
        return [scaler for scaler in scalers if scaler.is_enabled()]

    def _finish_iteration(self) -> list[Any]:
        """A collective has failed after the step, so the rest of the loop's body has not run."""
        known = self._scalers()
        for scaler in known:
            if scaler._per_optimizer_states:
                scaler.update()
        for schedule in self._schedules:
            if schedule.follows_steps and schedule.scheduler.last_epoch == schedule.saved:
                schedule.scheduler.step()
            if schedule.follows_steps is not None:
                known.append(schedule.scheduler)
        idle = [one for one in self._states.optimizers if one not in self._stepped_optimizers]
        return [
            *idle,
            *self._followers.models,
            *(s for s in self._states.others if all(s is not k for k in known)),
        ]


def _confirm_before_step(
    _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A closure makes its gradients after this hook, so it confirms them by itself."""
    _confirm_gpu_results()
    is_positional = len(args) > 1  # The optimizer is the first.
    if not callable(closure := args[1] if is_positional else kwargs.get("closure")):
        return None

    def confirming(*arguments: Any, **options: Any) -> Any:
        loss = closure(*arguments, **options)
        _confirm_gpu_results()
        return loss

    if is_positional:
        return (args[0], confirming, *args[2:]), kwargs
    return args, kwargs | {"closure": confirming}


def _confirm_gpu_results() -> None:
    """A collective on a GPU may fail after it has returned, and a step cannot be undone."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_confirm_gpu_results)()  # type: ignore[no-any-return]
    if process.session is not None:
        process.session.engine.confirm_gpu_results()
    return None


def _explain_missed(missed: list[Any], states: States) -> str:
    places = {id(state): place for place, state in enumerate(states.all, 1)}
    names = ", ".join(f"{type(state).__name__} (state {places[id(state)]})" for state in missed)
    return (
        "the ranks changed in a collective after an optimizer's step. That step counts, but the "
        f"rest of its iteration did not run, so these may have missed an update: {names}"
    )
