"""Turns a model's parameters into DTensors in their stored layouts."""

from collections.abc import Mapping
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardplan.errors import InputError
from shardplan.runtime.ranks import Ranks
from shardplan.spmd.layout import Axes
from shardplan.trace.stand_ins import stored_dtype

Stored = Mapping[str, tuple[Axes, ...]]
Places = list[tuple[nn.Module, str]]
_REPLACED = "_replaced_by_shardplan"


def materialize(model: nn.Module, stored: Stored, ranks: Ranks, precision: str) -> None:
    """Every rank starts from rank 0's weights and buffers, and keeps its own shards."""
    for name, places in owners(model).items():
        whole = _from_first_rank(getattr(*places[0]).detach(), ranks)
        shard = whole[shard_slices(whole.shape, stored[name], ranks)]
        dtype = stored_dtype(whole.dtype, precision)
        shard = shard.to(dtype, copy=True, memory_format=torch.contiguous_format)
        replace_parameter(places, shard, stored[name], ranks)
    for buffer in model.buffers():
        buffer.data = _from_first_rank(buffer, ranks)


def shard_slices(shape: torch.Size, stored: tuple[Axes, ...], ranks: Ranks) -> tuple[slice, ...]:
    bounds = (ranks.position.bounds(size, axes) for size, axes in zip(shape, stored, strict=True))
    return tuple(slice(start, start + length) for start, length in bounds)


def owners(model: nn.Module) -> dict[str, Places]:
    """Per parameter, every attribute that holds it. A tied one has several."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    places: dict[str, Places] = {name: [] for name in names.values()}
    for module in model.modules():
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places[names[id(parameter)]].append((module, attribute))
    return places


def replace_parameter(
    places: Places, shard: Tensor, stored: tuple[Axes, ...], ranks: Ranks
) -> None:
    parameter = getattr(*places[0])
    placements: list[Placement] = [Replicate()] * len(ranks.mesh)
    for dim, axes in enumerate(stored):
        for axis in axes:
            placements[axis] = Shard(dim)
    stride = torch.empty(parameter.shape, device="meta").stride()
    tensor = DTensor.from_local(
        shard, ranks.device_mesh, placements, shape=parameter.shape, stride=stride
    )
    replacement = nn.Parameter(tensor, parameter.requires_grad)
    vars(replacement).update(vars(parameter))
    for module, attribute in places:
        setattr(module, attribute, replacement)
    setattr(parameter, _REPLACED, True)
    _watch_optimizers()


@cache
def _watch_optimizers() -> None:
    def refuse_if_early(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if any(_REPLACED in vars(p) for group in optimizer.param_groups for p in group["params"]):
            raise InputError(
                "This optimizer holds the weights from before shardplan.apply, which the model no "
                "longer uses. Build the optimizer after the call to apply."
            )

    register_optimizer_step_pre_hook(refuse_if_early)


def _from_first_rank(tensor: Tensor, ranks: Ranks) -> Tensor:
    tensor = tensor.to(ranks.device).contiguous()
    if ranks.world_size > 1 and tensor.numel():
        dist.broadcast(tensor.view(-1).view(torch.uint8), src=0)
    return tensor
