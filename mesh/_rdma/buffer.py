from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import torch

from mesh import _gpu
from mesh._errors import MeshError, MeshTimeoutError
from mesh._native import C
from mesh._rdma.address import Address
from mesh._rdma.completions import Access, Outcome
from mesh._rdma.service import new_id, services
from mesh._settings import Timeout, to_seconds
from mesh.actor._future import Future
from mesh.actor._state import state

Data = torch.Tensor | memoryview
_Post = Callable[[C.RdmaLink, int], C.RdmaTransfer]

_DROP_SECONDS = 60.0


@dataclasses.dataclass(frozen=True)
class _Window:
    owner: Address
    id: int
    size: int
    is_on_gpu: bool


class RDMABuffer:
    """A handle by which other processes read and write a tensor of this one.

    Pickle it, or pass it to an actor. The accesses need nothing from the owner's program, which may
    compute meanwhile. The tensor is kept alive until drop().
    """

    __module__ = "mesh.rdma"

    def __init__(self, data: Data) -> None:
        """`data` is a contiguous tensor, on the CPU or a GPU, or a contiguous memoryview."""
        flat = _as_bytes(data, "data")
        if len(flat) == 0:
            raise ValueError("an RDMABuffer cannot be empty")
        gpu = _gpu_of(flat)
        if gpu is not None:
            C.synchronize_current_stream(gpu)
        service = services.own()
        self._window = _Window(service.address(), new_id(), len(flat), gpu is not None)
        is_writable = isinstance(flat, torch.Tensor) or not flat.readonly
        service.completions.expose(self._window.id, flat, is_writable)

    def size(self) -> int:
        """The buffer's size in bytes."""
        return self._window.size

    @property
    def owner(self) -> str:
        """Names the process that has the memory."""
        return self._window.owner.name

    @property
    def backend(self) -> str:
        """The route from this process to the buffer: "shm", "tcp" or "ucx"."""
        return self._window.owner.route

    def read_into(self, dst: Data, *, timeout: Timeout = 60) -> Future[None]:
        """Copy the whole buffer to the front of `dst`, which must be contiguous."""
        flat, seconds, window = _as_bytes(dst, "dst"), to_seconds(timeout), self._window
        if len(flat) < window.size:
            raise ValueError(f"'dst' has {len(flat)} bytes, but the buffer has {window.size}")
        if (gpu := _gpu_of(flat)) is None:
            return self._start(
                "read", seconds, lambda link, token: link.get(window.id, window.size, flat, token)
            )
        assert isinstance(flat, torch.Tensor)
        front = flat[: window.size]
        C.synchronize_current_stream(gpu)  # Another thread, with another stream, will write `dst`.
        if self._is_reached_by_ipc():
            return self._copy_by_ipc(front, seconds, is_write=False)
        on_host = torch.empty(window.size, dtype=torch.uint8, device="cpu")
        return self._start(
            "read",
            seconds,
            lambda link, token: link.get(window.id, window.size, on_host, token),
            then=lambda: _copy_now(front, on_host),
        )

    def write_from(self, src: Data, *, timeout: Timeout = 60) -> Future[None]:
        """Copy `src`, which must be contiguous, to the front of the buffer."""
        flat, seconds, window = _as_bytes(src, "src"), to_seconds(timeout), self._window
        if len(flat) > window.size:
            raise ValueError(f"'src' has {len(flat)} bytes, but the buffer has {window.size}")
        if isinstance(flat, torch.Tensor) and _gpu_of(flat) is not None:
            if self._is_reached_by_ipc() and len(flat):
                return self._copy_by_ipc(flat, seconds, is_write=True)
            flat = flat.cpu()
        return self._start("write", seconds, lambda link, token: link.put(window.id, flat, token))

    def drop(self) -> Future[None]:
        """End all access to the buffer, and let its owner free the memory.

        Any holder of the handle may call this, and more than once.
        """
        service, window = services.own(), self._window
        if not service.is_own(window.owner):
            return self._start(
                "drop", _DROP_SECONDS, lambda link, token: link.drop(window.id, token)
            )
        service.completions.withdraw(window.id)
        return _completed()

    def __getstate__(self) -> dict[str, Any]:
        window = self._window
        # The owner may have learnt of other hosts since it made the buffer.
        if window.owner.is_local and (service := services.own()).is_own(window.owner):
            window = dataclasses.replace(window, owner=service.address())
        return {**vars(self), "_window": window}

    def __repr__(self) -> str:
        return f"RDMABuffer({self.size()} bytes of {self.owner})"

    def _is_reached_by_ipc(self) -> bool:
        return self._window.is_on_gpu and self._window.owner.is_local and state.settings.cuda_ipc

    def _copy_by_ipc(self, local: torch.Tensor, seconds: float, *, is_write: bool) -> Future[None]:
        """The owner copies to or from a staging buffer, as torch's memory cannot be shared."""
        service, window, size = services.own(), self._window, len(local)
        if service.is_own(window.owner):  # CUDA IPC cannot open a process's own memory.
            if (own := service.completions.find(window.id)) is None:
                return _completed(MeshError("the buffer has been dropped"))
            _copy_now(*((own[:size], local) if is_write else (local, own)))
            return _completed()
        staging = C.GpuSharedBuffer(local.device.index, size)
        if is_write:
            _copy_now(staging.as_tensor(), local)

        def post(link: C.RdmaLink, token: int) -> C.RdmaTransfer:
            return link.copy_by_ipc(window.id, is_write, size, staging.ticket, token)

        then = None if is_write else lambda: _copy_now(local, staging.as_tensor())
        future = self._start("write" if is_write else "read", seconds, post, then)
        # After a timeout the owner may still open the staging buffer, and CUDA forbids freeing it
        # then. So an empty transfer, which follows in order and has no timeout, keeps it alive.
        self._start("reach", math.inf, lambda link, token: link.drop(0, token), lambda: staging)
        return future

    def _start(
        self, verb: str, seconds: float, post: _Post, then: Callable[[], object] | None = None
    ) -> Future[None]:
        owner = self._window.owner
        doing = f"{verb} the buffer of"
        outcome = Outcome(f"the {verb} of a buffer of {owner.name}")

        def finish(transfer: C.RdmaTransfer) -> None:
            try:
                transfer.result()
                if then is not None:
                    then()
            except MeshTimeoutError:
                late = MeshTimeoutError(f"it took longer than the timeout of {seconds:g} s")
                outcome.fail(owner.explain(doing, late))
            except Exception as error:
                outcome.fail(owner.explain(doing, error))
            else:
                outcome.complete()

        service, token = services.towards(owner), new_id()
        link, deadline = service.link(owner), time.monotonic() + seconds
        service.completions.start(token, lambda: Access(post(link, token), deadline, finish))
        return outcome


