"""The matmuls of a mixture of experts, over one rank's rows and one rank's experts."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from shardplan.kernels.local import has_data


def part_of_grouped_mm(
    source: Tensor, weight: Tensor, ends: Tensor, first_row: int, first_group: int
) -> Tensor:
    """Each row times its group's matrix, or zeros where another rank holds that matrix.

    `ends` has the row at which each group ends, for all groups and counted over all rows.
    """
    is_fused = source.dtype == torch.bfloat16 and all(n % 8 == 0 for n in weight.shape[1:])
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
    result = grouped_mm(rotated, weight, offs=offsets).masked_fill(unused, 0)
    return result.index_select(0, (places - bounds[0]) % rows)


def _one_by_one(source: Tensor, weight: Tensor, bounds: Tensor) -> Tensor:
    first, *_, last = edges = bounds.tolist()
    groups = source[first:last].split([stop - start for start, stop in pairwise(edges)])
    products = [rows @ matrix for rows, matrix in zip(groups, weight.unbind(), strict=True)]
    return pad(torch.cat(products), (0, 0, first, source.shape[0] - last))
