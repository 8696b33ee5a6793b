"""Makes torch's `clip_grad_norm_` take its norm over all pipeline stages.

Each stage passes it only the gradients that it holds, and would clip by their norm alone.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from shardplan.compat.dtensor import intercept_clipping_norm
from shardplan.runtime.distributed.ranks import Ranks, all_gather_single
from shardplan.runtime.tensors.sharded_tensor import ShardedTensor, read_whole, replicated
from shardplan.runtime.tensors.shards import meet_all

_staged_models: WeakSet[Any] = WeakSet()


def clip_across_stages(model: nn.Module) -> None:
    _staged_models.add(model)
    _install()


@cache
def _install() -> None:
    intercept_clipping_norm(_total_norm)


def _total_norm(
    stock: Callable[..., Tensor],
    parameters: Sequence[Tensor],
    grads: Sequence[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    meshes = {each.device_mesh for each in parameters if isinstance(each, ShardedTensor)}
    # A stage that holds none of the clipped parameters passes nothing, and still has to take part.
    models = [
        model
        for model in _staged_models
        if hasattr(model, "_shardplan")
        and (not parameters or model._shardplan.ranks.device_mesh in meshes)
    ]
    if not models or _is_one_of_several(parameters, models):
        return stock(grads, norm_type, error_if_nonfinite, foreach)
    ranks: Ranks = models[0]._shardplan.ranks
    counted = _counted_here(grads, models, ranks)
    meet_all(ranks, "clip_grad_norm_", "clip_grad_norm_", [])
    own = stock(counted, norm_type, False, foreach)
    own = read_whole(own, "clip_grad_norm_") if isinstance(own, ShardedTensor) else own
    norms = torch.empty(ranks.pipeline_degree, dtype=torch.float32, device=ranks.device)
    all_gather_single(norms, own.to(norms).view(1), group=ranks.stage_group)
    return replicated(stock([norms], norm_type, error_if_nonfinite), ranks.device_mesh)


def _is_one_of_several(parameters: Sequence[Tensor], models: list[Any]) -> bool:
    """In a loop over `parameters()`, the stages' calls do not belong together."""
    if len(parameters) != 1:
        return False
    for model in models:
        owned = set(model.parameters())
        if parameters[0] in owned and any(p.requires_grad for p in owned - {parameters[0]}):
            return True
    return False


def _counted_here(grads: Sequence[Tensor], models: list[Any], ranks: Ranks) -> list[Tensor]:
    """What several stages hold is counted by the first: a tied weight, or a tensor of the script's
    own, which every rank has."""
    copies = {
        id(parameter.grad)
        for model in models
        for name, parameter in model.named_parameters()
        if model._shardplan.parameter_stages[name][0] != ranks.stage
    }
    if ranks.stage > 0:
        copies |= {id(grad) for grad in grads if not isinstance(grad, ShardedTensor)}
    return [grad for grad in grads if id(grad) not in copies]
