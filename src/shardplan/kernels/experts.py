"""The matmuls of a mixture of experts, over one rank's rows and one rank's experts."""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm


def part_of_grouped_mm(
    source: Tensor, weight: Tensor, ends: Tensor, first_row: int, first_group: int
) -> Tensor:
    """Each row times its group's matrix, or zeros where another rank holds that matrix.

    `ends` has the row at which each group ends, for all groups and counted over all rows.
    """
    rows = source.shape[0]
    if rows == 0:
        return source @ weight[0]
    bounds = torch.cat([ends.new_zeros(1), ends])[first_group : first_group + len(weight) + 1]
    bounds = (bounds - first_row).clamp(0, rows)
    # The kernel's first group begins at row 0. Rotating by index spares the host a wait.
    places = torch.arange(rows, device=source.device)
    unused = (places >= bounds[-1] - bounds[0]).unsqueeze(1)
    # It leaves the rows after the last group uninitialised, in its result and in the gradient.
    rotated = source.index_select(0, (places + bounds[0]) % rows).masked_fill_(unused, 0)
    result = grouped_mm(rotated, weight, offs=bounds[1:] - bounds[0]).masked_fill(unused, 0)
    return result.index_select(0, (places - bounds[0]) % rows)
