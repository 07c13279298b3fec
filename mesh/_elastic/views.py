"""The lists of members that a process has agreed to, and who may follow them.

A view is *accepted* by each of its members on its own, and is *established* once all have formed
its world. A process that has accepted a view cannot know whether others saw it established. So the
next one needs a quorum of the last established view, and of each that was accepted since. Any two
quorums of a view share a process, and a world takes no step without all its members.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mesh._bootstrap.contact import Contact


@dataclass(frozen=True)
class View:
    number: int  # This is higher than that of any view which its members had accepted.
    members: tuple[Contact, ...]  # These are by rank.

    @staticmethod
    def from_json(fields: Any) -> View:
        return View(fields[0], tuple(Contact(*member) for member in fields[1]))

    def to_json(self) -> Any:
        return self.number, self.members

    @cached_property
    def name(self) -> str:
        """Two leaders may propose different views with one number."""
        return hashlib.sha256(repr(self).encode()).hexdigest()

    def has_quorum(self, present: Collection[Contact], dead: Collection[Contact]) -> bool:
        """A majority of those not known to be dead, or half of them with the first."""
        counted = [member for member in self.members if member not in dead]
        twice = 2 * sum(member in present for member in counted)
        return twice > len(counted) or (0 < twice == len(counted) and counted[0] in present)


class Views:
    def __init__(self, established: View) -> None:
        self.established = established
        self.accepted: list[View] = []

    @property
    def newest_number(self) -> int:
        return max(view.number for view in (self.established, *self.accepted))

    def members(self) -> list[Contact]:
        """Those of any of the views, in their old order."""
        views = (self.established, *self.accepted)
        return list(dict.fromkeys(member for view in views for member in view.members))

    def accept(self, view: View) -> None:
        if view.number > self.established.number and view not in self.accepted:
            self.accepted.append(view)

    def establish(self, view: View) -> None:
        self.established = view
        self.accepted = [later for later in self.accepted if later.number > view.number]

    def has_quorum(self, present: Collection[Contact], dead: Collection[Contact]) -> bool:
        return all(view.has_quorum(present, dead) for view in (self.established, *self.accepted))
