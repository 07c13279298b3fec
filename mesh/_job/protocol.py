"""What a job's script and its hosts say to each other, as JSON over a Link.

    host:    hello   its number, its name and its versions
    script:  accept  the host's id; or a refusal
    host:    ready   its gateway, once it has the extension
    script:  start   all gateways, once every host is ready

From then on the script makes requests of the kinds in host.py, each with an `id` if it wants a
`reply`, and the hosts report `event`s and `output`. The end of a link ends that host's processes.
"""

from __future__ import annotations

import platform
import select
from collections import deque
from collections.abc import Iterator
from contextlib import closing

import torch

import mesh
from mesh._build import source_hash
from mesh._launch.link import Link, LinkEnded, Links, Message
from mesh._launch.wakeup import Wakeup

# A host waits while this much of its output is unprinted. That fits into the kernel's buffers, so a
# script that is stopped, or whose own output is held up, does not time the link out.
OUTPUT_WINDOW = 16 << 10


def list_terms() -> dict[str, str]:
    """These must be equal on all hosts. Each is named as a user would know it."""
    return {
        "the version of mesh": f"{mesh.__version__} ({source_hash()})",
        "the version of torch": str(torch.__version__),
        "the version of Python": ".".join(platform.python_version_tuple()[:2]),
    }


class Exchange:
    """Links that one thread drives, and on which any thread may send."""

    def __init__(self, secret: bytes) -> None:
        self.links = Links(secret)
        self._wakeup = Wakeup()
        self._outbox: deque[tuple[Link, Message]] = deque()

    def send(self, link: Link, message: Message) -> None:
        """It never waits, so Ctrl-C cannot leave half a message on the link."""
        self._outbox.append((link, message))
        self._wakeup.set()

    def wake(self) -> None:
        self._wakeup.set()

    def turn(self, seconds: float | None) -> Iterator[tuple[Link, Message | LinkEnded]]:
        """Waits for something to do, sends what is due, and yields what has come."""
        events = select.poll()
        for file in (self.links, self._wakeup):
            events.register(file, select.POLLIN)
        events.poll(None if seconds is None else seconds * 1000)
        self._wakeup.clear()
        self.flush()
        while event := self.links.next_event():
            yield event

    def flush(self) -> None:
        while self._outbox:
            link, message = self._outbox.popleft()
            link.send(message)

    def close(self) -> None:
        with closing(self._wakeup):
            self.links.close()
