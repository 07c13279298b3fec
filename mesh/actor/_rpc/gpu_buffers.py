"""The GPU memory in which actors of one host pass tensors, through CUDA IPC.

Allocating, freeing, opening and closing such memory are slow, and may wait for the whole GPU. But
memory must not be freed while another process has it open. So up to a budget, a sender keeps its
buffers for as long as it lives, and receivers keep those open. The rest serve one message each.
"""

from __future__ import annotations

import os
import struct
import threading
import weakref
from collections import defaultdict

import torch

from mesh._native import C

_MOST_KEPT_BYTES = 512 << 20
_SMALLEST = 1 << 20
_KEEPER = struct.Struct("<I")  # It starts a ticket: the process that keeps the buffer, or zero.


class GpuBuffer:
    def __init__(self, ordinal: int, size: int, is_kept: bool) -> None:
        memory = C.GpuSharedBuffer(ordinal, size)
        if is_kept:
            memory.keep_for_good()
        self.is_kept = is_kept
        with torch.inference_mode(False):
            self.tensor = memory.as_tensor()
        self.ticket = _KEEPER.pack(os.getpid() * is_kept) + memory.ticket


class GpuBuffers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept_bytes = 0
        self._free: defaultdict[int, list[GpuBuffer]] = defaultdict(list)  # By GPU.
        # CUDA IPC cannot open a buffer in the process that owns it, so those are found by ticket.
        self._own: weakref.WeakValueDictionary[bytes, GpuBuffer] = weakref.WeakValueDictionary()
        self._opened: dict[tuple[bytes, int], torch.Tensor] = {}

    def take(self, ordinal: int, size: int) -> GpuBuffer:
        with self._lock:
            free = self._free[ordinal]
            if fitting := [buffer for buffer in free if len(buffer.tensor) >= size]:
                free.remove(smallest := min(fitting, key=lambda buffer: len(buffer.tensor)))
                return smallest
            rounded = max(_SMALLEST, 1 << (size - 1).bit_length())
            is_kept = self._kept_bytes + rounded <= _MOST_KEPT_BYTES
            buffer = GpuBuffer(ordinal, rounded if is_kept else size, is_kept)
            self._kept_bytes += rounded * is_kept
            self._own[buffer.ticket] = buffer
            return buffer

    def put_back(self, buffer: GpuBuffer) -> None:
        """It takes no lock, because a finalizer calls it."""
        if buffer.is_kept:
            self._free[buffer.tensor.device.index].append(buffer)

    def open(self, ticket: bytes, ordinal: int) -> torch.Tensor:
        if own := self._own.get(ticket):
            return own.tensor
        with self._lock:
            if (known := self._opened.get((ticket, ordinal))) is not None:
                return known
            for other in list(self._opened):
                if not os.path.exists(f"/proc/{_KEEPER.unpack_from(other[0])[0]}"):
                    del self._opened[other]
            tensor = C.open_gpu_shared_buffer(ticket[_KEEPER.size :], ordinal)
            if _KEEPER.unpack_from(ticket)[0]:
                self._opened[ticket, ordinal] = tensor
            return tensor
