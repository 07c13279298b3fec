"""What calls and replies contain.

A call has an envelope, which says what is called on which ranks, and a body with the arguments. A
reply has only a body. A body that does not fit into one frame lies in a shared buffer of the
sender's. That is written once for all receivers, and each copies it out, so it owns what it gets.
A receiver on another host is sent the buffer's parts instead, each into a tensor of its own.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from mesh import _gpu
from mesh._errors import MeshError
from mesh._native import C
from mesh._runtime import pickling
from mesh._runtime.devices import own_gpu
from mesh._runtime.pickling import Layout, Part, Pieces
from mesh.actor._rpc.address import Address
from mesh.actor._rpc.buffers import Lease
from mesh.actor._shape import Shape
from mesh.actor._state import state

# These are the kinds of message, and the forms of a body. C.RpcClient takes a shortcut for the
# first of each. RUN has an actor call a function of mesh's like an endpoint, and give it its
# Instance and the caller's connection.
RESULT, FAILURE, CALL, BROADCAST, CONSTRUCT, CANCEL, RUN = range(7)
PRINTED = 128  # This is added to the kind of a reply that must not overtake its process's output.
PICKLE, _INLINE, _SHARED = range(3)

# Waking a sleeping process takes longer than a whole call, so a wait first spins for this long.
SPIN_SECONDS = 0.001

# This holds the host buffer's offset and size, and the size of the GPU buffer's ticket.
_LOCATION = struct.Struct("<QQB")
_PLAIN = frozenset((type(None), bool, int, float, str, bytes))
_ROOM = C.MOST_RPC_BYTES - 512

Body = tuple[int, bytes, Lease | None, int]  # This is (form, contents, buffers, their bytes).


class Written(NamedTuple):
    """A result whose body has been written already, so that several replies can share it."""

    body: Body


class CancelNotice(NamedTuple):
    """Tells a process's agent that a call on several ranks cannot succeed, because of `rank`."""

    token: int  # The caller's token and the number identify the call.
    number: int
    actor: int
    method: str
    ranks: list[int]
    rank: int
    reason: str  # This completes a sentence that begins with "rank 3".
    has_started_up: bool = False  # That rank has finished an init() within the call.


def make_envelope(method: str, shape: Shape, addresses: Sequence[Address], together: bool) -> bytes:
    """`together` says that all these ranks get the call."""
    ranks = [address.rank for address in addresses]
    return pickle.dumps((method, tuple(shape), ranks, together and len(ranks) > 1))


def is_plain(values: Any) -> bool:
    return _PLAIN.issuperset(map(type, values))


def split(value: object, plain: bool) -> tuple[bytes, list[Part]]:
    """A `plain` value has no tensors and no class of the user's."""
    return (pickle.dumps(value, 5), []) if plain else pickling.split(value, by_value=True)


def is_small(pickled: bytes, parts: list[Part]) -> bool:
    return len(pickled) + sum(map(len, parts)) <= _ROOM


def write_body(
    value: object, plain: bool, envelope_bytes: int = 0, is_remote: bool = False
) -> Body:
    """Takes a snapshot of the value. With `is_remote`, a receiver may be on another host."""
    return write_pieces(*split(value, plain), envelope_bytes, is_remote)


def write_pieces(pickled: bytes, parts: list[Part], envelope_bytes: int, is_remote: bool) -> Body:
    room = _ROOM - envelope_bytes
    if not parts and len(pickled) <= room:
        return PICKLE, pickled, None, 0
    layout = Layout(Pieces(pickled, parts), through_host=is_remote or not state.settings.cuda_ipc)
    lease, ticket = Lease(state.pool), b""
    inline = layout.host_bytes <= room
    host: Any = bytearray(layout.host_bytes) if inline else lease.add(None, layout.host_bytes)
    if layout.gpu_bytes:
        ordinal = own_gpu().index
        buffer = lease.add(ordinal, layout.gpu_bytes)
        layout.write(memoryview(host), gpu=buffer.tensor)
        C.synchronize_current_stream(ordinal)  # So the receiver needs no order of streams.
        ticket = buffer.ticket
    else:
        layout.write(memoryview(host))
    location = _LOCATION.pack(0 if inline else host.offset, layout.host_bytes, len(ticket)) + ticket
    if inline:
        return _INLINE, location + host, lease if ticket else None, lease.bytes
    if is_remote:
        lease.attachments = [(host, *extent) for extent in layout.list_ranges()]
    return _SHARED, location, lease, lease.bytes


def read_body(
    form: int, contents: bytes, connection: C.RpcConnection, current_gpu: int | None = None
) -> Pieces:
    """The result does not depend on the sender's buffers."""
    if form == PICKLE:
        return Pieces(contents, [])
    if form == _SHARED and connection.is_remote:
        return pickling.from_ranges(connection.attachments(), current_gpu)
    offset, size, ticket_bytes = _LOCATION.unpack_from(contents)
    end = _LOCATION.size + ticket_bytes
    host = memoryview(contents)[end:] if form == _INLINE else connection.in_peer_heap(offset, size)
    if not ticket_bytes:
        return pickling.copy_out(host, None, current_gpu)
    device = own_gpu(current_gpu)
    if not _gpu.is_gpu(device):
        raise MeshError("a GPU tensor was sent to a process that sees no GPU; send tensor.cpu()")
    shared = state.pool.gpu_buffers.open(contents[_LOCATION.size : end], device.index)
    try:
        return pickling.copy_out(host, shared, current_gpu)
    finally:
        C.synchronize_current_stream(device.index)  # The sender will use the buffer again.
