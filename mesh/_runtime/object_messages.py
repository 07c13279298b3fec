"""Messages of Python objects.

The pickle is one message. Each large part of the object follows as a message of its own, straight
from the sender's memory into the receiver's, and so do the GPU tensors, together.
"""

from __future__ import annotations

import pickle
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from mesh._errors import DeadlockError, MeshError, MeshTimeoutError, MismatchError
from mesh._native import C
from mesh._runtime import pickling
from mesh._runtime.pickling import Packed, gpu_bytes, make_gpu_buffer, number_of, pack, unpack
from mesh._runtime.state import process
from mesh._runtime.world import current_session
from mesh._settings import Timeout, to_seconds

Group = dist.ProcessGroup | None


@dataclass
class _Arriving:
    """An object whose pickle has been received. It outlives a receive that fails half-way."""

    context: int
    tag: int
    sender: int
    host: Any
    large: list[Any] = field(default_factory=list)
    gpu: torch.Tensor | None = None


def send_object(
    obj: object,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    *,
    group_dst: int | None = None,
    timeout: Timeout = None,
) -> None:
    """Send anything that can be pickled. Tensors, arrays and bytes inside it travel raw."""
    if C.is_plain(obj):
        return C.send_object(pickle.dumps(obj, 5), dst, group, tag, group_dst, timeout)
    packed = pack(obj, _next_number(), is_snapshot=False)
    if packed.gpu is None and not packed.large:
        return C.send_object(packed.host, dst, group, tag, group_dst, timeout)
    members, peer = _find_receiver(dst, group, group_dst)
    if members is None:  # Sending the pickle says why.
        return C.send_object(packed.host, dst, group, tag, group_dst, timeout)
    time_left = _count_down(members, timeout)
    with _sending_gpu_tensors(packed, members, peer) as earlier:
        if earlier is not None:
            earlier.wait(time_left())  # So that a fast producer's snapshots cannot fill its GPU.
        C.send_object(packed.host, dst, group, tag, group_dst, time_left())
        number = number_of(packed.host) + 1
        try:
            for part in packed.large:
                C.transfer_attached(members, True, part, peer, number, time_left())
        except BaseException:
            with suppress(MeshError):
                C.withdraw_attached(members, peer, number)
            raise


def isend_object(
    obj: object,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    *,
    group_dst: int | None = None,
    timeout: Timeout = None,
) -> C.Work:
    """Start sending a snapshot of the object, which may be changed at once."""
    packed = pack(obj, _next_number(), is_snapshot=True)
    members, peer = (None, 0) if packed.gpu is None else _find_receiver(dst, group, group_dst)
    if members is None:
        return C.isend_object(packed.host, dst, group, tag, group_dst, timeout)
    with _sending_gpu_tensors(packed, members, peer):
        return C.isend_object(packed.host, dst, group, tag, group_dst, timeout)


def recv_object(
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    *,
    group_src: int | None = None,
    timeout: Timeout = None,
    return_src: bool = False,
) -> Any:
    """Receive an object; with return_src, the pair of the object and its sender."""
    while True:
        arriving = _take_half_received(src, group, tag, group_src)
        if arriving is None:
            host, sender = C.recv_object(src, group, tag, group_src, timeout)
            if isinstance(host, bytes):
                return (pickle.loads(host), sender) if return_src else pickle.loads(host)
            if host is None or not pickling.has_attachments(host):
                obj = None if host is None else _unpack_or_put_back(host, sender, group, tag)
                return (obj, sender) if return_src else obj
        members = C.communicator(group, "recv_object")
        assert members is not None
        if arriving is None:
            arriving = _Arriving(members.context, tag, sender, host)
        try:
            if not _receive_attachments(arriving, members, _count_down(members, timeout)):
                continue
            obj = unpack(arriving.host, arriving.gpu, arriving.large)
        except BaseException as error:
            size = memoryview(arriving.host).nbytes + pickling.attached_bytes(arriving.host)
            lacks_memory = _is_out_of_memory(error, size)
            is_lost = isinstance(error, Exception) and not lacks_memory
            if not is_lost or isinstance(error, MeshTimeoutError | DeadlockError):
                current_session("recv_object").half_received.insert(0, arriving)
            if lacks_memory:
                raise _explain_lack_of_memory(size, arriving.sender) from error
            raise
        return (obj, arriving.sender) if return_src else obj


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: object = None,
    group_dst: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    timeout: Timeout = None,
) -> None:
    """Send the items of a list, to a rank that calls recv_object_list."""
    if weights_only:
        saved = pickling.pack_weights(list(object_list)).host
        return C.send_object(saved, dst, group, 0, group_dst, timeout)
    return send_object(list(object_list), dst, group, group_dst=group_dst, timeout=timeout)


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: object = None,
    group_src: int | None = None,
    use_batch: bool = False,
    weights_only: bool = False,
    *,
    timeout: Timeout = None,
) -> int:
    """Replace the items of the list by those that were sent, and return the sender."""
    if weights_only:
        saved, sender = C.recv_object(src, group, 0, group_src, timeout)
        items = None if saved is None else pickling.unpack_weights(saved)
    else:
        items, sender = recv_object(
            src, group, group_src=group_src, timeout=timeout, return_src=True
        )
    if items is not None:
        object_list[:] = items
    return int(sender)


