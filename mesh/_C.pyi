from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.distributed as dist

from mesh._settings import Settings

_Array: TypeAlias = torch.Tensor | np.ndarray[Any, Any] | bytes | bytearray | memoryview
_Group: TypeAlias = dist.ProcessGroup | Communicator | None
_Op: TypeAlias = dist.ReduceOp | dist.ReduceOp.RedOpType | str
_Timeout: TypeAlias = float | timedelta | None

class Work:
    def wait(self, timeout: _Timeout = None) -> bool: ...
    def is_completed(self) -> bool: ...
    def get_future(self) -> torch.futures.Future[list[Any]]: ...
    def result(self) -> list[Any]: ...
    def source_rank(self) -> int: ...
    def _cancel(self) -> None: ...
    def _succeeded(self) -> bool: ...

class Communicator:
    @property
    def ranks(self) -> list[int]: ...
    @property
    def context(self) -> int: ...
    @property
    def me(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def timeout(self) -> float: ...
    @property
    def spans_hosts(self) -> bool: ...
    @property
    def gpu_route(self) -> str | None: ...
    def root(self, rank: int | None, group_rank: int | None, name: str, /) -> int: ...
    def close(self, linger: float, /) -> None: ...

class CancelScope:
    def __init__(self, id: int, processes: list[int], /) -> None: ...
    @property
    def id(self) -> int: ...
    @property
    def processes(self) -> list[int]: ...

class PeerInfo:
    def __init__(
        self, host: int, process: int, socket_name: str, ip: str, port: int, key: bytes
    ) -> None: ...

class Engine:
    def __init__(
        self,
        generation: int,
        rank: int,
        peers: list[PeerInfo],
        listeners: list[int],
        gpu_kernel: str,
        settings: Settings,
        crowded: bool,
    ) -> None: ...
    @property
    def generation(self) -> int: ...
    def await_neighbours(self, seconds: float, /) -> list[int]: ...
    def gone(self) -> list[int]: ...
    def open(self, context: int, ranks: list[int], timeout: float, /) -> Communicator: ...
    def copies_directly(self, rank: int, /) -> bool: ...
    def use_gpu(self, ordinal: int, /) -> None: ...
    @property
    def gpu(self) -> int | None: ...
    @property
    def has_fused_kernel(self) -> bool: ...
    def poll(self) -> None: ...
    def cancel_scope(self, scope: CancelScope, reason: str, /) -> None: ...
    def is_cancelled(self, scope_id: int, /) -> bool: ...
    def note_left(self, scope: CancelScope, process: int, /) -> None: ...
    def count_name(self, name: int, advance: bool) -> int: ...
    def shutdown(self, linger: float, crashed: bool, /) -> list[str]: ...

class Backend:
    def __init__(
        self, communicator: Communicator, on_shutdown: Callable[[bool], None], /
    ) -> None: ...
    @property
    def communicator(self) -> Communicator: ...

class Reducer:
    def __init__(
        self, group: Communicator, background: Communicator | None, model_id: int, /
    ) -> None: ...
    def set_parameters(
        self, parameters: list[torch.Tensor], dim_orders: list[tuple[int, ...]], /
    ) -> None: ...
    def on_gradient(self, index: int, parameter: torch.Tensor, /) -> None: ...
    def note_gradient(self, index: int, parameter: torch.Tensor, /) -> None: ...
    def finish(
        self,
        parameters: list[torch.Tensor | None],
        buffers: list[torch.Tensor],
        changed: bool,
        epoch: int | None,
        join: tuple[int, int, bool] | None,
        /,
    ) -> int: ...
    def abandon_pass(self) -> None: ...
    def stop_predicting(self) -> None: ...

class Bytes:
    def __buffer__(self, flags: int, /) -> memoryview: ...

MOST_RPC_BYTES: int

class RpcConnection:
    def in_peer_heap(self, offset: int, size: int, /) -> memoryview: ...

class RpcClient:
    buffer_limit: int
    def __init__(
        self,
        token: int,
        on_reply: Callable[[Any, int, int, RpcConnection, int, int, bytes], bool],
        on_loss: Callable[[Any, int, int, bool], None],
        after_failures: Callable[[], None],
        /,
    ) -> None: ...
    def send(
        self,
        call: object,
        names: list[str],
        is_constructor: bool,
        kind: int,
        envelope: bytes,
        form: int,
        body: bytes,
        buffers: object,
        buffer_bytes: int,
        /,
    ) -> bool: ...
    def is_full(self, name: str, /) -> bool: ...
    def count_pending(self, name: str, /) -> int: ...
    def list_pending(self) -> list[tuple[Any, int]]: ...
    def spin(self, ready: Callable[[], bool], seconds: float, /) -> bool: ...
    def wait(self, ready: Callable[[], bool], seconds: float, /) -> bool: ...
    def catch_up(self) -> None: ...
    def await_unattended_calls(self, at_once: bool, /) -> None: ...
    def hurry(self) -> None: ...

class RpcServer:
    def __init__(self, listener: int, /) -> None: ...
    def fileno(self) -> int: ...
    def poll(self) -> None: ...
    def needs_polling(self) -> bool: ...
    def has_refused(self) -> bool: ...
    def set_sleeping(self, sleeping: bool, /) -> None: ...
    def spin(self, seconds: float, /) -> None: ...
    def peek(
        self, only_constructor: bool, /
    ) -> tuple[RpcConnection, int, int, int, int, bytes, bytes] | None: ...
    def take(self, connection: RpcConnection, /) -> None: ...
    def reply(
        self,
        connection: RpcConnection,
        number: int,
        kind: int,
        form: int,
        body: bytes,
        buffers: object,
        buffer_bytes: int,
        /,
    ) -> bool: ...
    def may_bring(self, token: int, number: int, /) -> bool: ...

class SharedBuffer:
    def __init__(self, size: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    @property
    def offset(self) -> int: ...

class GpuSharedBuffer:
    def __init__(self, ordinal: int, size: int, /) -> None: ...
    @property
    def ticket(self) -> bytes: ...
    def fill(self, tensor: torch.Tensor, /) -> None: ...
    def read(self, tensor: torch.Tensor, /) -> None: ...

def keep_heap_contents() -> None: ...
def copy_array(to: _Array, source: _Array, /) -> None: ...
def read_gpu_shared_buffer(ticket: bytes, tensor: torch.Tensor, /) -> None: ...
def set_gpu_type(name: str, /) -> None: ...
def load_cuda_driver() -> None: ...
def nccl_version() -> int: ...
def ucx_version() -> list[int]: ...
def describe_ucx() -> str: ...
def start_attached(
    members: Communicator, sends: bool, tensor: Any, peer: int, number: int, /
) -> Work: ...
def put_back_object(members: Communicator, pickle: Bytes, source: int, tag: int, /) -> None: ...
def set_world(
    world: Communicator | None, resolve: Callable[[object], Communicator | None] | None
) -> None: ...
def communicator(group: _Group, function: str, /) -> Communicator | None: ...
def read_status(fd: int, /) -> dict[str, Any] | None: ...
def request_job_status(fd: int, /) -> int: ...
def read_job_status(
    fd: int, ticket: int, /
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]] | None: ...
def set_scope_of_thread(scope: CancelScope | None, /) -> None: ...
def set_default_scope(scope: CancelScope | None, /) -> None: ...
def note_exit() -> None: ...
def exit_on_sigterm_from(sender: int, /) -> None: ...
def simd() -> str: ...
def bare_send(socket: int, address: int, size: int, /) -> None: ...
def bare_recv(socket: int, address: int, size: int, /) -> None: ...
def empty_like(model: torch.Tensor, /) -> torch.Tensor: ...
def is_shared(tensor: torch.Tensor, /) -> bool: ...
def gather_sizes(
    members: Communicator, call: str, root: int, detail: int, size: int, timeout: _Timeout, /
) -> list[int]: ...
def send(
    tensor: _Array,
    dst: int | None = None,
    group: _Group = None,
    tag: int = 0,
    group_dst: int | None = None,
    *,
    timeout: _Timeout = None,
) -> None: ...
def recv(
    tensor: _Array,
    src: int | None = None,
    group: _Group = None,
    tag: int = 0,
    group_src: int | None = None,
    *,
    timeout: _Timeout = None,
) -> int: ...
def isend(
    tensor: _Array,
    dst: int | None = None,
    group: _Group = None,
    tag: int = 0,
    group_dst: int | None = None,
    *,
    timeout: _Timeout = None,
) -> Work: ...
def irecv(
    tensor: _Array,
    src: int | None = None,
    group: _Group = None,
    tag: int = 0,
    group_src: int | None = None,
    *,
    timeout: _Timeout = None,
) -> Work: ...
def sendrecv(
    send_tensor: _Array,
    dst: int,
    recv_tensor: _Array,
    src: int | None,
    group: _Group = None,
    tag: int = 0,
    *,
    timeout: _Timeout = None,
) -> int: ...
def probe(
    src: int | None = None, group: _Group = None, tag: int = 0, group_src: int | None = None
) -> int | None: ...
def batch_isend_irecv(
    operations: list[tuple[bool, Any, int | None, _Group, int]],
) -> list[Work]: ...
def send_object(
    pickle: bytes,
    dst: int | None,
    group: _Group,
    tag: int,
    group_dst: int | None,
    timeout: _Timeout,
) -> None: ...
def isend_object(
    pickle: bytes,
    dst: int | None,
    group: _Group,
    tag: int,
    group_dst: int | None,
    timeout: _Timeout,
) -> Work: ...
def recv_object(
    src: int | None, group: _Group, tag: int, group_src: int | None, timeout: _Timeout
) -> tuple[Bytes | None, int]: ...

# Collectives return a Work with async_op=True, and otherwise None.
def barrier(
    group: _Group = None,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
    timeout: _Timeout = None,
) -> Work | Any: ...
def broadcast(
    tensor: _Array,
    src: int | None = None,
    group: _Group = None,
    async_op: bool = False,
    group_src: int | None = None,
    *,
    timeout: _Timeout = None,
) -> Work | Any: ...
def all_reduce(
    tensor: _Array,
    op: _Op = "sum",
    group: _Group = None,
    async_op: bool = False,
    *,
    timeout: _Timeout = None,
) -> Work | Any: ...
def reduce(
    tensor: _Array,
    dst: int | None = None,
    op: _Op = "sum",
    group: _Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
    *,
    timeout: _Timeout = None,
) -> Work | Any: ...
def all_gather(
    tensor_list: Sequence[_Array],
    tensor: _Array,
    group: _Group = None,
    async_op: bool = False,
    *,
    timeout: _Timeout = None,
) -> Work | Any: ...
def all_gather_single(
    output_tensor: _Array,
    input_tensor: _Array,
    group: _Group = None,
    async_op: bool = False,
    *,
    timeout: _Timeout = None,
) -> Work | Any: ...
def all_gather_into_tensor(
    output_tensor: _Array,
    input_tensor: _Array,
    group: _Group = None,
    async_op: bool = False,
    *,
    timeout: _Timeout = None,
) -> Work | Any: ...
def gather(
    tensor: _Array,
    gather_list: Sequence[_Array] | None = None,
    dst: int | None = None,
    group: _Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
    *,
    timeout: _Timeout = None,
) -> Work | Any: ...
def scatter(
    tensor: _Array,
    scatter_list: Sequence[_Array] | None = None,
    src: int | None = None,
    group: _Group = None,
    async_op: bool = False,
    group_src: int | None = None,
    *,
    timeout: _Timeout = None,
) -> Work | Any: ...
def reduce_scatter(
    output: _Array,
    input_list: Sequence[_Array],
    op: _Op = "sum",
    group: _Group = None,
    async_op: bool = False,
    *,
    timeout: _Timeout = None,
) -> Work | Any: ...
def reduce_scatter_single(
    output: _Array,
    input: _Array,
    op: _Op = "sum",
    group: _Group = None,
    async_op: bool = False,
    *,
    timeout: _Timeout = None,
) -> Work | Any: ...
def reduce_scatter_tensor(
    output: _Array,
    input: _Array,
    op: _Op = "sum",
    group: _Group = None,
    async_op: bool = False,
    *,
    timeout: _Timeout = None,
) -> Work | Any: ...
def all_to_all(
    output_tensor_list: Sequence[_Array],
    input_tensor_list: Sequence[_Array],
    group: _Group = None,
    async_op: bool = False,
    *,
    timeout: _Timeout = None,
) -> Work | Any: ...
def all_to_all_single(
    output: _Array,
    input: _Array,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: _Group = None,
    async_op: bool = False,
    *,
    timeout: _Timeout = None,
) -> Work | Any: ...
