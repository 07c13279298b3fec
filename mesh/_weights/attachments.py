"""The stores that this process uses.

A process stays attached until close(), whatever becomes of its handles. An actor that gets a new
handle with each call would otherwise map the weights anew each time.
"""

from __future__ import annotations

import os
import threading
import weakref
from contextlib import suppress

from mesh._errors import MeshError
from mesh._weights.member import Identity, Member
from mesh._weights.publisher import Publisher
from mesh._weights.reader import Reader
from mesh._weights.waiting import Wait
from mesh.actor._rpc.address import agent_of_host
from mesh.actor._rpc.requests import run_in_thread
from mesh.actor._state import state

_KEEPER_SECONDS = 10.0


class Attachment:
    def __init__(self, member: Member) -> None:
        self.member = member
        self.publisher = Publisher(member)
        self.reader = Reader(member, self.publisher)
        self.handles: weakref.WeakSet[object] = weakref.WeakSet()  # These have not been closed.
        self._has_keeper = member.is_home

    def appoint_keeper(self) -> None:
        """Has a job's program on this host serve the weights, so they outlive their publisher."""
        gateway = state.gateways.get(state.host)
        if self._has_keeper or gateway is None or gateway.machine != state.machine:
            return
        self._has_keeper = True
        with suppress(MeshError):  # The publisher still serves them itself.
            keeper = agent_of_host(state.host)
            run_in_thread(keeper, _keep, self.member.identity).get(_KEEPER_SECONDS)


class _Attachments:
    def __init__(self) -> None:
        self._by_store: dict[str, Attachment] = {}
        self._lock = threading.RLock()  # Nothing waits for another process while it holds this.

    def find(self, identity: Identity) -> Attachment | None:
        return self._by_store.get(identity.store)

    def attach(self, identity: Identity, handle: object, wait: Wait) -> Attachment:
        """The process stays a participant at least until detach() with this handle."""
        while True:
            with self._lock:
                if (attachment := self.find(identity)) is not None:
                    attachment.handles.add(handle)
                    return attachment
            self.add(Member(identity, wait))

    def detach(self, identity: Identity, handle: object, is_original: bool) -> None:
        with self._lock:
            if (attachment := self.find(identity)) is None:
                return
            attachment.handles.discard(handle)
            is_last = is_original if attachment.member.is_creator else not attachment.handles
            if not is_last:
                return
            del self._by_store[identity.store]
        attachment.member.close()

    def add(self, member: Member) -> Attachment:
        store, made = member.identity.store, Attachment(member)
        if (attachment := self._by_store.setdefault(store, made)) is not made:
            member.close()  # Another thread was faster.
            return attachment

        def on_end() -> None:
            with self._lock:
                if self._by_store.get(store) is made:
                    del self._by_store[store]
            made.publisher.on_gpus.clear()

        member.on_free, member.on_end = made.publisher.free_all_but, on_end
        member.start_watching()
        return made

    def reset_in_child(self) -> None:
        # The parent's objects stay alive, since a child must not free GPU memory.
        vars(self).update(vars(_Attachments()), _inherited=vars(self).copy())


def _keep(identity: Identity) -> None:
    wait = Wait("publish()", _KEEPER_SECONDS)
    member = attachments.attach(identity, attachments, wait).member
    member.serve_file()
    member.update(wait, lambda _: None)  # This returns once the log has the event.


attachments = _Attachments()
os.register_at_fork(after_in_child=attachments.reset_in_child)
