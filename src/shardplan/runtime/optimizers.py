"""Makes stock optimizers and `GradScaler` right on sharded parameters, or refuses them."""

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardplan.errors import InputError
from shardplan.torch_private import NON_FINITE_CHECK, handle_dtensor_op

_REPLACED = "_replaced_by_shardplan"
_WHOLE_TENSOR_OPTIMIZERS = {"Adafactor", "LBFGS", "SparseAdam"}
_meshes: WeakSet[DeviceMesh] = WeakSet()


def note_replacement(old: Tensor, new: Any) -> None:
    setattr(old, _REPLACED, True)
    if new is not None:
        _meshes.add(new.device_mesh)
    _install()


def check_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if any(_REPLACED in vars(parameter) for parameter in parameters):
        raise InputError(
            "This optimizer holds the weights from before shardplan.apply, which the model no "
            "longer uses. Build the optimizer after the call to apply."
        )
    kinds = _WHOLE_TENSOR_OPTIMIZERS & {kind.__name__ for kind in type(optimizer).__mro__}
    if kinds and any(map(_is_ours, parameters)):
        raise InputError(
            f"{min(kinds)} does not work on sharded parameters. Use an optimizer that updates each "
            "element by itself, such as AdamW or SGD."
        )


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(check_optimizer)
    handle_dtensor_op(NON_FINITE_CHECK, _check_on_all_ranks)


def _is_ours(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and tensor.device_mesh in _meshes


def _check_on_all_ranks(stock: Callable[[], None], *args: Any) -> None:
    """torch combines the overflow flag only over the axes that split the first gradient."""
    grads, found, inverse_scale = args
    if not any(map(_is_ours, grads)):
        return stock()
    shards = [grad.to_local().detach() if isinstance(grad, DTensor) else grad for grad in grads]
    NON_FINITE_CHECK(shards, found, inverse_scale)
    dist.all_reduce(found, dist.ReduceOp.MAX)
