"""Objects as a pickle, followed by the raw bytes of the tensors and arrays in it.

The tensors that lie on a GPU stay there, end to end in one buffer, which travels by itself. Between
ranks, each large part is sent from where it lies. A small value of built-in types is a bare pickle,
with no header.
"""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from mesh import _gpu
from mesh._native import C
from mesh._runtime.by_value import Pickler, refuse_dtensor
from mesh._runtime.devices import own_gpu

Part = torch.Tensor | memoryview | bytearray | bytes  # A tensor here is flat, and of bytes.

_ALIGNMENT = 64
# A part of this size needs a rendezvous on every route, so sending it in place delays no sender.
_LARGE_BYTES = 256 << 10
# The first byte is zero, unlike a pickle's. Then come the bytes of the pickle and on the GPU, the
# count of the parts, and the object's number.
_HEADER = struct.Struct("<8xQQII")
_BUFFER, _TENSOR, _GPU_TENSOR, _GPU_TENSOR_ON_HOST, _BYTES, _BYTEARRAY = range(6)
_LARGE = 8  # This is added to the kind of a part that follows the buffer.


class Pieces(NamedTuple):
    pickled: bytes
    parts: list[Part]

    def load(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.parts)


class Portable(NamedTuple):
    """Pieces that can be pickled in turn, for a process that passes them on without a GPU."""

    pickled: bytes
    parts: list[Any]
    on_gpu: list[bool]

    @staticmethod
    def of(pieces: tuple[bytes, list[Part]]) -> Portable:
        pickled, parts = pieces
        return Portable(
            pickled,
            [p.cpu() if isinstance(p, torch.Tensor) else pickle.PickleBuffer(p) for p in parts],
            [isinstance(part, torch.Tensor) and not part.is_cpu for part in parts],
        )

    def count_bytes(self) -> int:
        sizes = (len(p if isinstance(p, torch.Tensor) else memoryview(p)) for p in self.parts)
        return len(self.pickled) + sum(sizes)

    def load(self) -> Any:
        pairs = zip(self.parts, self.on_gpu, strict=True)
        return Pieces(self.pickled, [p.to(own_gpu()) if gpu else p for p, gpu in pairs]).load()


def split(value: object, by_value: bool = False, with_bytes: bool = False) -> Pieces:
    """The parts still share the value's memory. `by_value` includes the classes of __main__.

    `with_bytes` makes parts of large bytes and bytearrays too.
    """
    if not by_value:
        try:
            return _pickle(value, pickle.Pickler, with_bytes)
        except (pickle.PicklingError, AttributeError):
            pass
    # Slower, but it takes classes that cannot be imported, as those of a notebook.
    return _pickle(value, Pickler, with_bytes)


