"""Arguments and results as letters. What does not fit into one lies in a parcel of the sender's.

A parcel is written once, for all receivers. Each copies it out, and so owns what it gets.
"""

from __future__ import annotations

import os
import pickle
import struct
import weakref
from collections.abc import Callable
from typing import Any

import torch

from mesh import _gpu
from mesh._errors import MeshError
from mesh._native import C
from mesh._runtime import pickling as _pickling
from mesh._runtime.pickling import Layout, Pieces
from mesh._runtime.world import own_gpu
from mesh._settings import read_settings

CALL, CAST, CONSTRUCT, RESULT, FAILURE = range(5)

HEADER = struct.Struct("<BBHQ")  # The kind, the form of the body, the envelope's bytes, the call.
BARE, _INLINE, _IN_PARCEL = range(3)
_PLACE = struct.Struct("<QQB")  # A parcel's offset and bytes, and the bytes of a GPU's ticket.
_PLAIN = frozenset((type(None), bool, int, float, str, bytes))
_ROOM = C.Channel.LONGEST_LETTER - 512
_SHELF_BYTES = 128 << 20

_Entry = tuple[tuple[int | None, int], Any]  # A parcel, after its GPU and its size.


class _Shelf:
    """Parcels that are free again. Fresh memory is several times slower to fill."""

    def __init__(self) -> None:
        self.settings = read_settings()
        self.anchor = C.SharedBuffer(
            1
        )  # The heap, whose file the peers have, lives while this does.
        self.own_gpu_parcels: weakref.WeakValueDictionary[bytes, Any] = (
            weakref.WeakValueDictionary()
        )
        self._free: list[_Entry] = []

    def take(self, gpu: int | None, size: int) -> _Entry:
        step = 1 << max(size.bit_length() - 3, 12)
        kind = (gpu, size + -size % step)
        entry: _Entry
        for entry in reversed(list(self._free)):
            if entry[0] == kind:
                try:
                    self._free.remove(entry)
                except ValueError:  # Another thread has it.
                    continue
                return entry
        if gpu is None:
            return kind, C.SharedBuffer(kind[1])
        parcel = C.GpuSharedBuffer(gpu, kind[1])
        self.own_gpu_parcels[parcel.ticket] = parcel
        return kind, parcel

    def put_back(self, entries: list[_Entry]) -> None:
        self._free += entries
        while len(self._free) > 64 or sum(kind[1] for kind, _ in list(self._free)) > _SHELF_BYTES:
            del self._free[:1]


_shelf: _Shelf | None = None


def shelf() -> _Shelf:
    global _shelf
    if _shelf is None:
        _shelf = _Shelf()
    return _shelf


def _forget_shelf_in_child() -> None:
    global _shelf
    _shelf = None


os.register_at_fork(after_in_child=_forget_shelf_in_child)


class Parcels:
    """Those of one letter. They go back to the shelf when no unread letter points to them."""

    def __init__(self) -> None:
        self.bytes = 0
        self._shelf = shelf()
        self._entries: list[_Entry] = []

    def add(self, gpu: int | None, size: int) -> Any:
        self._entries.append(self._shelf.take(gpu, size))
        self.bytes += size
        return self._entries[-1][1]

    def __del__(self) -> None:
        self._shelf.put_back(self._entries)


Body = tuple[int, bytes, Parcels | None]  # The form first.


def is_plain(values: Any) -> bool:
    return _PLAIN.issuperset(map(type, values))


def write_body(value: object, plain: bool, envelope_bytes: int = 0) -> Body:
    """A snapshot of the value. If it is `plain`, it has no tensors and nothing of the user's."""
    pickled, parts = (
        (pickle.dumps(value, 5), []) if plain else _pickling.split(value, by_value=True)
    )
    room = _ROOM - envelope_bytes
    if not parts and len(pickled) <= room:
        return BARE, pickled, None
    pieces = Pieces(pickled, parts)
    layout = Layout(pieces, through_host=not shelf().settings.cuda_ipc)
    parcels, ticket = Parcels(), b""
    inline = layout.host_bytes <= room
    host: Any = bytearray(layout.host_bytes) if inline else parcels.add(None, layout.host_bytes)
    if (gpu := layout.write(memoryview(host))) is not None:
        parcel = parcels.add(gpu.device.index, len(gpu))
        parcel.fill(gpu)
        ticket = parcel.ticket
    place = _PLACE.pack(0 if inline else host.offset, layout.host_bytes, len(ticket)) + ticket
    if inline:
        return _INLINE, place + host, parcels if ticket else None
    return _IN_PARCEL, place, parcels


def read_body(
    form: int,
    body: bytes,
    in_peer_heap: Callable[[int, int], memoryview],
    current_gpu: int | None = None,
) -> Pieces:
    """Needs nothing of the sender's afterwards."""
    if form == BARE:
        return Pieces(body, [])
    offset, size, ticket_bytes = _PLACE.unpack_from(body)
    end = _PLACE.size + ticket_bytes
    host = memoryview(body)[end:] if form == _INLINE else in_peer_heap(offset, size)
    gpu = _pickling.make_gpu_buffer(host, own_gpu(current_gpu)) if ticket_bytes else None
    if gpu is not None:
        _read_gpu_shared_buffer(body[_PLACE.size : end], gpu)
    return _pickling.copy_out(host, gpu, current_gpu)


def _read_gpu_shared_buffer(ticket: bytes, tensor: torch.Tensor) -> None:
    if not _gpu.is_gpu(tensor.device):
        raise MeshError("a GPU tensor was sent to a process that sees no GPU; send tensor.cpu()")
    if own := shelf().own_gpu_parcels.get(ticket):
        own.read(tensor)
    else:
        C.read_gpu_shared_buffer(ticket, tensor)