def _completed(error: Exception | None = None) -> Future[None]:
    outcome = Outcome("an access to this process's own buffer")
    outcome.complete() if error is None else outcome.fail(error)
    return outcome


def _as_bytes(data: Data, name: str) -> Data:
    """A flat view of the same memory."""
    if isinstance(data, memoryview):
        if not data.c_contiguous:
            raise ValueError(f"'{name}' must be contiguous")
        return data.cast("B") if data.nbytes else memoryview(bytearray())
    if not isinstance(data, torch.Tensor):
        raise TypeError(f"'{name}' must be a tensor or a memoryview, not {type(data).__name__}")
    C.TensorList([data], [name], False)  # This refuses a tensor that has no memory of its own.
    if not data.is_contiguous() or data.is_conj() or data.is_neg():
        raise ValueError(f"'{name}' must be contiguous, and no lazily conjugated or negated view")
    return data.detach().as_strided((data.numel(),), (1,)).view(torch.uint8)


def _gpu_of(data: Data) -> int | None:
    is_on_gpu = isinstance(data, torch.Tensor) and _gpu.is_gpu(data.device)
    return data.device.index if is_on_gpu else None  # type: ignore[union-attr]


def _copy_now(to: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode():
        to.copy_(source)
    for gpu in {_gpu_of(to), _gpu_of(source)}:
        if gpu is not None:
            C.synchronize_current_stream(gpu)
