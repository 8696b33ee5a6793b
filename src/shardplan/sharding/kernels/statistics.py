"""Means and variances over dims that may be split, and batch norm made from them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def moments(source: Tensor, dims: Sequence[int]) -> Tensor:
    """The sum of `source` over `dims`, stacked on the sum of its squares.

    Each rank centres its own part first and the sums are float64, so that a variance survives
    being taken as their difference.
    """
    return _Moments.apply(source, tuple(dims))


class _Moments(torch.autograd.Function):
    """Saves the source as it is, where autograd would save a float32 copy."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, dims: tuple[int, ...]) -> Tensor:
        count = math.prod(source.shape[dim] for dim in dims)
        wide = source.to(torch.promote_types(source.dtype, torch.float32))
        if source.numel() == 0:
            variance = mean = wide.sum(dims, keepdim=True)
        else:
            variance, mean = torch.var_mean(wide, dims, correction=0, keepdim=True)
        ctx.save_for_backward(source, mean)
        variance, mean = variance.double().squeeze(dims), mean.double().squeeze(dims)
        return torch.stack([mean, variance + mean.square()]) * count

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        source, mean = ctx.saved_tensors
        slope = 2 * grad[1].reshape(mean.shape)
        at_mean = grad[0].reshape(mean.shape) + slope * mean
        result = (source - mean).mul_(slope.to(mean.dtype)).add_(at_mean.to(mean.dtype))
        return result.to(source.dtype), None


def mean_and_variance(
    moments: Tensor, count: int, correction: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    total, squares = moments.unbind()
    mean = total / count
    variance = (squares - total * mean).clamp_min(0) / (count - correction)
    return mean.to(dtype), variance.to(dtype)


def normalise_channels(
    source: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    """Batch norm with given statistics, and with gradients for them too.

    The fused kernel saves only the source, but takes statistics for constants. Their gradients
    flow through a factor of 1 on the weight and an addend of 0 on the bias.
    """
    dtype = torch.promote_types(source.dtype, torch.float32)
    mean, variance = mean.to(dtype), variance.to(dtype)
    scale = torch.ones_like(mean) if weight is None else weight.to(dtype)
    shift = torch.zeros_like(mean) if bias is None else bias.to(dtype)
    if mean.requires_grad or variance.requires_grad:
        inverse = (variance + eps).rsqrt()
        shift = shift - (mean - mean.detach()) * inverse * scale
        scale = scale * (inverse / inverse.detach())
    statistics = mean.detach(), variance.detach()
    return torch.batch_norm(source, scale, shift, *statistics, False, 0.0, eps, True)
