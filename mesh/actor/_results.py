"""Two further ways to collect the results of a call: folded into one, or sent to a port."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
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
        return Reply(client(), _call_of(self._endpoint.call(*args, **kwargs)), self._fold)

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
    call = _call_of((endpoint.call if selection == "all" else endpoint.choose)(*args, **kwargs))
    if port is None:
        return
    unsent = dict.fromkeys(range(call.size), True)

    def pass_on() -> None:
        for index in list(call.answers):
            if unsent.pop(index, False):
                try:
                    result = call.result(index)
                except MeshError as error:
                    port.exception(error)
                else:
                    port.send(result)
        if not unsent:
            call.callbacks.clear()  # This function refers to the call.

    call.callbacks.append(pass_on)
    pass_on()


def _call_of(future: Future[Any]) -> Call:
    assert isinstance(future, Reply)
    return future._call
