"""Makes stock optimizers and `GradScaler` right on sharded parameters, or refuses them."""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardplan.errors import InputError
from shardplan.runtime.stepping import after_step, before_step
from shardplan.torch_private import (
    FUSED_SGD,
    NON_FINITE_CHECK,
    convert_adam_operands,
    handle_dtensor_op,
    shard_of,
)

_REPLACED = "_replaced_by_shardplan"
_SHARDED = "_sharded_by_shardplan"
_UNSUPPORTED = torch.optim.LBFGS, torch.optim.SparseAdam
_meshes: WeakSet[DeviceMesh] = WeakSet()


def note_replacement(old: Tensor, new: Any = None) -> None:
    setattr(old, _REPLACED, True)
    if new is not None:
        setattr(new, _SHARDED, True)
        _meshes.add(new.device_mesh)
    _install()


def check_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if any(_REPLACED in vars(parameter) for parameter in parameters):
        raise InputError(
            "This optimizer holds the weights from before shardplan.apply, which the model no "
            "longer uses. Build the optimizer after the call to apply."
        )
    if isinstance(optimizer, _UNSUPPORTED) and any(map(_is_ours, parameters)):
        raise InputError(
            f"{type(optimizer).__name__} does not work on sharded parameters. Use "
            "another optimizer, such as AdamW."
        )


def _step_on_shards(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Adam updates each element by itself, and DTensor's dispatch would cost more than that."""
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if is_adam and any(_SHARDED in vars(p) for g in optimizer.param_groups for p in g["params"]):
        convert_adam_operands(optimizer, _shards_if_alike)


def _shards_if_alike(operands: Sequence[list[Tensor]]) -> None:
    """A gradient that the script made itself may lie otherwise than its parameter."""
    parameters, gradients, *_ = operands
    layouts = ([getattr(t, "placements", None) for t in each] for each in (parameters, gradients))
    for tensors in operands if operator.eq(*layouts) else ():
        tensors[:] = (shard_of(each) if isinstance(each, DTensor) else each for each in tensors)


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(check_optimizer)
    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
    register_optimizer_step_pre_hook(_step_on_shards)
    handle_dtensor_op(NON_FINITE_CHECK, _check_on_all_ranks)
    handle_dtensor_op(torch.ops.aten.linalg_vector_norm.default, _norm_of_norms)
    for op in FUSED_SGD:
        handle_dtensor_op(op, partial(_on_shards, op))


def _is_ours(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and tensor.device_mesh in _meshes


def _shard(tensor: Tensor) -> Tensor:
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


def _on_shards(op: Any, _: object, *lists: list[Tensor], **options: Any) -> None:
    """For an update of each element by itself, for which DTensor has no rule."""
    op(*([_shard(tensor) for tensor in each] for each in lists), **options)


def _norm_of_norms(stock: Callable[[], Any], norms: Any, *_: Any, **__: Any) -> Any:
    """Stock clipping returns a norm that is still partial, and `item()` reads this rank's part."""
    total = stock()
    if _is_ours(norms) and any(placement.is_partial() for placement in norms.placements):
        return total.redistribute(placements=[Replicate()] * total.device_mesh.ndim)
    return total


def _check_on_all_ranks(stock: Callable[[], None], *args: Any) -> None:
    """torch combines the overflow flag only over the axes that split the first gradient."""
    grads, found, inverse_scale = args
    if not any(map(_is_ours, grads)):
        return stock()
    NON_FINITE_CHECK(list(map(_shard, grads)), found, inverse_scale)
    dist.all_reduce(found, dist.ReduceOp.MAX)
