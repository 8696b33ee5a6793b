"""Views of `ShardedTensor`s. One of a split tensor is put off until it is read or written."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from shardplan.compat import dtensor as compat
from shardplan.compat.dtensor import Spec, new_spec, spec_of, wrap
from shardplan.compat.torch_private import shard_of
from shardplan.errors import InputError
from shardplan.runtime.tensors.nf4 import Nf4Shard
from shardplan.runtime.tensors.operands import Args, Kwargs, mapped, operands_of
from shardplan.runtime.tensors.sharded_tensor import (
    ShardedTensor,
    ShardedView,
    base_of,
    is_split,
    replicated,
)
from shardplan.runtime.tensors.shards import (
    note_view,
)


def view(op: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, rest = args[0], args[1:]
    # A view is an inference tensor only if its base is.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if compat.op_name(op) in ("detach", "alias") and type(tensor) is ShardedTensor:
            return _alias(tensor)
        if not is_split(tensor) and not isinstance(shard_of(tensor), Nf4Shard):
            views = op(shard_of(tensor).detach(), *rest, **kwargs)
            return mapped(partial(_replicated_view, spec_of(tensor)), views)
        look = tensor.look if isinstance(tensor, ShardedView) else torch.detach
        base = _alias(base_of(tensor))
        outline = op(
            look(torch.empty(base.shape, dtype=base.dtype, device="meta")), *rest, **kwargs
        )
        if isinstance(outline, Tensor):
            return _lazy_view(base, outline, lambda whole: op(look(whole), *rest, **kwargs))

        def piece(index: int) -> Callable[[Tensor], Tensor]:
            return lambda whole: op(look(whole), *rest, **kwargs)[index]

        return [_lazy_view(base, each, piece(index)) for index, each in enumerate(outline)]


def _alias(tensor: ShardedTensor) -> ShardedTensor:
    return wrap(ShardedTensor, shard_of(tensor).detach(), spec_of(tensor))


def _replicated_view(base: Spec, local: Tensor) -> ShardedTensor:
    result = replicated(local, base.mesh)
    note_view(spec_of(result), base)
    return result


def _lazy_view(base: ShardedTensor, outline: Tensor, look: Callable[[Tensor], Tensor]) -> Tensor:
    """`outline` is the view on the meta device."""
    is_same = (outline.shape, outline.stride()) == (base.shape, base.stride())
    if is_same and outline.dtype == base.dtype and not (outline.is_conj() or outline.is_neg()):
        return _alias(base)
    mesh, nothing = base.device_mesh, shard_of(base).new_empty(0, dtype=outline.dtype)
    lazy = wrap(ShardedView, nothing, new_spec(mesh, [Replicate()] * mesh.ndim, outline))
    lazy.base, lazy.look = base, look
    return lazy


def reshape_in_place(op: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if compat.op_name(op) == "detach_":
        return tensor
    if is_split(tensor) or len(operands_of(args, kwargs)) > 1:
        raise InputError(
            f"{compat.op_name(op)}() would change the shape or the memory of a sharded tensor. Use "
            "the form that returns a new tensor, or copy_() to set its values."
        )
    shard = op(shard_of(tensor), *args[1:], **kwargs)
    compat.follow_reshape(tensor, spec_of(replicated(shard, tensor.device_mesh)), op, args, kwargs)
    return tensor
