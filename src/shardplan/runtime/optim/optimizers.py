"""Makes stock optimizers right on sharded parameters, or refuses them."""

import operator
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardplan.compat.torch_private import convert_adam_operands, shard_of
from shardplan.errors import InputError
from shardplan.runtime.optim.stepping import NEED_WHOLE_TENSORS, after_step, before_step
from shardplan.runtime.tensors.sharded_tensor import ShardedTensor, laid_out_like

_REPLACED = "_replaced_by_shardplan"
_SEEN = "_state_seen_by_shardplan"
_UNSUPPORTED = torch.optim.LBFGS, torch.optim.SparseAdam


def note_replacement(old: Tensor) -> None:
    """The model no longer uses this parameter."""
    setattr(old, _REPLACED, True)
    _install()


def check_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if any(_REPLACED in vars(parameter) for parameter in parameters):
        raise InputError(
            "This optimizer holds the weights from before shardplan.apply, which the model no "
            "longer uses. Build the optimizer after the call to apply."
        )
    if isinstance(optimizer, _UNSUPPORTED) and _has_sharded_parameters(optimizer):
        raise InputError(
            f"{type(optimizer).__name__} does not work on sharded parameters. Use "
            "another optimizer, such as AdamW."
        )


def _has_sharded_parameters(optimizer: torch.optim.Optimizer) -> bool:
    groups = optimizer.param_groups
    return any(isinstance(p, ShardedTensor) for group in groups for p in group["params"])


def _shard_loaded_state(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """`torch.save` writes an optimizer's state whole, and `load_state_dict` leaves it so."""
    # Loading replaces the `state` object, so each is looked at once.
    if vars(optimizer).get(_SEEN) is optimizer.state or isinstance(optimizer, NEED_WHOLE_TENSORS):
        return
    if _has_sharded_parameters(optimizer):
        setattr(optimizer, _SEEN, optimizer.state)
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, ShardedTensor):
            for key, value in state.items():
                if type(value) in (Tensor, DTensor) and _is_one_for_each_element(value, parameter):
                    state[key] = laid_out_like(parameter, value, f"optimizer state {key}")


def _is_one_for_each_element(value: Tensor, parameter: Tensor) -> bool:
    if not value.dim() or value.shape != parameter.shape:
        return False
    return (value.dtype, value.device) == (parameter.dtype, parameter.device)


def _step_on_shards(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Adam updates each element by itself, and the dispatch would cost more than that."""
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if is_adam and _has_sharded_parameters(optimizer):
        convert_adam_operands(optimizer, _shards_if_alike)


def _shards_if_alike(operands: Sequence[list[Tensor]]) -> None:
    """torch's own code can give a parameter a gradient that lies otherwise."""
    parameters, gradients, *_ = operands
    layouts = ([getattr(t, "placements", None) for t in each] for each in (parameters, gradients))
    if operator.eq(*layouts):
        for tensors in operands:
            tensors[:] = [shard_of(t) if type(t) is ShardedTensor else t for t in tensors]


@cache
def _install() -> None:
    # The hooks see every optimizer of the process, and a compiled step must not trace them.
    for hook in (check_optimizer, _shard_loaded_state, before_step, _step_on_shards):
        register_optimizer_step_pre_hook(torch.compiler.disable(hook))
    register_optimizer_step_post_hook(torch.compiler.disable(after_step))
