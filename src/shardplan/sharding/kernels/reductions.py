"""One rank's share of a reduction over a split dim. Its part of that dim may be empty."""

from typing import Any

import torch
from torch import Tensor

Dims = tuple[int, ...]


def share_of_mean(
    source: Tensor, dims: Dims, keepdim: bool, dtype: torch.dtype | None, count: int
) -> Tensor:
    """This rank's addend to a mean over `count` elements."""
    dtype = dtype or source.dtype
    total = source.sum(dims, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    return (total / count).to(dtype)


def share_of_extreme(source: Tensor, dims: Dims, keepdim: bool, largest: bool) -> Tensor:
    if source.numel():
        return source.amax(dims, keepdim) if largest else source.amin(dims, keepdim)
    low: float
    if source.is_floating_point():
        low, high = -torch.inf, torch.inf
    elif source.dtype == torch.bool:
        low, high = False, True
    else:
        low, high = torch.iinfo(source.dtype).min, torch.iinfo(source.dtype).max
    return source.new_full(source.sum(dims, keepdim).shape, low if largest else high)


def share_of_logsumexp(source: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    total = _LogSumExp.apply(source, dims)
    return total if keepdim else total.squeeze(dims)


class _LogSumExp(torch.autograd.Function):
    """A rank may hold only masked scores, for which torch's own gradient is NaN."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, dims: Dims) -> Tensor:
        total = source.logsumexp(dims, keepdim=True)
        ctx.save_for_backward(source, total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        source, total = ctx.saved_tensors
        return (source - total.masked_fill(total.isneginf(), 0)).exp_().mul_(grad), None


def ties(source: Tensor, peak: Tensor, dims: Dims) -> Tensor:
    """Zeros that pass their gradient to the elements equal to `peak`, stacked on their number."""
    return _Ties.apply(source, peak, dims)


class _Ties(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, peak: Tensor, dims: Dims) -> Tensor:
        tied = source == peak
        ctx.save_for_backward(tied)
        ctx.dtype = source.dtype
        count = tied.sum(dims, True, dtype=torch.promote_types(source.dtype, torch.float32))
        return torch.stack([torch.zeros_like(count), count])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (tied,) = ctx.saved_tensors
        return torch.where(tied, grad[0].to(ctx.dtype), 0), None, None
