"""Makes the replicas of a model equal: at the start, after a change, and at the end of a join."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from mesh._errors import MismatchError
from mesh._native import C
from mesh._runtime import collectives, object_collectives
from mesh._train.inventory import Entry, Inventory, first_difference, without_repeats
from mesh._train.subclasses import is_wrapper, plain_tensors


class Replicas:
    def __init__(self, model: torch.nn.Module, members: C.Communicator) -> None:
        self.inventory = Inventory(model)
        self.skipped_buffers: set[str] = set()
        self._members = members
        self._parameters: list[tuple[weakref.ref[torch.Tensor], Entry]] = []
        self._wrappers: list[tuple[weakref.ref[torch.Tensor], Entry]] = []

    def parameters(self) -> list[torch.Tensor | None]:
        """Those that all members last agreed on; None for one that has been freed since."""
        return [reference() for reference, _ in self._parameters]

    def wrappers(self) -> list[tuple[torch.Tensor, Entry]]:
        """The parameters without memory of their own, which parameters() leaves out."""
        found = ((reference(), entry) for reference, entry in self._wrappers)
        return [(parameter, entry) for parameter, entry in found if parameter is not None]

    def names(self) -> list[str]:
        return [entry.name for _, entry in self._parameters]

    def dim_orders(self) -> list[tuple[int, ...]]:
        return [entry.dim_order for _, entry in self._parameters]

    def agree(self, source: int, copy_everything: bool) -> None:
        """Checks that all members have the same model, and copies what is new from `source`."""
        known = {id(reference()): entry for reference, entry in self._parameters + self._wrappers}
        own = self.inventory.entries(known)
        gathered: list[Any] = [None] * self._members.size
        object_collectives.all_gather_object(gathered, [entry for entry, _ in own], self._members)
        # A cache outside the state_dict may grow with each rank's inputs, and is then its own.
        common = set.intersection(*map(set, gathered))
        skipped = {
            e.name for entries in gathered for e in entries if not e.persistent and e not in common
        }
        shared = {
            rank: [entry for entry in entries if entry.name not in skipped]
            for rank, entries in zip(self._members.ranks, gathered, strict=True)
        }
        if difference := first_difference(shared):
            raise MismatchError(f"the model differs between ranks: {difference}")

        self.skipped_buffers = skipped
        self._parameters, self._wrappers = [], []
        tensors = [tensor for entry, tensor in own if entry.name not in skipped]
        for tensor, entries in zip(tensors, zip(*shared.values(), strict=True), strict=True):
            is_parameter = entries[source].kind == "parameter"
            if copy_everything or (is_parameter and any(entry.is_new for entry in entries)):
                for plain in plain_tensors(tensor):
                    self._broadcast(plain, source)
            if is_parameter:
                kept = self._wrappers if is_wrapper(tensor) else self._parameters
                kept.append((weakref.ref(tensor), entries[source]))
        self.inventory.remember_modules()

    def _broadcast(self, tensor: torch.Tensor, source: int) -> None:
        if tensor.layout == torch.strided:
            collectives.broadcast(
                without_repeats(tensor.detach()), group=self._members, group_src=source
            )
            return
        box = [tensor.detach()]
        object_collectives.broadcast_object_list(box, group=self._members, group_src=source)
        with torch.no_grad():
            tensor.copy_(box[0])


def broadcast_gradients(
    parameters: Iterable[torch.Tensor | None], members: C.Communicator, source: int
) -> None:
    # They go one at a time, so that this takes no second copy of them all.
    for parameter in parameters:
        box = [parameter.grad if parameter is not None else None]
        object_collectives.broadcast_object_list(box, group=members, group_src=source)
        if parameter is not None and members.me != source:
            parameter.grad = None if box[0] is None else box[0].to(parameter.device)
