"""Test data in any dtype and layout, and the one-process answers to compare with."""

import functools

import numpy as np
import torch

import mesh as mon

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]
ALL_DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str
)
LAYOUTS = ["plain", "shared", "shared_view", "column", "transposed", "numpy", "numpy_reversed"]
GPU_LAYOUTS = ["gpu", "gpu_offset", "gpu_column", "gpu_transposed"]


def reductions_for(dtype):
    if dtype.is_complex:
        return ["sum", "avg", "product"]
    if dtype.is_floating_point:
        return ["sum", "avg", "product", "min", "max"]
    return ["sum", "product", "min", "max", "band", "bor", "bxor"]


def values(count, dtype, *seed):
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    if dtype.is_complex:  # Whole numbers, so that products do not depend on fused instructions.
        parts = torch.randint(-3, 4, (count, 2), generator=generator).to(dtype.to_real())
        return torch.view_as_complex(parts)
    if dtype.is_floating_point:
        return torch.randn(count, generator=generator, dtype=torch.float64).to(dtype)
    low, high = (0, 2) if dtype == torch.bool else (-100, 100)
    return torch.randint(low, high, (count,), generator=generator).to(dtype)


def laid_out(flat, layout):
    """The same elements in the same order, lying differently in memory."""
    count = flat.numel()
    if layout.startswith("gpu"):
        return _on_gpu(flat, layout)
    if layout.startswith("numpy") and flat.dtype != torch.bfloat16:
        return flat.numpy().copy() if layout == "numpy" else flat.numpy()[::-1].copy()[::-1]
    if layout == "shared":
        return mon.empty(count, dtype=flat.dtype).copy_(flat)
    if layout == "shared_view":
        return mon.empty(count + 3, dtype=flat.dtype)[3:].copy_(flat)
    if layout == "column":
        return torch.zeros(count, 3, dtype=flat.dtype)[:, 1].copy_(flat)
    if layout == "transposed" and count % 2 == 0:
        return torch.zeros(count // 2, 2, dtype=flat.dtype).t().copy_(flat.view(2, count // 2))
    return flat.clone()


def _on_gpu(flat, layout):
    def blank(*shape):
        return torch.empty(shape, dtype=flat.dtype, device=mon.get_device())

    count = flat.numel()
    if layout == "gpu_column":
        return blank(count, 3)[:, 1].copy_(flat)
    if layout == "gpu_transposed" and count % 2 == 0:
        return blank(count // 2, 2).t().copy_(flat.view(2, count // 2))
    return (blank(count + 1)[1:] if layout == "gpu_offset" else blank(count)).copy_(flat)


def flat(array):
    return (
        (torch.from_numpy(array.copy()) if isinstance(array, np.ndarray) else array.cpu())
        .flatten()
        .clone()
    )


def reduced(tensors, op):
    """In rank order, with types narrower than float32 accumulated in it and rounded once."""
    dtype = tensors[0].dtype
    wide = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
    combine = {
        "sum": torch.add,
        "avg": torch.add,
        "product": torch.mul,
        "min": torch.minimum,
        "max": torch.maximum,
        "band": torch.bitwise_and,
        "bor": torch.bitwise_or,
        "bxor": torch.bitwise_xor,
    }[op]
    total = functools.reduce(combine, [tensor.to(wide) for tensor in tensors])
    if op == "avg":
        parts = torch.view_as_real(total) if dtype.is_complex else total
        parts = parts / torch.full_like(parts, len(tensors))
        total = torch.view_as_complex(parts) if dtype.is_complex else parts
    return total.to(dtype)


def assert_same(actual, expected, atol=0):
    torch.testing.assert_close(flat(actual), expected.flatten(), rtol=0, atol=atol, equal_nan=True)
