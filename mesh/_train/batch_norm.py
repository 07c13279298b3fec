"""Batch normalisation over the samples of all ranks, on any device."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm

from mesh._runtime.ranks import get_world_size
from mesh._runtime.state import process


class SyncBatchNorm(_BatchNorm):
    """As torch.nn.SyncBatchNorm, which has the same arguments and state_dict, but also on the CPU.

    In training, the statistics are those of all ranks' samples together. Batches may differ in
    size, and may be empty. In evaluation it does not communicate.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_group: dist.ProcessGroup | None = None
    ) -> nn.Module:
        """Replace every batch norm layer of the module, keeping its parameters and buffers."""
        if not isinstance(module, _BatchNorm):
            for name, child in list(module._modules.items()):
                if child is not None:
                    module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
            return module
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            raise ValueError("a lazy batch norm has no shape yet; run the model once first")
        options = (module.eps, module.momentum, module.affine, module.track_running_stats)
        converted = cls(module.num_features, *options, process_group)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(converted, name, getattr(module, name))
        return converted.train(module.training)

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"expected an input of shape (N, {self.num_features}, ...), not "
                f"{tuple(input.shape)}"
            )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training or process.session is None or get_world_size(self.process_group) < 2:
            return super().forward(input)
        self._check_input_dim(input)
        return _normalize_together(self, input)

    def _track(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        if not self.track_running_stats or self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        factor = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), factor)
        self.running_var.lerp_(variance.to(self.running_var.dtype), factor)


def _normalize_together(layer: SyncBatchNorm, input: torch.Tensor) -> torch.Tensor:
    from mesh._runtime import collectives  # It loads the extension.

    group, channels = layer.process_group, layer.num_features
    exact = input.to(torch.promote_types(input.dtype, torch.float32))
    with torch.no_grad():
        own = torch.zeros(3, channels, dtype=torch.float64, device=input.device)
        if input.numel():
            own[0] = input.numel() // channels
            own[1], own[2] = torch.var_mean(exact, _other_dims(input), correction=0)
        gathered = own.new_empty(get_world_size(group) * 3, channels)
        collectives.all_gather_single(gathered, own, group)
        counts, variances, means = gathered.view(-1, 3, channels).unbind(1)
        if (count := int(counts[:, 0].sum())) < 2:
            raise ValueError(
                f"batch norm needs more than one value per channel, and all ranks have {count}"
            )
        mean = (counts * means).sum(0) / count
        # Sums of squares would lose the variance of a channel whose mean is large.
        variance = (counts * (variances + (means - mean).square())).sum(0) / count
        layer._track(mean, variance * count / (count - 1))
        shape = (channels, *[1] * (input.dim() - 2))
        mean, scale = (
            t.to(exact.dtype).view(shape) for t in (mean, (variance + layer.eps).rsqrt())
        )
    output: torch.Tensor = _Normalize.apply(exact, mean, scale, count, group)
    if layer.weight is not None:
        output = output * layer.weight.view(shape)
    if layer.bias is not None:
        output = output + layer.bias.view(shape)
    return output.to(input.dtype)


def _other_dims(tensor: torch.Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


class _Normalize(torch.autograd.Function):
    """Its backward accounts for the part that each sample has in all ranks' statistics."""

    @staticmethod
    def forward(
        context: Any, input: torch.Tensor, mean: torch.Tensor, scale: torch.Tensor, *rest: Any
    ) -> torch.Tensor:
        context.count, context.group = rest
        context.save_for_backward(input, mean, scale)
        return (input - mean).mul_(scale)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from mesh._runtime import collectives

        input, mean, scale = context.saved_tensors
        normalized, dims = (input - mean).mul_(scale), _other_dims(input)
        sums = torch.stack([gradient.sum(dims), (gradient * normalized).sum(dims)])
        collectives.all_reduce(sums, "sum", context.group)
        shift, slope = (sums / context.count).view(2, *scale.shape)
        return (gradient - shift).sub_(normalized.mul_(slope)).mul_(scale), None, None, None, None
