"""Lets torch.compile trace mesh's collectives, as the calls of torch.distributed that they mirror.

mesh's own are C functions, which Dynamo cannot look into. A call that a graph cannot express breaks
the graph, and then runs as it would without torch.compile.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from mesh._runtime.c10d import functional_collectives

_OPS = {
    name: getattr(dist.ReduceOp, name.upper())
    for name in ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
}
# From torch 2.13 on, the older names warn.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _require_graph(tensor: Any, async_op: bool, timeout: Any) -> None:
    if async_op or timeout is not None or not isinstance(tensor, torch.Tensor):
        torch._dynamo.graph_break(msg="mesh cannot compile timeout=, async_op=True or an array")


def _op(op: Any) -> Any:
    return _OPS[op] if isinstance(op, str) else op


def all_reduce(
    tensor: Any, op: Any = "sum", group: Any = None, async_op: bool = False, *, timeout: Any = None
) -> None:
    _require_graph(tensor, async_op, timeout)
    dist.all_reduce(tensor, op=_op(op), group=group)


def broadcast(
    tensor: Any,
    src: Any = None,
    group: Any = None,
    async_op: bool = False,
    group_src: Any = None,
    *,
    timeout: Any = None,
) -> None:
    _require_graph(tensor, async_op, timeout)
    if tensor.requires_grad and torch.is_grad_enabled():
        # torch's functional broadcast would give a gradient of zero.
        torch._dynamo.graph_break(msg="mesh cannot compile a broadcast that requires grad")
    if group is None:
        group, root = dist.group.WORLD, group_src if src is None else src
    else:
        root = group_src if src is None else dist.get_process_group_ranks(group).index(src)
    tensor.copy_(functional_collectives().broadcast(tensor, root, group))


def all_gather(
    tensor_list: Any, tensor: Any, group: Any = None, async_op: bool = False, *, timeout: Any = None
) -> None:
    _require_graph(tensor, async_op, timeout)
    for other in tensor_list:
        if other.shape != tensor.shape:
            torch._dynamo.graph_break(msg="mesh cannot compile an all_gather of unequal shapes")
    dist.all_gather(tensor_list, tensor, group=group)


def all_gather_single(
    output_tensor: Any,
    input_tensor: Any,
    group: Any = None,
    async_op: bool = False,
    *,
    timeout: Any = None,
) -> None:
    _require_graph(input_tensor, async_op, timeout)
    flat = output_tensor.new_empty(output_tensor.numel())
    _all_gather(flat, input_tensor.reshape(-1), group=group)
    output_tensor.copy_(flat.view(output_tensor.shape))


def reduce_scatter_single(
    output: Any,
    input: Any,
    op: Any = "sum",
    group: Any = None,
    async_op: bool = False,
    *,
    timeout: Any = None,
) -> None:
    _require_graph(input, async_op, timeout)
    flat = output.new_empty(output.numel())
    _reduce_scatter(flat, input.reshape(-1), op=_op(op), group=group)
    output.copy_(flat.view(output.shape))


def all_to_all_single(
    output: Any,
    input: Any,
    output_split_sizes: Any = None,
    input_split_sizes: Any = None,
    group: Any = None,
    async_op: bool = False,
    *,
    timeout: Any = None,
) -> None:
    _require_graph(input, async_op, timeout)
    dist.all_to_all_single(output, input, output_split_sizes, input_split_sizes, group=group)


def make_traceable(extension: ModuleType) -> None:
    traceables: dict[str, Any] = {
        "all_reduce": all_reduce,
        "broadcast": broadcast,
        "all_gather": all_gather,
        "all_gather_single": all_gather_single,
        "all_gather_into_tensor": all_gather_single,
        "reduce_scatter_single": reduce_scatter_single,
        "reduce_scatter_tensor": reduce_scatter_single,
        "all_to_all_single": all_to_all_single,
    }
    for name, traceable in traceables.items():
        original = getattr(extension, name)
        torch.compiler.substitute_in_graph(original, skip_signature_check=True)(traceable)