def _next_number() -> int:
    """An object's GPU tensors travel under this number, and its large parts under the next."""
    return 2 * next(process.object_numbers) % (1 << 30)


def _count_down(members: C.Communicator, timeout: Timeout) -> Callable[[], float]:
    """Returns a function that gives what is left of the timeout, which several messages share."""
    seconds = members.timeout if timeout is None else to_seconds(timeout)
    end = time.monotonic() + seconds
    return lambda: max(0.001, round(end - time.monotonic(), 3))


def _find_receiver(
    dst: int | None, group: Group, group_dst: int | None
) -> tuple[C.Communicator | None, int]:
    members = C.communicator(group, "send_object")
    if members is None or (dst is None and group_dst is None):
        return None, 0
    return members, members.ranks[members.root(dst, group_dst, "dst")]


@contextmanager
def _sending_gpu_tensors(
    packed: Packed, members: C.Communicator, peer: int
) -> Iterator[C.Work | None]:
    """They go on by themselves after the block. Gives the unfinished work of the object before."""
    if packed.gpu is None:
        yield None
        return
    unsent = current_session("send_object").unsent_gpu_tensors
    work = C.start_attached(members, True, packed.gpu, peer, number_of(packed.host))
    try:
        earlier = unsent.get(peer)
        yield None if earlier is None or earlier.is_completed() else earlier
    except BaseException:
        work._cancel()
        raise
    unsent[peer] = work


def _receive_attachments(
    arriving: _Arriving, members: C.Communicator, time_left: Callable[[], float]
) -> bool:
    """Goes on where an earlier call has stopped. Returns False if the object was withdrawn."""
    sender, number = arriving.sender, number_of(arriving.host)
    for kind, size in pickling.list_large_parts(arriving.host)[len(arriving.large) :]:
        part, room = pickling.make_blank(kind, size)
        try:
            C.transfer_attached(members, False, room, sender, number + 1, time_left())
        except MismatchError:  # An empty message says that the sender has given up.
            C.transfer_attached(members, False, bytearray(), sender, number + 1, None)
            return False
        arriving.large.append(part)
    if arriving.gpu is None and gpu_bytes(arriving.host):
        gpu = make_gpu_buffer(arriving.host)
        work = C.start_attached(members, False, gpu, sender, number)
        try:
            work.wait(time_left())
        finally:
            work._cancel()
            arriving.gpu = gpu if work._succeeded() else None
    return True


def _take_half_received(
    src: int | None, group: Group, tag: int, group_src: int | None
) -> _Arriving | None:
    waiting: list[_Arriving] = current_session("recv_object").half_received
    if not waiting or not (members := C.communicator(group, "recv_object")):
        return None
    if group_src is not None:
        src = members.ranks[members.root(src, group_src, "src")]
    for index, kept in enumerate(waiting):
        if (kept.context, kept.tag) == (members.context, tag) and src in (None, kept.sender):
            return waiting.pop(index)
    return None


def _unpack_or_put_back(host: C.Bytes, sender: int, group: Group, tag: int) -> Any:
    """After Ctrl-C or a lack of memory, the object is still there for the next receive."""
    try:
        return unpack(host)
    except BaseException as error:
        size = memoryview(host).nbytes
        lacks_memory = _is_out_of_memory(error, size)
        if isinstance(error, Exception) and not lacks_memory:
            raise  # It would fail again, and hold up the messages behind it.
        traceback.clear_frames(error.__traceback__)  # They have views of `host`, and its copies.
        members = C.communicator(group, "recv_object")
        assert members is not None
        C.put_back_object(members, host, sender, tag)
        if lacks_memory:
            raise _explain_lack_of_memory(size, sender) from error
        raise


def _is_out_of_memory(error: BaseException, size: int) -> bool:
    if type(error) is RuntimeError:
        # torch has no error type for a lack of host memory, so this asks for the memory again.
        try:
            torch.empty(size, dtype=torch.uint8, device="cpu")
        except RuntimeError:
            return True
    return isinstance(error, MemoryError | torch.OutOfMemoryError)


def _explain_lack_of_memory(size: int, sender: int) -> MeshError:
    return MeshError(
        f"could not allocate {size} bytes to unpack the object from rank {sender}; check free "
        "memory and ulimit -v. It is still there for the next receive"
    )
