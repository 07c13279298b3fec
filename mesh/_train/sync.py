"""Keeps one model's replicas equal. The gradients themselves are averaged in C++."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from mesh import _collectives as collectives
from mesh._errors import MeshError, MismatchError, PeerDiedError
from mesh._native import C
from mesh._session import Session
from mesh._train import registration
from mesh._train.backward import EndOfBackward
from mesh._train.inventory import Entry, Inventory, first_difference, without_repeats

# How many members are stepping, the first of them, and whether this one is.
Participation = tuple[int, int, bool]

_serials = itertools.count()
_pending: list[Sync] = []  # Reached by a backward pass that has not ended.


class Sync:
    def __init__(self, model: nn.Module, session: Session, members: C.Communicator) -> None:
        self.members = members
        self.paused = 0  # The depth of no_sync blocks.
        self.announce: Callable[[Sync], Participation] | None = None  # Set inside a join block.
        self._serial = next(_serials)
        self._inventory = Inventory(model)
        self._parameters: list[weakref.ref[torch.Tensor]] = []
        self._hooks: list[RemovableHandle] = []
        self._skipped_buffers: set[str] = set()
        self._thread: int | None = None  # The one whose backward has reached this model.

        ranks = tuple(members.ranks)
        spare_core = session.cores_per_rank >= torch.get_num_threads() + 1
        wish = session.settings.overlap
        wishes = C.gather_sizes(
            members,
            "distribute",
            -1,
            0,
            int(members.spans_hosts or spare_core if wish is None else wish),
            None,
        )
        background = None
        if all(wishes):
            background = session.open(ranks, ("gradients",), members.timeout)
            weakref.finalize(self, session.close_later, background)
        session.models_made[ranks] += 1
        self._reducer = C.Reducer(members, background, session.models_made[ranks])
        self._take_stock(source=0, everything=True)

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks.clear()
        registration.forget(self)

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

    def stop_predicting(self) -> None:
        self._reducer.stop_predicting()

    def synchronize(self, participation: Participation | None = None) -> None:
        """Averages the gradients and hands out the buffers."""
        try:
            if participation is None and self.announce is not None:
                participation = self.announce(self)
            if not self._finish(participation):
                self._take_stock(source=participation[1] if participation else 0)
                if not self._finish(participation):
                    raise MeshError("the model changed while its gradients were being averaged")
        except PeerDiedError as error:
            if self.announce is not None or "shut down or exited" not in str(error):
                raise
            raise PeerDiedError(
                f"{error}. If ranks run different numbers of steps, put the loop inside "
                "`with mesh.join(model, optimizer):`",
                error.rank,
            ) from None
        finally:
            self._reducer.abandon_pass()

    def copy_from(self, source: int) -> None:
        """Makes every member's parameters and buffers those of the member `source`."""
        self._take_stock(source, everything=True)

    def _on_gradient(self, index: int | None, parameter: torch.Tensor) -> None:
        if self.paused:
            return
        if self._thread is None:
            self._thread = threading.get_ident()
            _pending.append(self)
            EndOfBackward(functools.partial(_end_backward, self._thread), self._forget_backward)
        if index is not None:
            self._reducer.on_gradient(index, parameter)

    def _forget_backward(self) -> None:
        if self._thread is not None:
            self._thread = None
            _pending.remove(self)
            self._reducer.abandon_pass()

    def _finish(self, participation: Participation | None) -> bool:
        known = [reference() for reference in self._parameters]
        present, buffers = self._inventory.tensors(self._skipped_buffers)
        changed = not set(map(id, known)).issuperset(map(id, present))
        return self._reducer.finish(known, buffers, changed, participation)

    def _take_stock(self, source: int, everything: bool = False) -> None:
        """Checks that all members have the same model, and copies what is new from `source`."""
        own = self._inventory.entries({id(reference()) for reference in self._parameters})
        gathered: list[Any] = [None] * self.members.size
        collectives.all_gather_object(gathered, [entry for entry, _ in own], self.members)
        # A cache outside the state_dict may grow with each rank's inputs, and is then its own.
        common = set.intersection(*map(set, gathered))
        self._skipped_buffers = {
            e.name for es in gathered for e in es if not e.persistent and e not in common
        }
        shared = {
            rank: [entry for entry in entries if entry.name not in self._skipped_buffers]
            for rank, entries in zip(self.members.ranks, gathered, strict=True)
        }
        if difference := first_difference(shared):
            raise MismatchError(f"the model differs between ranks: {difference}")

        tensors = [tensor for entry, tensor in own if entry.name not in self._skipped_buffers]
        parameters, dim_orders = [], []
        for tensor, entries in zip(tensors, zip(*shared.values(), strict=True), strict=True):
            entry: Entry = entries[source]
            if everything or (entry.kind == "parameter" and any(e.is_new for e in entries)):
                self._broadcast(tensor, source)
            if entry.kind == "parameter":
                parameters.append(tensor)
                dim_orders.append(entry.dim_order)

        self.detach()
        self._parameters = list(map(weakref.ref, parameters))
        self._reducer.set_parameters(parameters, dim_orders)
        for index, parameter in enumerate(parameters):
            self.watch(parameter, index)
        self._inventory.remember_modules()
        registration.follow(self, [module for _, module in self._inventory.modules()])

    def _broadcast(self, tensor: torch.Tensor, source: int) -> None:
        if tensor.layout == torch.strided:
            collectives.broadcast(
                without_repeats(tensor.detach()), group=self.members, group_src=source
            )
            return
        box = [tensor.detach()]
        collectives.broadcast_object_list(box, group=self.members, group_src=source)
        with torch.no_grad():
            tensor.copy_(box[0])


def _end_backward(thread: int) -> None:
    # In the order of distribute(), since ranks may reach their models in different orders.
    reached = sorted((sync for sync in _pending if sync._thread == thread), key=lambda s: s._serial)
    try:
        for sync in reached:
            sync.synchronize()
    finally:
        for sync in reached:
            sync._forget_backward()
