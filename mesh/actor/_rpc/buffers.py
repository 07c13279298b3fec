"""The shared buffers, on the host and on GPUs, that hold large arguments and results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mesh._native import C
from mesh.actor._rpc.gpu_buffers import GpuBuffers

_MOST_FREE_BUFFERS = 64
_MOST_FREE_BYTES = 128 << 20

_Entry = tuple[tuple[int | None, int], Any]  # This is ((GPU, size), buffer).


class BufferPool:
    """Keeps free buffers for reuse, because fresh memory is several times slower to fill."""

    def __init__(self) -> None:
        self.gpu_buffers = GpuBuffers()
        self._free: list[_Entry] = []

    def take(self, gpu: int | None, size: int) -> _Entry:
        if gpu is not None:
            return (gpu, size), self.gpu_buffers.take(gpu, size)
        step = 1 << max(size.bit_length() - 3, 12)
        kind = (gpu, size + -size % step)
        entry: _Entry
        for entry in reversed(list(self._free)):
            if entry[0] == kind:
                try:
                    self._free.remove(entry)
                except ValueError:  # Another thread has taken it.
                    continue
                return entry
        return kind, C.SharedBuffer(kind[1])

    def put_back(self, entries: list[_Entry]) -> None:
        for entry in entries:
            (gpu, _), buffer = entry
            if gpu is None:
                self._free.append(entry)
            else:
                self.gpu_buffers.put_back(buffer)
        while (
            len(self._free) > _MOST_FREE_BUFFERS
            or sum(kind[1] for kind, _ in list(self._free)) > _MOST_FREE_BYTES
        ):
            del self._free[:1]


class Lease:
    """The buffers of one message. They return to the pool when its last receiver has read it."""

    _entries: list[_Entry] = []  # noqa: RUF012  # Ctrl-C can keep __init__ from setting its own.
    # These parts, each a buffer with an offset and a size, are sent to receivers on other hosts.
    attachments: Sequence[tuple[C.SharedBuffer, int, int]] = ()

    def __init__(self, pool: BufferPool) -> None:
        self.bytes = 0
        self._pool = pool
        self._entries = []

    def add(self, gpu: int | None, size: int) -> Any:
        self._entries.append(self._pool.take(gpu, size))
        self.bytes += size
        return self._entries[-1][1]

    def __del__(self) -> None:
        if self._entries:
            self._pool.put_back(self._entries)
