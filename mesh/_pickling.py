"""Objects as one buffer: a pickle, followed by the raw bytes of the tensors and arrays in it."""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import struct
from collections import ChainMap
from typing import Any

import cloudpickle
import torch

_ALIGNMENT = 64


def pack(value: object) -> bytes:
    """A snapshot: later changes to the value do not reach it."""
    try:
        parts = _pickle(value, pickle.Pickler)
    except (pickle.PicklingError, AttributeError):
        # Slower, but it takes classes that cannot be imported, as those of a notebook.
        parts = _pickle(value, cloudpickle.Pickler)
    pieces: list[bytes | memoryview] = [
        struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts))
    ]
    size = len(pieces[0])
    for index, part in enumerate(parts):
        padding = -size % _ALIGNMENT if index else 0
        pieces += [bytes(padding), part]
        size += padding + len(part)
    return b"".join(pieces)


def _pickle(value: object, kind: Any) -> list[memoryview]:
    buffers: list[pickle.PickleBuffer] = []
    stream = io.BytesIO()
    pickler = _with_tensors(kind)(stream, protocol=5, buffer_callback=buffers.append)
    pickler.dump(value)
    return [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]


@functools.cache
def _with_tensors(kind: Any) -> Any:
    others = copyreg.dispatch_table if kind is pickle.Pickler else kind.dispatch_table
    return type(
        "Pickler", (kind,), {"dispatch_table": ChainMap({torch.Tensor: _reduce_tensor}, others)}
    )


def unpack(packed: Any) -> Any:
    view = memoryview(packed)
    (count,) = struct.unpack_from("<Q", view)
    offset = 8 * (count + 1)
    parts = []
    for index, size in enumerate(struct.unpack_from(f"<{count}Q", view, 8)):
        offset += -offset % _ALIGNMENT if index else 0
        parts.append(view[offset : offset + size])
        offset += size
    return pickle.loads(parts[0], buffers=parts[1:])


def _raw_bytes(dense: torch.Tensor) -> Any:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    if not plain or tensor.is_quantized or tensor.__dict__:
        return tensor.__reduce_ex__(5)
    dense = tensor.detach().resolve_conj().resolve_neg()
    if not dense.is_contiguous():
        dense = dense.clone()  # Only the viewed elements travel. Channels-last stays as it is.
    data = pickle.PickleBuffer(_raw_bytes(dense))
    return _rebuild_tensor, (
        data,
        dense.dtype,
        tuple(dense.shape),
        dense.stride(),
        tensor.requires_grad,
    )


def _rebuild_tensor(
    data: memoryview,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
) -> torch.Tensor:
    # A copy, so that one small tensor does not keep the whole message alive.
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    memoryview(_raw_bytes(tensor))[:] = data
    return tensor.requires_grad_(requires_grad)
