"""Matmuls in which each group of rows has its own matrix."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from shardplan.sharding.kernels.local import has_data

_LIBRARY = torch.library.Library("shardplan", "FRAGMENT")
_LIBRARY.define("grouped_product(Tensor left, Tensor right, Tensor counts) -> Tensor")


def grouped_product(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    """Runs of `counts` rows, each times its own matrix in `right`. If `right` is one matrix, the
    runs cut the summed dim, and each gives a matrix. It has no backward.

    It is an op of its own so that it can be priced and metered without the counts' values.
    """
    return torch.ops.shardplan.grouped_product(left, right, counts)


@torch.library.register_fake("shardplan::grouped_product", lib=_LIBRARY)
def _empty_product(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    groups = counts.shape if right.dim() == 2 else ()
    return left.new_empty((*groups, left.shape[0], right.shape[-1]))


@torch.library.impl("shardplan::grouped_product", "CompositeExplicitAutograd", lib=_LIBRARY)
def _product(left: Tensor, right: Tensor, counts: Tensor) -> Tensor:
    widths = right.shape[1:] if right.dim() == 3 else (left.shape[0], right.shape[1])
    if _is_fusable(left, widths) and left.numel() and not (left.data_ptr() | right.data_ptr()) % 16:
        result = grouped_mm(left, right, offs=counts.cumsum(0, dtype=torch.int32))
        return result if right.dim() == 3 else _zero_empty_groups(result, counts)
    result, lengths = _empty_product(left, right, counts), counts.tolist()
    if right.dim() == 3:
        groups = left.split(lengths), right.unbind(), result.split(lengths)
    else:
        groups = left.split(lengths, 1), right.split(lengths), result.unbind()
    for rows, matrix, target in zip(*groups, strict=True):
        torch.mm(rows, matrix, out=target)
    return result


def _zero_empty_groups(matrices: Tensor, counts: Tensor) -> Tensor:
    """On Blackwell the kernel leaves their matrices unwritten (pytorch/pytorch#172439)."""
    return matrices.masked_fill_((counts == 0).view(-1, 1, 1), 0)


class _NoGradientIfUnused(torch.autograd.Function):
    """Passes the groups' matrices on, and mends the gradient that the grouped kernel gives them."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(counts)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _zero_empty_groups(grad, *ctx.saved_tensors), None


def _is_fusable(source: Tensor, widths: Sequence[int]) -> bool:
    return source.dtype == torch.bfloat16 and all(width % 8 == 0 for width in widths)


def part_of_grouped_mm(
    source: Tensor, weight: Tensor, ends: Tensor, first_row: int, first_group: int
) -> Tensor:
    """Each row times its group's matrix, or zeros where another rank holds that matrix.

    `ends` has the row at which each group ends, for all groups and counted over all rows.
    """
    is_fused = _is_fusable(source, weight.shape[1:])
    if not (is_fused or has_data(source)) or source.shape[0] == 0:
        # The same shapes, arithmetic and saved tensors as any grouping has.
        return source @ weight[0]
    bounds = torch.cat([ends.new_zeros(1), ends])[first_group : first_group + weight.shape[0] + 1]
    bounds = (bounds - first_row).clamp(0, source.shape[0])
    return (_fused if is_fused else _one_by_one)(source, weight, bounds)


def _fused(source: Tensor, weight: Tensor, bounds: Tensor) -> Tensor:
    rows = source.shape[0]
    # The kernel's first group begins at row 0. Rotating by index spares the host a wait.
    places = torch.arange(rows, device=source.device)
    unused = (places >= bounds[-1] - bounds[0]).unsqueeze(1)
    # It leaves the rows after the last group uninitialised, in its result and in the gradient.
    rotated = source.index_select(0, (places + bounds[0]) % rows).masked_fill_(unused, 0)
    offsets = (bounds[1:] - bounds[0]).int()
    weight = _NoGradientIfUnused.apply(weight, bounds.diff())
    result = grouped_mm(rotated, weight, offs=offsets).masked_fill(unused, 0)
    return result.index_select(0, (places - bounds[0]) % rows)


def _one_by_one(source: Tensor, weight: Tensor, bounds: Tensor) -> Tensor:
    first, *_, last = edges = bounds.tolist()
    groups = source[first:last].split([stop - start for start, stop in pairwise(edges)])
    products = [rows @ matrix for rows, matrix in zip(groups, weight.unbind(), strict=True)]
    return pad(torch.cat(products), (0, 0, first, source.shape[0] - last))
