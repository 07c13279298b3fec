from __future__ import annotations

import operator
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from mesh._errors import MeshError
from mesh._settings import Timeout, to_seconds
from mesh._weights.attachments import Attachment, attachments
from mesh._weights.log import closed_error
from mesh._weights.member import Identity, Member
from mesh._weights.turns import Call
from mesh._weights.waiting import Wait
from mesh.actor._state import state as actor_state

# Only a creator that has been stopped takes this long to tell another host the newest version.
_VERSION_SECONDS = 10.0


class WeightStore:
    """Numbered versions of a state dict, which some processes publish and others pull.

    Make it in one process and pickle it to the others, which may be ranks, actors or the script, on
    any hosts. It needs no init(). See docs/weights.md.
    """

    __module__ = "mesh"

    def __init__(self) -> None:
        attachment = attachments.add(Member.create())
        self._identity = attachment.member.identity
        self._is_closed = False
        self._is_original = True

    def publish(self, state: Mapping[str, torch.Tensor]) -> int:
        """Copy the tensors into a new version, and return its number: 1, 2, and so on.

        The tensors may change again once this returns. It waits for no reader. If the state has
        DTensors, every rank of their mesh calls this, and the version exists once all have.
        """
        call = Call(self._identity.store, state)
        try:
            attachment = self._attach(Wait("publish()"))
            attachment.appoint_keeper()
            return attachment.publisher.publish(state, call)
        except BaseException:
            call.count_failure()
            raise

    def pull(
        self, state: Mapping[str, torch.Tensor], min_version: int = 1, timeout: Timeout = None
    ) -> int:
        """Fill the tensors with the newest version, and return its number.

        It waits until that is at least `min_version`. The state may have only some of the keys,
        other floating dtypes, other devices, and DTensors of any mesh. A missing key or another
        shape raises MismatchError before anything is written.
        """
        if isinstance(min_version, bool) or not hasattr(min_version, "__index__"):
            raise TypeError(f"'min_version' must be an integer, not {type(min_version).__name__}")
        if (least := operator.index(min_version)) < 0:
            raise ValueError(f"'min_version' must be zero or more, not {least}")
        wait = Wait("pull()", to_seconds(timeout))
        return self._attach(wait).reader.pull(state, least, wait)

    @property
    def version(self) -> int:
        """The number of the newest version, or 0 if there is none yet."""
        wait = Wait("WeightStore.version", _VERSION_SECONDS)
        return self._attach(wait).member.update(wait, lambda directory: directory.newest)

    def close(self) -> None:
        """End the store for everybody, and free its memory.

        A handle that was unpickled, or inherited by a forked child, closes only itself.
        """
        was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            attachments.detach(self._identity, self, self._is_original)

    def __enter__(self) -> WeightStore:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_closed:
            raise closed_error()
        if (attachment := attachments.find(self._identity)) and attachment.member.is_creator:
            self._identity = attachment.member.describe_for_others()
        return _rebuild, (self._identity,)

    def __repr__(self) -> str:
        return f"WeightStore({self._identity.store[:8]}{', closed' if self._is_closed else ''})"

    def _attach(self, wait: Wait) -> Attachment:
        if self._is_closed:
            raise closed_error()
        return attachments.attach(self._identity, self, wait)


def _rebuild(identity: Identity) -> WeightStore:
    store = object.__new__(WeightStore)
    store._identity, store._is_closed, store._is_original = identity, False, False
    if identity.home == actor_state.machine:
        # The store then outlives its creator, even if that ends before the first call here.
        with suppress(MeshError):
            store._attach(Wait("", 0))
    return store
