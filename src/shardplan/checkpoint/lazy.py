"""A tensor whose values stay in their files until a part of it is asked for."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

Part = tuple[slice, ...]
"""One slice for each dim, each with a start and a stop."""


def whole_part(shape: Sequence[int]) -> Part:
    return tuple(slice(0, size) for size in shape)


def part_shape(part: Part) -> list[int]:
    return [span.stop - span.start for span in part]


def with_span(part: Part, dim: int, start: int, stop: int) -> Part:
    return (*part[:dim], slice(start, stop), *part[dim + 1 :])


class LazyTensor(ABC):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @abstractmethod
    def read_into(self, target: Tensor, part: Part) -> None:
        """Copy `part` to `target`, which has that part's shape, and any dtype and device."""

    def read(self, part: Part | None = None) -> Tensor:
        if part is None:
            part = whole_part(self.shape)
        tensor = torch.empty(part_shape(part), dtype=self.dtype, device="cpu")
        self.read_into(tensor, part)
        return tensor


class InMemory(LazyTensor):
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.shape, self.dtype = tensor, tuple(tensor.shape), tensor.dtype

    def read_into(self, target: Tensor, part: Part) -> None:
        target.copy_(self._tensor[part])
