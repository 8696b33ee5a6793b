"""Reductions whose parts cannot be combined as they are, in terms of some that can."""

import math
from typing import Any

import torch
from torch import Tensor

from shardplan.ir.graph import leaves
from shardplan.trace.decompositions.norms import mean_and_variance
from shardplan.trace.decompositions.table import Arguments, Recorder, decomposes, kind


@decomposes("amax", "amin", "max.default", "min.default")
def _extreme(recorder: Recorder, op: Any, args: Arguments) -> Any:
    """The value is a maximum over ranks, and the elements that tie for it share its gradient."""
    source, dims = args["self"], _reduced_dims(args)
    if not (source.requires_grad and torch.is_grad_enabled() and dims):
        return NotImplemented
    peak = (torch.amax if "max" in kind(op) else torch.amin)(source.detach(), dims, True)
    zeros, count = recorder.kernel("ties", source=source, peak=peak, dims=dims).unbind()
    result = peak + (zeros / count.detach()).to(peak.dtype)
    return result if args.get("keepdim") else result.squeeze(dims)


@decomposes("var", "std", "var_mean", "std_mean")
def _spread(recorder: Recorder, op: Any, args: Arguments) -> Any:
    source, dims = args["self"], _reduced_dims(args)
    correction = args.get("correction", args.get("unbiased"))
    if not source.is_floating_point() or not _is_likely_split(source, dims):
        return NotImplemented
    # `unbiased` is a bool, which torch 2.11 cannot subtract from a symbolic size.
    correction = 1 if correction is None else correction + 0
    mean, spread = mean_and_variance(recorder, source, dims, correction)
    if kind(op).startswith("std"):
        spread = _root(spread, 2)
    shape = [1 if dim in dims else size for dim, size in enumerate(source.shape)]
    spread, mean = (x.reshape(shape) if args.get("keepdim") else x for x in (spread, mean))
    spread = spread.to(source.dtype)
    return (spread, mean.to(source.dtype)) if kind(op).endswith("mean") else spread


@decomposes("linalg_vector_norm")
def _vector_norm(recorder: Recorder, op: Any, args: Arguments) -> Any:
    source, dims, order = args["self"], _reduced_dims(args), args["ord"]
    if not source.is_floating_point() or not _is_likely_split(source, dims):
        return NotImplemented
    if not 1 <= order < math.inf:
        return NotImplemented
    dtype = args["dtype"] or source.dtype
    wide = source.to(torch.promote_types(dtype, torch.float32))
    powers = wide.square() if order == 2 else wide.abs() ** order
    return _root(powers.sum(dims, args["keepdim"]), order).to(dtype)


@decomposes("sum_to_size")
def _sum_to_size(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    source = args["self"]
    size = [*[1] * (source.dim() - len(args["size"])), *args["size"]]
    dims = [dim for dim, wanted in enumerate(size) if isinstance(wanted, int) and wanted == 1]
    return (source.sum(dims, keepdim=True) if dims else source).reshape(args["size"])


def _reduced_dims(args: Arguments) -> tuple[int, ...]:
    rank = args["self"].dim()
    given = [dim for dim in leaves(args.get("dim")) if dim is not None]
    return tuple(sorted(dim % rank for dim in given or range(rank))) if rank else ()


def _is_likely_split(source: Tensor, dims: tuple[int, ...]) -> bool:
    """Over features alone the fused op is better: it saves less, and they are seldom split."""
    return 0 in dims or any(isinstance(source.shape[dim], torch.SymInt) for dim in dims)


def _root(power: Tensor, order: float) -> Tensor:
    """With a gradient of 0 at 0, as torch's norms have."""
    is_zero = power == 0
    return (power.masked_fill(is_zero, 1) ** (1 / order)).masked_fill(is_zero, 0)
