"""`iterate`: an endpoint that yields. The reader asks for each item with a call of its own."""

from __future__ import annotations

import inspect
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from mesh._errors import MeshError
from mesh.actor._future import Future

if TYPE_CHECKING:
    from mesh._native import C
    from mesh.actor._rpc.instance import Instance

Item = tuple[Any, ...]  # It is empty at the end.


class Iteration:
    """The items of one call, for `for` and `async for`. Dropping it closes the generator."""

    _is_open = False

    def __init__(self, run: Callable[..., Future[Any]], name: str, args: Any, kwargs: Any) -> None:
        """`run` has the actor call a function, with a message of the kind RUN."""
        self._run = run
        self._id = secrets.token_hex(8)
        # This is kept until its item has been returned, so that Ctrl-C loses none.
        self._next: Future[Item] | None = run(_begin, self._id, name, args, kwargs)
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
        if self._is_open:
            self._is_open = False
            with suppress(MeshError):  # The actor also closes the generators of a lost reader.
                if self._next is not None:
                    self._next.cancel()
                self._run(_close, self._id, is_quiet=True)

    async def aclose(self) -> None:
        self.close()

    __del__ = close

    def _ask(self) -> Future[Item]:
        self._next = self._next or self._run(_advance, self._id)
        return self._next

    def _unpack(self, item: Item, end: type[Exception]) -> Any:
        self._next = None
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
