"""Small kernels that let a rank work on its own part of an op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def share_of_mean(
    source: Tensor, dims: Sequence[int], keepdim: bool, dtype: torch.dtype | None, count: int
) -> Tensor:
    """This rank's addend to a mean over `count` elements."""
    dtype = dtype or source.dtype
    total = source.sum(dims, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    return (total / count).to(dtype)


def attend_with_heads(
    query: Tensor, key: Tensor, value: Tensor, start: int, group: int, **options: Any
) -> Tensor:
    """Attention for the query heads from `start` on, given all key and value heads."""
    heads = torch.arange(start, start + query.shape[-3], device=query.device) // group
    key, value = key.index_select(-3, heads), value.index_select(-3, heads)
    return scaled_dot_product_attention(query, key, value, **options)


def index_each_row(source: Tensor, indices: Sequence[Tensor], trailing: int) -> Tensor:
    """`source[rows, *indices]`, where `rows` counts the rows and has `trailing` dims of size 1."""
    rows = torch.arange(source.shape[0], device=source.device)
    return source[rows.view(source.shape[0], *[1] * trailing), *indices]


def own_rows(source: Tensor) -> Tensor:
    """Marks a value that a script reads, so that it is priced as split by rows only."""
    return source.view_as(source)
