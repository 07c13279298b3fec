"""`iterate`: an endpoint that yields. The reader asks for each item with a call of its own."""

from __future__ import annotations

import inspect
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from mesh._errors import MeshError
from mesh.actor._future import Future
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.client import client
from mesh.actor._rpc.messages import RUN
from mesh.actor._rpc.replies import Reply, only_result
from mesh.actor._rpc.sending import Receivers
from mesh.actor._state import state

if TYPE_CHECKING:
    from mesh._native import C
    from mesh.actor._rpc.instance import Instance

Item = tuple[Any, ...]  # It is empty at the end.


class Iteration:
    """The items of one call, for `for` and `async for`. Dropping it closes the generator."""

    _is_open = False

    def __init__(
        self, name: str, actor: Receivers, envelope: bytes, args: Any, kwargs: Any
    ) -> None:
        self._name = name
        self._actor = actor
        self._envelope = envelope
        self._id = secrets.token_hex(8)
        self._client = client()
        # This exists before it is sent, and until its item is returned, so Ctrl-C loses no item.
        self._next = Call(name, actor.addresses)
        self._send(self._next, _begin, name, args, kwargs)
        self._is_open = True

    def __iter__(self) -> Iteration:
        return self

    def __aiter__(self) -> Iteration:
        return self

    def __next__(self) -> Any:
        try:
            item = self._ask().get() if self._is_open else ()
        except MeshError:
            self.close()
            raise
        return self._unpack(item, StopIteration)

    async def __anext__(self) -> Any:
        try:
            item = await self._ask() if self._is_open else ()
        except MeshError:
            self.close()
            raise
        return self._unpack(item, StopAsyncIteration)

    def close(self) -> None:
        """Closes the generator, ahead of this process's later calls. This does not wait."""
        # In a forked child, the generator is still its parent's.
        if self._is_open and self._client is state.client:
            self._is_open = False
            closing = Call(self._name, self._actor.addresses)
            closing.seen = self._next.seen = True
            with suppress(MeshError):  # The actor also closes the generators of a lost reader.
                if self._next.number and not self._next.done:
                    self._client.withdraw(self._next)
                self._send(closing, _close)

    async def aclose(self) -> None:
        self.close()

    __del__ = close

    def _send(self, call: Call, function: Callable[..., Any], *args: Any) -> None:
        self._actor.send(call, RUN, self._envelope, (function, self._id, *args), {})

    def _ask(self) -> Future[Item]:
        if not self._next.number:
            self._send(self._next, _advance)
        return Reply(self._client, self._next, only_result)

    def _unpack(self, item: Item, end: type[Exception]) -> Any:
        self._next = Call(self._name, self._actor.addresses)
        if not item:
            self._is_open = False
            raise end
        return item[0]


def _begin(
    instance: Instance, reader: C.RpcConnection, key: str, name: str, args: Any, kwargs: Any
) -> Any:
    generator = instance.find(name).function(*args, **kwargs)
    if not (inspect.isgenerator(generator) or inspect.isasyncgen(generator)):
        if inspect.iscoroutine(generator):
            generator.close()
        raise TypeError(f"iterate needs an endpoint that yields, and {name} does not")
    instance.generators[key] = (generator, reader)
    return _advance(instance, reader, key)


def _advance(instance: Instance, _: object, key: str) -> Any:
    if key not in instance.generators:
        raise MeshError("the generator has been closed, or was lost in a restart")
    generator = instance.generators[key][0]
    if inspect.isasyncgen(generator):
        return _advance_async(instance, key, generator)
    for item in generator:
        return (item,)
    instance.generators.pop(key, None)
    return ()


async def _advance_async(instance: Instance, key: str, generator: Any) -> Item:
    async for item in generator:
        return (item,)
    instance.generators.pop(key, None)
    return ()


def _close(instance: Instance, _: object, key: str) -> Any:
    return instance.close_generator(key)
