"""Walks and sorts the tensors among an op's arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.compat import dtensor as compat
from shardplan.compat.dtensor import Spec, spec_of
from shardplan.runtime.tensors.sharded_tensor import (
    ShardedTensor,
)
from shardplan.runtime.tensors.shards import (
    split_axes,
)

Args = Sequence[Any]
Kwargs = dict[str, Any]


def operands_of(args: Args, kwargs: Kwargs) -> list[Tensor]:
    return flattened([*args, *kwargs.values()])


def written_by(op: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    return flattened(compat.written_arguments(op, args, kwargs))


def flattened(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] if isinstance(value, Tensor) else []
    tensors = []
    for item in value:
        if isinstance(item, Tensor):
            tensors.append(item)
        elif isinstance(item, list | tuple):
            tensors += flattened(item)
    return tensors


def mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([mapped(function, item) for item in value])
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    return value


def first_spec(operands: list[Tensor]) -> Spec:
    return next(spec_of(tensor) for tensor in operands if isinstance(tensor, ShardedTensor))


def lies_as(tensor: Tensor, spec: Spec) -> bool:
    if type(tensor) is not ShardedTensor:
        return False
    own = spec_of(tensor)
    return own is spec or (own.shape == spec.shape and own.placements == spec.placements)


def is_ours(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardedTensor)


def is_replicated(tensor: Tensor) -> bool:
    return type(tensor) is ShardedTensor and not split_axes(spec_of(tensor))


def is_plain(tensor: Tensor) -> bool:
    return not isinstance(tensor, DTensor)


def gives_plain_result(operands: list[Tensor]) -> bool:
    """A plain scalar counts as a Python number, as an optimizer's step count must, unless it takes
    part in autograd, as a loss does."""
    plain = [tensor for tensor in operands if not isinstance(tensor, DTensor)]
    if not plain:
        return False
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
    return is_recorded or compat.is_in_backward() or any(tensor.dim() for tensor in plain)
