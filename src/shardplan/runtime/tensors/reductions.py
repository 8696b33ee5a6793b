"""Sums, norms and extremes of sharded tensors, for which the ranks exchange one number each."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.compat.dtensor import spec_of
from shardplan.compat.torch_private import shard_of
from shardplan.runtime.tensors.shards import meet_for, ranks_of, split_axes
from shardplan.sharding.layout import Axes

_NORMS = "linalg_vector_norm", "_foreach_norm"
# Each gives the same result when it is applied to the shards and then to their results. The number
# is what an empty shard counts as.
_REDUCTIONS: dict[str, tuple[Callable[..., Tensor], float]] = {
    **dict.fromkeys(_NORMS, (torch.linalg.vector_norm, 0)),
    **dict.fromkeys(["sum", "mean"], (torch.sum, 0)),
    **dict.fromkeys(["max", "amax"], (torch.amax, -math.inf)),
    **dict.fromkeys(["min", "amin"], (torch.amin, math.inf)),
    "any": (torch.any, False),
    "all": (torch.all, True),
}


def is_reduction(name: str) -> bool:
    return name in _REDUCTIONS


def reduces_by_shards(name: str, tensors: Sequence[Tensor], options: Mapping[str, Any]) -> bool:
    """Whether `reduce_shards` can stand in for the op `name` with these arguments."""
    if options.keys() - {"ord", "dim", "keepdim", "dtype"} or options.get("keepdim"):
        return False
    if options.get("dim") not in (None, [], ()) or options.get("ord", 2) <= 0:
        return False
    if name in ("any", "all"):
        return all(tensor.dtype == torch.bool for tensor in tensors)
    dtypes = [options.get("dtype") or tensor.dtype for tensor in tensors]
    counts = name == "sum" and not options.get("dtype")
    return counts or all(dtype.is_floating_point for dtype in dtypes)


def reduce_shards(
    name: str, tensors: Sequence[DTensor], options: Mapping[str, Any]
) -> list[Tensor]:
    """The reduction of each whole tensor, with the same bits on every rank."""
    groups: dict[Axes, list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault(split_axes(spec_of(tensor)), []).append(index)
    if any(groups):
        meet_for(name, spec_of(tensors[0]))
    results: dict[int, Tensor] = {}
    for axes, indices in groups.items():
        totals = _reduce_alike(name, [tensors[index] for index in indices], axes, options)
        results.update(zip(indices, totals.unbind(), strict=True))
    for index, tensor in enumerate(tensors):
        if name == "mean":
            results[index] = results[index] / tensor.numel()
        dtype = options.get("dtype") or tensor.dtype
        if dtype.is_floating_point and results[index].dtype != dtype:
            results[index] = results[index].to(dtype)
    return [results[index] for index in range(len(tensors))]


def _reduce_alike(
    name: str, tensors: Sequence[DTensor], axes: Axes, options: Mapping[str, Any]
) -> Tensor:
    combine, neutral = _REDUCTIONS[name]
    shards = [shard_of(tensor) for tensor in tensors]
    shards = [shard if shard.numel() else shard.new_full((1,), neutral) for shard in shards]
    dtype = options.get("dtype") or reduce(torch.promote_types, {shard.dtype for shard in shards})
    # A half-precision result is rounded once, at the end, as the unsharded one is.
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else None
    if name in _NORMS:
        order = options.get("ord", 2)
        parts = torch.ops.aten._foreach_norm(shards, order, wide)
        combine = partial(combine, ord=order)
    elif combine is torch.sum:
        parts = [shard.sum(dtype=wide) for shard in shards]
    else:
        parts = [combine(shard) for shard in shards]
    totals = torch.stack(parts)
    for axis in axes:
        # An all-reduce has no norm, and its maximum may lose a NaN.
        ranks = ranks_of(spec_of(tensors[0]))
        totals = combine(ranks.all_gather(totals.to(ranks.device), (axis,))(), dim=0)
    return totals.to(shards[0].device)