class Layout:
    """Where the pieces go in one buffer on the host, and in one on the GPU."""

    def __init__(self, pieces: Pieces, through_host: bool = False, detach: bool = False) -> None:
        """With `detach`, the large parts on the host are left out, and listed in `large`."""
        self._pieces = pieces
        self.large: list[Part] = []
        self._table: list[int] = []  # For each part: its kind, its offset and its size.
        self.host_bytes = _HEADER.size + 24 * len(pieces.parts) + len(pieces.pickled)
        self.gpu_bytes = 0
        for part in pieces.parts:
            kind = _BYTES if isinstance(part, bytes) else _BUFFER
            if isinstance(part, torch.Tensor):
                kind = _TENSOR
            if isinstance(part, torch.Tensor) and not part.is_cpu:
                kind = _GPU_TENSOR_ON_HOST if through_host or not len(part) else _GPU_TENSOR
            elif detach and len(part) >= _LARGE_BYTES:
                kind = _BYTEARRAY if isinstance(part, bytearray) else kind
                self._table += (kind + _LARGE, 0, len(part))
                self.large.append(part)
                continue
            end = self.gpu_bytes if kind == _GPU_TENSOR else self.host_bytes
            offset = end + -end % _ALIGNMENT
            self._table += (kind, offset, len(part))
            if kind == _GPU_TENSOR:
                self.gpu_bytes = offset + len(part)
            else:
                self.host_bytes = offset + len(part)
        end = self.host_bytes
        for index in range(0, len(self._table), 3) if self.large else ():
            if self._table[index] >= _LARGE:
                self._table[index + 1] = end + -end % _ALIGNMENT
                end = self._table[index + 1] + self._table[index + 2]

    def list_ranges(self) -> list[tuple[int, int]]:
        """The offset and size of all that precedes the parts, and then of each part."""
        head = _HEADER.size + 8 * len(self._table) + len(self._pieces.pickled)
        return [(0, head), *zip(self._table[1::3], self._table[2::3], strict=True)]

    def write(
        self, host: memoryview, number: int = 0, gpu: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        """Fills the buffer on the host, and returns the one on the GPU, made now if not given."""
        pickled, parts = self._pieces
        _HEADER.pack_into(host, 0, len(pickled), self.gpu_bytes, len(parts), number)
        struct.pack_into(f"<{len(self._table)}Q", host, _HEADER.size, *self._table)
        start = _HEADER.size + 8 * len(self._table)
        host[start : start + len(pickled)] = pickled
        for index, part in enumerate(parts):
            kind, offset, size = self._table[3 * index : 3 * index + 3]
            if isinstance(part, torch.Tensor) and kind == _GPU_TENSOR:
                if gpu is None:
                    gpu = _bytes_on(own_gpu(), self.gpu_bytes)
                gpu[offset : offset + size].copy_(part)
            elif kind < _LARGE:
                source = part.cpu() if isinstance(part, torch.Tensor) else part
                C.copy_array(host[offset : offset + size], source)
        return gpu


class Packed(NamedTuple):
    host: Any
    gpu: torch.Tensor | None = None
    large: Sequence[Part] = ()  # These are the value's own memory.

    def list_buffers(self) -> list[Any]:
        """What makes up a message, end to end: `host`, and each large part at its offset."""
        buffers, end = [self.host], len(self.host)
        for part, (_, offset, size) in zip(self.large, list_large_parts(self.host), strict=True):
            buffers += (bytes(offset - end), part)
            end = offset + size
        return buffers

    def snapshot(self) -> Any:
        """The same message in one buffer, which later changes to the value do not reach."""
        if not self.large:
            return self.host
        buffers = self.list_buffers()
        whole, end = memoryview(make_blank(_BUFFER, sum(map(len, buffers)))[0]), 0
        for buffer in filter(len, buffers):
            C.copy_array(whole[end : (end := end + len(buffer))], buffer)
        return whole


def pack(value: object, number: int = 0) -> Packed:
    """`number` names the message of the GPU tensors."""
    if C.is_plain(value):
        return Packed(pickle.dumps(value, 5))
    layout = Layout(split(value, with_bytes=True), detach=True)
    size = layout.host_bytes
    host = bytearray(size) if size < _LARGE_BYTES else make_blank(_BUFFER, size)[0]
    return Packed(host, layout.write(memoryview(host), number), layout.large)


def pack_weights(value: object) -> Packed:
    """For a receiver that runs no code of the sender's choice, as torch's weights_only asks."""
    torch.save(value, stream := io.BytesIO())
    return Packed(stream.getbuffer())


def unpack_weights(host: Any, *_: object) -> Any:
    return torch.load(io.BytesIO(host), weights_only=True)


def _has_header(host: Any) -> bool:
    return bytes(memoryview(host)[:1]) == b"\0"


def _read_table(host: Any) -> tuple[int, ...]:
    count = _HEADER.unpack_from(host)[2]
    return struct.unpack_from(f"<{3 * count}Q", host, _HEADER.size)


def number_of(host: Any) -> int:
    number: int = _HEADER.unpack_from(host)[3]
    return number


def gpu_bytes(host: Any) -> int:
    size: int = _HEADER.unpack_from(host)[1] if _has_header(host) else 0
    return size


def list_large_parts(host: Any) -> list[tuple[int, int, int]]:
    """The kind of each, its offset in a message, and its size."""
    table = _read_table(host) if _has_header(host) else ()
    entries = zip(table[::3], table[1::3], table[2::3], strict=True)
    return [(kind - _LARGE, offset, size) for kind, offset, size in entries if kind >= _LARGE]


def make_blank(kind: int, size: int) -> tuple[Any, torch.Tensor]:
    """An uninitialised part, and a tensor through which it can be filled."""
    if kind != _TENSOR:
        return C.make_blank(size, kind != _BYTES)
    tensor = _bytes_on("cpu", size)
    C.prefer_huge_pages(tensor.data_ptr(), size)
    return tensor, tensor


def make_gpu_buffer(host: Any, device: torch.device | None = None) -> torch.Tensor | None:
    """Room for the GPU buffer that belongs to this one, if it has any."""
    size = gpu_bytes(host)
    return _bytes_on(device or own_gpu(), size) if size else None


def copy_out(
    host: Any, gpu: torch.Tensor | None, current_gpu: int | None = None, large: Sequence[Part] = ()
) -> Pieces:
    """Each part gets memory of its own, so that a small tensor does not keep the rest alive."""
    view, next_large = memoryview(host), iter(large).__next__
    pickle_bytes, _, count, _ = _HEADER.unpack_from(view)
    table = _read_table(view)
    start = _HEADER.size + 24 * count
    parts: list[Part] = []
    for kind, offset, size in zip(table[::3], table[1::3], table[2::3], strict=True):
        if kind >= _LARGE:
            parts.append(next_large())
        elif kind in (_BUFFER, _BYTES):
            parts.append((bytes if kind == _BYTES else bytearray)(view[offset : offset + size]))
        elif kind == _GPU_TENSOR and gpu is not None:
            parts.append(gpu[offset : offset + size].to(own_gpu(current_gpu), copy=True))
        else:
            tensor = _bytes_on("cpu", size)
            C.copy_array(tensor, view[offset : offset + size])
            parts.append(tensor if kind == _TENSOR else tensor.to(own_gpu(current_gpu)))
    return Pieces(bytes(view[start : start + pickle_bytes]), parts)


def from_ranges(ranges: list[torch.Tensor], current_gpu: int | None = None) -> Pieces:
    """Takes over the tensors into which a buffer's Layout.list_ranges() were received."""
    view = memoryview(ranges[0].numpy())  # type: ignore[arg-type]
    count = _HEADER.unpack_from(view)[2]
    kinds = struct.unpack_from(f"<{3 * count}Q", view, _HEADER.size)[::3]
    parts: list[Part] = []
    for kind, part in zip(kinds, ranges[1:], strict=True):
        if kind == _BUFFER:
            parts.append(bytearray(part.numpy()))
        else:
            parts.append(part if kind == _TENSOR else part.to(own_gpu(current_gpu)))
    return Pieces(bytes(view[_HEADER.size + 24 * count :]), parts)


def unpack(host: Any, gpu: torch.Tensor | None = None, large: Sequence[Part] = ()) -> Any:
    return copy_out(host, gpu, large=large).load() if _has_header(host) else pickle.loads(host)


def unpack_message(
    message: C.ReceivedObject, gpu: torch.Tensor | None
) -> tuple[Any, list[torch.Tensor]]:
    """Large tensors and arrays stay where they have arrived.

    Returns the value, and views that must live until the message's hand_over().
    """
    if not (parts := list_large_parts(message)):
        return unpack(message, gpu), []
    # The pages of each view are freed with it, so the bytes before the first part get one too.
    views = [message.view(0, parts[0][1]), *(message.view(*part[1:]) for part in parts)]
    large = [_as_part(kind, view) for (kind, _, _), view in zip(parts, views[1:], strict=True)]
    return unpack(message, gpu, large), views


def _as_part(kind: int, view: torch.Tensor) -> Any:
    if kind == _TENSOR:
        return view
    if kind == _BUFFER:
        return memoryview(view.numpy())  # type: ignore[arg-type]

    part, room = make_blank(kind, len(view))  # Python's own types cannot borrow memory.
    C.copy_array(room, view)
    return part


def _bytes_on(device: torch.device | str, size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


class _StandIn(bytearray):
    """pickle takes only buffers out of band. This empty one brings a tensor along."""

    __slots__ = ("tensor",)
    tensor: torch.Tensor


class _Writer:
    """The file that a pickler writes to. It takes large bytes and bytearrays out of band.

    pickle has no hook for those types, but it passes each large one to write() as it is, right
    after its opcode and length. That opcode is replaced by the one for an out-of-band buffer.
    """

    def __init__(self, with_bytes: bool) -> None:
        self._with_bytes = with_bytes
        self.chunks: list[Any] = []
        self.parts: list[Part] = []

    def add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        view = buffer.raw()
        self.parts.append(view.obj.tensor if isinstance(view.obj, _StandIn) else view)

    def write(self, chunk: Any) -> None:
        size = len(chunk)
        if self._with_bytes and size >= _LARGE_BYTES and self.chunks:
            if isinstance(chunk, bytearray):
                opening = pickle.BYTEARRAY8 + size.to_bytes(8, "little")
            elif size < 1 << 32:
                opening = pickle.BINBYTES + size.to_bytes(4, "little")
            else:
                opening = pickle.BINBYTES8 + size.to_bytes(8, "little")
            # A frame of further opcodes may follow data that happens to end in the same way.
            is_frame = chunk[:9] == pickle.FRAME + (size - 9).to_bytes(8, "little")
            if not is_frame and self.chunks[-1].endswith(opening):
                self.chunks[-1] = self.chunks[-1][: -len(opening)] + pickle.NEXT_BUFFER
                self.parts.append(chunk)
                return
        self.chunks.append(chunk)


def _pickle(value: object, kind: Any, with_bytes: bool) -> Pieces:
    writer = _Writer(with_bytes)
    _with_tensors(kind)(writer, protocol=5, buffer_callback=writer.add_buffer).dump(value)
    return Pieces(b"".join(writer.chunks), writer.parts)


@functools.cache
def _with_tensors(kind: Any) -> Any:
    others = copyreg.dispatch_table if kind is pickle.Pickler else kind.dispatch_table
    return type("Pickler", (kind,), {"dispatch_table": _Reducers(others)})


class _Reducers:
    """A pickler's dispatch table, which also sees every subclass of Tensor."""

    def __init__(self, others: Mapping[type, Any]) -> None:
        self._others = others

    def __getitem__(self, kind: type) -> Any:
        if kind is torch.Tensor:
            return _reduce_tensor
        if issubclass(kind, torch.Tensor) and kind not in self._others:
            return _reduce_subclass
        return self._others[kind]


def _reduce_subclass(tensor: torch.Tensor) -> Any:
    refuse_dtensor(tensor)
    return tensor.__reduce_ex__(5)


def _require_memory(tensor: torch.Tensor) -> None:
    """torch's own copy would read past the end of a storage that was freed, as FSDP does."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.itemsize
    if tensor.numel() and needed > tensor.untyped_storage().nbytes():
        raise ValueError("a tensor has a storage that was freed or is too small for its shape")


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    plain = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
    if not plain or not (tensor.is_cpu or _gpu.is_gpu(tensor.device)) or tensor.__dict__:
        return tensor.__reduce_ex__(5)
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        _require_memory(tensor)
    dense = tensor.detach().resolve_conj().resolve_neg()
    if not dense.is_contiguous() or dense._is_zerotensor():
        dense = dense.clone()  # Only the viewed elements travel. Channels-last stays as it is.
    stand_in = _StandIn()
    stand_in.tensor = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    return _rebuild_tensor, (
        pickle.PickleBuffer(stand_in),
        dense.dtype,
        tuple(dense.shape),
        dense.stride(),
        tensor.requires_grad,
    )


def _rebuild_tensor(
    data: torch.Tensor,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=data.device)
    return tensor.set_(data.untyped_storage(), 0, shape, strides).requires_grad_(requires_grad)
