"""Decides when a model's gradients are averaged. The averaging itself is in C++."""

from __future__ import annotations

import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from mesh import _gpu
from mesh._errors import MeshError, PeerDiedError
from mesh._native import C
from mesh._session import Session
from mesh._train import loader, watch
from mesh._train.backward import EndOfBackward, is_in_backward
from mesh._train.replicas import Replicas

# How many members are stepping, the first of them, and whether this one is.
Participation = tuple[int, int, bool]

_AVERAGED_ACROSS_EPOCHS, _CHANGED = 1, 2  # Of C++'s Reducer::Outcome.

_serials = itertools.count()
_syncs: weakref.WeakSet[Sync] = weakref.WeakSet()


class Sync:
    def __init__(self, model: nn.Module, session: Session, members: C.Communicator) -> None:
        self.members = members
        self.paused = 0  # The depth of no_sync blocks.
        self.announce: Callable[[Sync], Participation] | None = None  # Set inside a join block.
        self._serial = next(_serials)
        self._replicas = Replicas(model, members)
        self._hooks: list[RemovableHandle] = []
        self._thread: int | None = None  # The one whose gradients wait to be averaged.
        self._pass: int | None = None  # The running backward pass, which will call us at its end.
        self._synced_since_step = False
        self._shares_parameters = False
        model_id = session.next_model(members)
        on_gpu = any(_gpu.is_gpu(parameter.device) for parameter in model.parameters())
        background = _open_background(session, members, on_gpu)
        if background is not None:
            weakref.finalize(self, session.close_later, background)
        self._reducer = C.Reducer(members, background, model_id)
        self._take_stock(source=0, copy_everything=True)

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks.clear()
        watch.forget(self)
        _syncs.discard(self)

    def watch(self, parameter: torch.Tensor, index: int | None = None) -> None:
        """Without an index it is a newcomer, which the next sync will take in."""
        if nn.parameter.is_lazy(parameter) or not (
            parameter.is_floating_point() or parameter.is_complex()
        ):
            return
        # A frozen parameter gets its hook now, in case it is unfrozen later.
        trainable = parameter.requires_grad
        if not trainable and parameter.is_inference():
            return
        parameter.requires_grad_(True)
        self._hooks.append(
            parameter.register_post_accumulate_grad_hook(
                functools.partial(self._on_gradient, index)
            )
        )
        parameter.requires_grad_(trainable)

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        synced, self._synced_since_step = self._synced_since_step, False
        if (synced and not is_in_backward()) or self.paused:
            return
        stepped = {
            id(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        }
        stepped.intersection_update(map(id, self._replicas.inventory.tensors(set())[0]))
        if stepped and is_in_backward():
            raise MeshError(
                "an optimizer stepped during backward(), before the gradients were averaged, so "
                "the replicas would drift apart. Step it after backward(), and not in a hook"
            )
        if stepped.difference(map(id, self._replicas.parameters())):
            raise MeshError(
                "a parameter was put into a distributed model in a way that mesh could not see, "
                "and its gradient was not averaged. Call distribute(model) again after the change"
            )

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
            self._synced_since_step = True
        except PeerDiedError as error:
            if self.announce is not None or "shut down or exited" not in str(error):
                raise
            raise PeerDiedError(
                f"{error}. If ranks run different numbers of steps, put the loop inside "
                "`with mesh.join(model, optimizer):`",
                error.rank,
            ) from None
        finally:
            self._forget_backward()

    def copy_from(self, source: int) -> None:
        """Makes every member's parameters, buffers and gradients those of the member `source`."""
        self._take_stock(source, copy_everything=True)
        self._replicas.copy_gradients(source)
        self._thread = None

    def _on_gradient(self, index: int | None, parameter: torch.Tensor) -> None:
        if self._pass is None:
            self._thread = threading.get_ident()
            if self.paused:
                return
            EndOfBackward(self._join_pass, self._end_pass, self._forget_backward)
        if index is not None:
            # No suppress(), which would cost a microsecond for each parameter.
            try:  # noqa: SIM105
                self._reducer.on_gradient(index, parameter)
            except PeerDiedError:
                pass  # synchronize() meets it again, and explains it.

    def _join_pass(self, number: int) -> None:
        self._pass = number

    def _end_pass(self) -> None:
        if self._pass is not None:
            _end_backward(self._pass)

    def _forget_backward(self) -> None:
        self._thread = self._pass = None
        self._reducer.abandon_pass()

    def _finish(self, participation: Participation | None) -> bool:
        known = self._replicas.parameters()
        present, buffers = self._replicas.inventory.tensors(self._replicas.skipped_buffers)
        changed = not set(map(id, known)).issuperset(map(id, present))
        epoch = None if participation else loader.latest_shuffle.epoch
        outcome = self._reducer.finish(known, buffers, changed, epoch, participation)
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
        for index, parameter in enumerate(parameters):
            self.watch(parameter, index)
        watch.follow(self, [module for _, module in self._replicas.inventory.modules()])
        own = set(map(id, parameters))
        for other in list(_syncs):
            if not own.isdisjoint(map(id, other._replicas.parameters())):
                self._shares_parameters = other._shares_parameters = True
                other.stop_predicting()
        _syncs.add(self)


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


def _end_backward(number: int) -> None:
    # By pass, and not by thread: each GPU's hooks run on a thread that all passes share.
    waiting = [sync for sync in _syncs if sync._pass == number]
    threads = {sync._thread for sync in waiting}
    # This takes in what no_sync left behind in models that the last backward did not reach.
    waiting += [s for s in _syncs if s._pass is None and s._thread in threads and not s.paused]
    # In the order of distribute(), since ranks may reach their models in different orders.
    waiting.sort(key=lambda sync: sync._serial)
    try:
        while waiting:
            waiting.pop(0).synchronize()
    finally:
        for sync in waiting:
            sync._forget_backward()
