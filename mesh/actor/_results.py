"""Two further ways to collect the results of a call: folded into one, or sent to a port."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

from mesh._errors import MeshError
from mesh.actor._future import Future
from mesh.actor._rpc.call import Call
from mesh.actor._rpc.client import client
from mesh.actor._rpc.handle import Endpoint
from mesh.actor._rpc.ports import Port
from mesh.actor._rpc.replies import Reply

Total = TypeVar("Total")


class Accumulator(Generic[Total]):
    """Calls every rank, and folds the results into `identity` in the order of the ranks."""

    def __init__(
        self, endpoint: Endpoint, identity: Total, combine: Callable[[Total, Any], Total]
    ) -> None:
        self._endpoint = endpoint
        self._identity = identity
        self._combine = combine

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Future[Total]:
        """Calls the endpoint on all its actors, and combines their results in order."""
        reply = self._endpoint.call(*args, **kwargs)
        assert isinstance(reply, Reply)
        return Reply(client(), reply._call, self._fold)

    def _fold(self, call: Call) -> Total:
        return functools.reduce(self._combine, call.results(), self._identity)


def send(
    endpoint: Endpoint,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    port: Port[Any] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Calls all ranks, or one. This process passes each result or error on to `port`."""
    if selection not in ("all", "choose"):
        raise ValueError(f"'selection' must be 'all' or 'choose', not {selection!r}")
    if port is None and selection == "all":
        return endpoint.broadcast(*args, **kwargs)
    is_all = selection == "all"
    replies = endpoint.stream(*args, **kwargs) if is_all else [endpoint.choose(*args, **kwargs)]
    if port is not None:
        # A port may hold its sender back, which the thread that reads replies must never be.
        threading.Thread(target=_pass_on, args=(replies, port), daemon=True).start()


def _pass_on(replies: Iterable[Future[Any]], port: Port[Any]) -> None:
    for reply in replies:
        try:
            result = reply.get()
        except MeshError as error:
            port.exception(error)
        else:
            port.send(result)
