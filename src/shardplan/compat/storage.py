"""A tensor's memory as bytes."""

import torch
from torch import Tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor."""
    flat = tensor.view(-1)
    if flat.numel() <= 1:
        # Such a tensor counts as contiguous whatever its stride, but `view` wants a stride of 1.
        flat = flat.as_strided(flat.shape, (1,))
    return flat.view(torch.uint8)
