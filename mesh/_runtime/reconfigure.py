"""torch's experimental interface for giving the default group new members, from torch 2.14 on.

The user passes each process's handle to all others, and all then reconfigure with the same list.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from mesh._bootstrap.offer import Offer, choose_address
from mesh._errors import MeshError
from mesh._runtime.startup import own_process_key
from mesh._settings import read_settings

if TYPE_CHECKING:
    from mesh._native import C

# This ends any session and starts another, from an offer, all descriptions, and a time limit.
Replace = Callable[[Offer, list[object], float], "C.Communicator"]


class Reconfiguration:
    def __init__(self, replace: Replace) -> None:
        self._replace = replace
        self._offer: Offer | None = None

    def handle(self) -> str:
        """It stays the same until it has been used."""
        if self._offer is None:
            settings = read_settings()
            self._offer = Offer(choose_address(settings), own_process_key(), settings)
        return json.dumps(self._offer.description)

    def reconfigure(self, handles: list[str], seconds: float) -> C.Communicator:
        try:
            descriptions = list(map(json.loads, handles))
            rank = None if self._offer is None else self._offer.rank_in(descriptions)
        except (ValueError, TypeError, KeyError):
            raise ValueError("a handle does not come from the backend 'mesh'") from None
        if len(set(handles)) != len(handles):
            raise ValueError("the list of handles names a process twice")
        if self._offer is None or rank is None:
            raise MeshError(
                "this process's own handle is not among those given. A handle serves for one "
                "reconfiguration, so get and exchange new ones each time"
            )
        offer, self._offer = self._offer, None
        try:
            return self._replace(offer, descriptions, seconds)
        finally:
            offer.close()

    def close(self) -> None:
        if self._offer is not None:
            self._offer.close()
