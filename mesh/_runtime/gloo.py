"""Gloo between the hosts of a group. It meets over mesh's links, so it needs no store."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from mesh._runtime import c10d as _c10d

AllGather = Callable[[str], list[str]]

# Waiting for late ranks is mesh's job, so this covers only Gloo's TCP handshakes.
_CONNECT_TIMEOUT = timedelta(seconds=20)


class _GatheringStore(dist.Store):
    """Gloo's ranks each set the same number of keys, before they read the others'."""

    def __init__(self, all_gather: AllGather) -> None:
        super().__init__()
        self._all_gather = all_gather
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        for entry in self._all_gather(f"{value.hex()} {key}"):
            text, _, name = entry.partition(" ")
            self._values[name] = bytes.fromhex(text)

    def get(self, key: str) -> bytes:
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


def connect(address: str, rank: int, size: int, all_gather: AllGather) -> Any:
    store = _GatheringStore(all_gather)
    return _c10d.make_gloo(store, rank, size, address, _CONNECT_TIMEOUT)
