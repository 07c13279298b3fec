"""Decides when a model's gradients are averaged. The averaging itself is in C++."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable

import torch
from torch import nn

from mesh import _gpu
from mesh._errors import MeshError, PeerDiedError
from mesh._native import C
from mesh._runtime.session import Session
from mesh._runtime.state import process
from mesh._train import watch
from mesh._train.backward import BackwardPass, is_in_backward, is_in_compiled_backward
from mesh._train.hooks import GradientHooks
from mesh._train.replicas import Replicas, broadcast_gradients
from mesh._train.wrapped import average_gradients

# How many members are stepping, the first of them, and whether this one is.
Participation = tuple[int, int, bool]

_AVERAGED_ACROSS_EPOCHS, _CHANGED = 1, 2  # Of C++'s Reducer::Outcome.


class Sync:
    def __init__(
        self, model: nn.Module, session: Session, members: C.Communicator, source: int
    ) -> None:
        """All members start with the parameters and buffers of the member `source`."""
        self.members = members
        self.paused = 0  # The depth of no_sync blocks.
        self.announce: Callable[[Sync], Participation] | None = None  # Set inside a join block.
        self._serial = next(process.training.serials)
        self._replicas = Replicas(model, members)
        self._hooks = GradientHooks(self._on_gradient, self._on_parameter_freed)
        self._thread: int | None = None  # The one whose gradients wait to be averaged.
        self._pass: BackwardPass | None = None  # It will call us at its end.
        self._pass_syncs = False  # False if all its gradients have come inside no_sync.
        self._last_pass_failed = False
        self._shares_parameters = self._has_wrappers = False
        model_id = session.next_model(members)
        on_gpu = any(_gpu.is_gpu(parameter.device) for parameter in model.parameters())
        background = _open_background(session, members, on_gpu)
        if background is not None:
            weakref.finalize(self, session.close_later, background)
        self._reducer = C.Reducer(members, background, model_id)
        self._take_stock(source, copy_everything=True)

    def detach(self) -> None:
        self._hooks.remove_all()
        watch.forget(self)
        process.training.syncs.discard(self)

    def watch(self, parameter: torch.Tensor) -> None:
        """Hooks a new parameter, which the next sync will take in."""
        self._hooks.add(parameter)

    def synced_parameters(self) -> list[torch.Tensor]:
        return self._replicas.inventory.contents(set()).parameters

    def local_parameters(self) -> list[torch.Tensor]:
        """Those that are marked for DDP to ignore."""
        return self._replicas.inventory.contents(set()).ignored

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        """Raises if the step would use a gradient that should have been averaged, and was not."""
        if self.paused:
            return
        stepped = [p for group in optimizer.param_groups for p in group["params"]]
        if is_in_backward() and self._own_gradients(stepped):
            raise MeshError(
                "an optimizer stepped during backward(), before the gradients were averaged, so "
                "the replicas would drift apart. Step it after backward(), and not in a hook"
            )
        if self._own_gradients(self._hooks.missing_from(stepped)):
            raise MeshError(
                "a parameter was put into a distributed model, or lost its hooks, in a way that "
                "mesh could not see, and its gradient may not have been averaged. Call "
                "distribute(model) again after the change"
            )
        # A closure is about to replace these gradients, and zeros are the same on all ranks.
        failed = (self._last_pass_failed or self._pass_syncs) and not has_closure
        if failed and any(gradient.any() for gradient in self._own_gradients(stepped)):
            raise MeshError(
                "the last backward() failed, so its gradients were not averaged and the replicas "
                "would drift apart. Call zero_grad(), or run another backward(), before the step"
            )

    def _own_gradients(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        own = set(map(id, self.synced_parameters())) if parameters else ()
        return [p.grad for p in parameters if id(p) in own and p.grad is not None]

    def stop_predicting(self) -> None:
        self._reducer.stop_predicting()

    def synchronize(self, participation: Participation | None = None) -> None:
        """Averages the gradients and hands out the buffers."""
        try:
            if participation is None and self.announce is not None:
                participation = self.announce(self)
            if not self._finish(participation):
                self._take_stock(participation[1] if participation else 0, copy_everything=False)
                if not self._finish(participation):
                    raise MeshError("the model changed while its gradients were being averaged")
            self._pass_syncs = self._last_pass_failed = False
        except PeerDiedError as error:
            if self.announce is not None or not error._left_in_order:
                raise
            explained = PeerDiedError(
                f"{error}. If ranks run different numbers of steps, put the loop inside "
                "`with mesh.join(model, optimizer):`",
                error.rank,
            )
            explained._left_in_order = True
            raise explained from None
        finally:
            self.forget_backward()

    def copy_from(self, source: int) -> None:
        """Makes every member's parameters, buffers and gradients those of the member `source`."""
        self._take_stock(source, copy_everything=True)
        broadcast_gradients(self._replicas.parameters(), self.members, source)
        if self._has_wrappers:
            wrappers = [parameter for parameter, _ in self._replicas.wrappers()]
            average_gradients(wrappers, self.members, 1, self.members.me == source, to_all=True)
        self._thread = None
        self._last_pass_failed = False

    def _on_parameter_freed(self, name: str) -> None:
        # Module.to() and its like may replace parameters without registering the new ones.
        if isinstance(successor := self._replicas.inventory.parameter_named(name), nn.Parameter):
            self._hooks.add(successor, name=name)

    def _on_gradient(self, index: int | None, parameter: torch.Tensor) -> None:
        if self._pass is None:
            if not self.paused and is_in_compiled_backward():
                raise MeshError(
                    "mesh.distribute cannot average gradients under compiled autograd, which does "
                    "not tell when backward() has ended. Turn it off, or use DDP on the backend "
                    "'mesh'. torch.compile of the model itself works"
                )
            self._thread = threading.get_ident()
            self._pass = BackwardPass(self._end_pass)
        elif self._pass.is_between_tasks:
            self._pass.join_current_task()
        if self.paused:
            if index is not None:
                self._reducer.note_gradient(index, parameter)
            return
        self._pass_syncs = True
        if index is not None:
            # No suppress(), which would cost a microsecond for each parameter.
            try:  # noqa: SIM105
                self._reducer.on_gradient(index, parameter)
            except PeerDiedError:
                pass  # synchronize() meets it again, and explains it.

    def _end_pass(self, ended: BackwardPass, succeeded: bool) -> None:
        if ended is not self._pass:
            return  # The end of another model's pass has synced this one too.
        if not self._pass_syncs:
            self._pass = None
            # After one that succeeded, a step on local gradients is the user's own wish.
            self._last_pass_failed = not succeeded
            self._reducer.abandon_pass()
        elif succeeded:
            _end_backward(ended.task)
        else:
            self.forget_backward()

    def forget_backward(self) -> None:
        self._last_pass_failed |= self._pass_syncs
        self._thread = self._pass = None
        self._pass_syncs = False
        self._reducer.abandon_pass()

    def _finish(self, participation: Participation | None) -> bool:
        known = self._replicas.parameters()
        present, buffers, ignored = self._replicas.inventory.contents(
            self._replicas.skipped_buffers
        )
        wrappers = [p for p, _ in self._replicas.wrappers()] if self._has_wrappers else []
        known_ids = set(map(id, known + wrappers))
        changed = not (
            known_ids.issuperset(map(id, present)) and known_ids.isdisjoint(map(id, ignored))
        )
        epoch = None if participation else process.training.shuffled_epoch
        outcome = self._reducer.finish(known, buffers, changed, epoch, participation)
        if self._has_wrappers and outcome != _CHANGED:
            stepping, _, contributes = participation or (self.members.size, 0, True)
            average_gradients(wrappers, self.members, stepping, contributes)
        if self._shares_parameters:
            self.stop_predicting()  # Two models cannot both have a gradient in flight.
        if outcome == _AVERAGED_ACROSS_EPOCHS:
            warnings.warn(
                "mesh: the ranks' data loaders are in different epochs, so samples are repeated "
                "and missed. Each pass counts, even next(iter(loader)): make it on every rank",
                RuntimeWarning,
                stacklevel=2,
            )
        return outcome != _CHANGED

    def _take_stock(self, source: int, copy_everything: bool) -> None:
        self._replicas.agree(source, copy_everything)
        parameters = [p for p in self._replicas.parameters() if p is not None]
        self.detach()
        self._reducer.set_parameters(parameters, self._replicas.dim_orders())
        for index, name in enumerate(self._replicas.names()):
            self._hooks.add(parameters[index], index, name)
        self._has_wrappers = bool(wrappers := self._replicas.wrappers())
        for wrapper, entry in wrappers:
            self._hooks.add(wrapper, name=entry.name)
        watch.follow(self, [module for _, module in self._replicas.inventory.modules()])
        own = set(map(id, parameters))
        for other in list(process.training.syncs):
            if not own.isdisjoint(map(id, other._replicas.parameters())):
                self._shares_parameters = other._shares_parameters = True
                other.stop_predicting()
        process.training.syncs.add(self)


def _open_background(
    session: Session, members: C.Communicator, on_gpu: bool
) -> C.Communicator | None:
    """A communicator for gradients that travel during backward, if that pays on every member."""
    wish = session.settings.overlap
    if wish is None:
        wish = (
            on_gpu or members.spans_hosts or session.cores_per_rank >= torch.get_num_threads() + 1
        )
    if not all(C.gather_sizes(members, "distribute", -1, 0, int(wish), None)):
        return None
    return session.open(members.ranks, ("gradients", members.context), members.timeout)


def _end_backward(task: int) -> None:
    # By task, and not by thread: each GPU's hooks run on a thread that all tasks share.
    waiting = [
        s for s in process.training.syncs if s._pass and s._pass.task == task and s._pass_syncs
    ]
    threads = {sync._thread for sync in waiting}
    # This takes in what no_sync left behind in models that the last backward did not reach.
    waiting += [
        s
        for s in process.training.syncs
        if s._pass is None and s._thread in threads and not s.paused
    ]
    # In the order of distribute(), since ranks may reach their models in different orders.
    waiting.sort(key=lambda sync: sync._serial)
    try:
        while waiting:
            waiting.pop(0).synchronize()
    finally:
        for sync in waiting:
            sync.forget_backward()
