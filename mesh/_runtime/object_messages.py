"""Messages of Python objects.

An object is one message, which is gathered from its pickle and from the memory of its large parts.
Only its GPU tensors travel in a second message.
"""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from mesh._errors import DeadlockError, MeshError, MeshTimeoutError
from mesh._native import C
from mesh._runtime import pickling
from mesh._runtime.pickling import (
    Packed,
    gpu_bytes,
    make_gpu_buffer,
    number_of,
    pack,
    unpack_message,
)
from mesh._runtime.state import process
from mesh._runtime.world import current_session
from mesh._settings import Timeout

Group = dist.ProcessGroup | None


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
    packed = _pack(obj)
    send: Callable[..., None] = C.send_gathered if packed.large else C.send_object
    message = packed.list_buffers() if packed.large else packed.host
    if packed.gpu is None:
        return send(message, dst, group, tag, group_dst, timeout)
    with _sending_gpu_tensors(packed, dst, group, group_dst) as earlier:
        if earlier is not None:
            earlier(timeout)  # So that a fast producer's snapshots cannot fill its GPU.
        send(message, dst, group, tag, group_dst, timeout)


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
    packed = _pack(obj)
    if packed.gpu is None:
        return C.isend_object(packed.snapshot(), dst, group, tag, group_dst, timeout)
    with _sending_gpu_tensors(packed, dst, group, group_dst):
        return C.isend_object(packed.snapshot(), dst, group, tag, group_dst, timeout)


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
    host, sender, gpu = _take_half_received(src, group, tag, group_src) or (
        *C.recv_object(src, group, tag, group_src, timeout),
        None,
    )
    obj = None
    if isinstance(host, bytes):
        obj = pickle.loads(host)
    elif host is not None:
        if gpu is None and gpu_bytes(host):
            gpu = _receive_gpu_tensors(host, sender, group, tag, timeout)
        obj = _unpack_or_keep(host, gpu, sender, group, tag)
    return (obj, sender) if return_src else obj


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


def _unpack_or_keep(host: C.ReceivedObject, gpu: Any, sender: int, group: Group, tag: int) -> Any:
    """After Ctrl-C or a lack of memory, the object is still there for the next receive."""
    try:
        value, views = unpack_message(host, gpu)
    except BaseException as error:
        lacks_memory = _is_out_of_memory(error, memoryview(host).nbytes)
        if isinstance(error, Exception) and not lacks_memory:
            raise  # It would fail again, and hold up the messages behind it.
        traceback.clear_frames(error.__traceback__)  # They have views of `host`, and its copies.
        size = memoryview(host).nbytes + gpu_bytes(host)
        members = C.communicator(group, "recv_object")
        assert members is not None
        if gpu is None:
            C.put_back_object(members, host, sender, tag)
        else:
            kept = (members.context, tag, (host.take_back(), sender, gpu))
            current_session("recv_object").half_received.insert(0, kept)
        if not lacks_memory:
            raise
        raise MeshError(
            f"could not allocate {size} bytes to unpack the object from rank {sender}; check free "
            "memory and ulimit -v. It is still there for the next receive"
        ) from error
    if views:
        host.hand_over()
    return value


def _is_out_of_memory(error: BaseException, size: int) -> bool:
    if type(error) is RuntimeError:
        # torch has no error type for a lack of host memory, so this asks for the memory again.
        try:
            torch.empty(size, dtype=torch.uint8, device="cpu")
        except RuntimeError:
            return True
    return isinstance(error, MemoryError | torch.OutOfMemoryError)


def _pack(obj: object) -> Packed:
    return pack(obj, next(process.object_numbers) % (1 << 30))


@contextmanager
def _sending_gpu_tensors(
    packed: Packed, dst: int | None, group: Group, group_dst: int | None
) -> Iterator[Callable[[Timeout], object] | None]:
    """They go on by themselves after the block. Gives a wait for the object before this one."""
    members = C.communicator(group, "send_object")
    if members is None or (dst is None and group_dst is None):
        yield None  # Sending the pickle will say so.
        return
    peer = members.ranks[members.root(dst, group_dst, "dst")]
    unsent = current_session("send_object").unsent_gpu_tensors
    work = C.start_attached(members, True, packed.gpu, peer, number_of(packed.host))
    try:
        earlier = unsent.get(peer)
        yield (
            None
            if earlier is None or earlier.is_completed()
            else lambda timeout: earlier.wait(members.timeout if timeout is None else timeout)
        )
    except BaseException:
        work._cancel()
        raise
    unsent[peer] = work


def _receive_gpu_tensors(
    host: C.ReceivedObject, sender: int, group: Group, tag: int, timeout: Timeout
) -> Any:
    members = C.communicator(group, "recv_object")
    assert members is not None
    gpu = work = None
    try:
        gpu = make_gpu_buffer(host)
        work = C.start_attached(members, False, gpu, sender, number_of(host))
        work.wait(members.timeout if timeout is None else timeout)
    except BaseException as error:
        if isinstance(error, MeshError) and not isinstance(error, MeshTimeoutError | DeadlockError):
            raise  # The tensors are lost.
        if work is not None:
            work._cancel()
        # The object is still there for the next receive.
        kept = (host, sender, gpu if work is not None and work._succeeded() else None)
        current_session("recv_object").half_received.append((members.context, tag, kept))
        raise
    return gpu


def _take_half_received(
    src: int | None, group: Group, tag: int, group_src: int | None
) -> tuple[C.ReceivedObject, int, Any] | None:
    waiting = current_session("recv_object").half_received
    if not waiting or not (members := C.communicator(group, "recv_object")):
        return None
    if group_src is not None:
        src = members.ranks[members.root(src, group_src, "src")]
    for index, (context, its_tag, kept) in enumerate(waiting):
        if (context, its_tag) == (members.context, tag) and src in (None, kept[1]):
            del waiting[index]
            return kept
    return None
