"""Messages. The calls on tensors come straight from the extension, without a Python frame."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from mesh._errors import DeadlockError, MeshError, MeshTimeoutError
from mesh._native import C
from mesh._runtime import pickling
from mesh._runtime.pickling import Packed, gpu_bytes, gpu_number, make_gpu_buffer, pack, unpack
from mesh._runtime.state import process
from mesh._runtime.world import current_session
from mesh._settings import Timeout

Group = dist.ProcessGroup | None

Work = C.Work
send = C.send
recv = C.recv
isend = C.isend
irecv = C.irecv
sendrecv = C.sendrecv
probe = C.probe


def send_object(
    obj: object,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    *,
    group_dst: int | None = None,
    timeout: Timeout = None,
) -> None:
    """Send anything that can be pickled. Tensors inside it travel as raw bytes."""
    packed = _pack(obj)
    if packed.gpu is None:
        return C.send_object(packed.host, dst, group, tag, group_dst, timeout)
    with _sending_gpu_tensors(packed, dst, group, group_dst) as earlier:
        if earlier is not None:
            earlier(timeout)  # So that a fast producer's snapshots cannot fill its GPU.
        C.send_object(packed.host, dst, group, tag, group_dst, timeout)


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
        return C.isend_object(packed.host, dst, group, tag, group_dst, timeout)
    with _sending_gpu_tensors(packed, dst, group, group_dst):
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
    host, sender, gpu = _take_half_received(src, group, tag, group_src) or (
        *C.recv_object(src, group, tag, group_src, timeout),
        None,
    )
    obj = None
    if host is not None:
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


def _unpack_or_keep(host: C.Bytes, gpu: Any, sender: int, group: Group, tag: int) -> Any:
    """After Ctrl-C or a lack of memory, the object is still there for the next receive."""
    try:
        return unpack(host, gpu)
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
            kept = (members.context, tag, (host, sender, gpu))
            current_session("recv_object").half_received.insert(0, kept)
        if not lacks_memory:
            raise
        raise MeshError(
            f"could not allocate {size} bytes to unpack the object from rank {sender}; check free "
            "memory and ulimit -v. It is still there for the next receive"
        ) from error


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
    work = C.start_attached(members, True, packed.gpu, peer, gpu_number(packed.host))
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
    host: C.Bytes, sender: int, group: Group, tag: int, timeout: Timeout
) -> Any:
    members = C.communicator(group, "recv_object")
    assert members is not None
    gpu = work = None
    try:
        gpu = make_gpu_buffer(host)
        work = C.start_attached(members, False, gpu, sender, gpu_number(host))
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
) -> tuple[C.Bytes, int, Any] | None:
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


class P2POp:
    """One isend or irecv of a batch."""

    def __init__(
        self,
        op: Callable[..., Any],
        tensor: Any,
        peer: int | None = None,
        group: Group = None,
        tag: int = 0,
        group_peer: int | None = None,
    ) -> None:
        if op not in (isend, irecv, dist.isend, dist.irecv):
            raise ValueError(f"'op' must be mesh.isend or mesh.irecv, not {op!r}")
        if group_peer is not None:
            if peer is not None:
                raise ValueError("give 'peer' or 'group_peer', not both")
            peer = group_peer if group is None else dist.get_global_rank(group, group_peer)
        self.op = op
        self.tensor = tensor
        self.peer = peer
        self.group = group
        self.tag = tag

    @property
    def group_peer(self) -> int | None:
        """The peer's rank within the group."""
        if self.group is None or self.peer is None:
            return self.peer
        return dist.get_group_rank(self.group, self.peer)


def batch_isend_irecv(p2p_op_list: Sequence[P2POp | dist.P2POp]) -> list[C.Work]:
    """Check all the operations, start them in order, and return a Work for each."""
    if not isinstance(p2p_op_list, Sequence) or not all(
        isinstance(op, (P2POp, dist.P2POp)) for op in p2p_op_list
    ):
        raise TypeError("'p2p_op_list' must be a list of P2POp")
    return C.batch_isend_irecv(
        [(op.op in (isend, dist.isend), op.tensor, op.peer, op.group, op.tag) for op in p2p_op_list]
    )
