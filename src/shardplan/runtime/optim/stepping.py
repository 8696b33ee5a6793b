"""Updates some parameters one at a time, just before a stock optimizer's own step.

Those are the ones whose state waits on the host, and all under an optimizer that needs whole
tensors. Their gradients are then hidden until the step is over, so that none is updated twice.
"""

import inspect
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, optim

from shardplan.compat.dtensor import spec_of
from shardplan.compat.torch_private import muon_direction, shard_of
from shardplan.runtime.optim.state_offload import offloads_state, to_device, to_host
from shardplan.runtime.tensors.sharded_tensor import ShardedTensor
from shardplan.runtime.tensors.shards import gather_whole, own_part

NEED_WHOLE_TENSORS = optim.Adafactor, optim.Rprop
_hidden: WeakKeyDictionary[optim.Optimizer, list[tuple[Tensor, Tensor]]] = WeakKeyDictionary()


def before_step(
    optimizer: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    groups, needs_whole = optimizer.param_groups, isinstance(optimizer, NEED_WHOLE_TENSORS)
    update = _update_whole if needs_whole else _update
    if isinstance(optimizer, optim.Muon):
        needs_whole, update = True, _update_with_muon
    alone = [
        (group, parameter)
        for group in groups
        for parameter in group["params"]
        if offloads_state(parameter) or (needs_whole and isinstance(parameter, ShardedTensor))
    ]
    if not alone:
        return None
    step = inspect.unwrap(type(optimizer).step, stop=lambda f: not getattr(f, "hooked", False))
    if not step.__module__.startswith("torch.optim"):
        # A stranger's optimizer may mix its parameters, so it gets all of its state at once.
        for _, parameter in alone:
            _move_state(to_device, optimizer, parameter)
        return None
    with torch.enable_grad():
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        loss = closure() if closure else None
    hidden = _hidden[optimizer] = []
    try:
        for group, parameter in alone:
            if parameter.grad is not None:
                _move_state(to_device, optimizer, parameter)
                update(optimizer, step, group, parameter)
                _move_state(to_host, optimizer, parameter)
                hidden.append((parameter, parameter.grad))
                parameter.grad = None
    finally:
        optimizer.param_groups = groups
    return args[:1], {"closure": lambda: loss} if closure else {}


def after_step(optimizer: optim.Optimizer, *_: Any) -> None:
    for parameter, gradient in _hidden.pop(optimizer, []):
        parameter.grad = gradient
    for group in optimizer.param_groups:
        for parameter in filter(offloads_state, group["params"]):
            _move_state(to_host, optimizer, parameter)


def _update(optimizer: optim.Optimizer, step: Any, group: dict[str, Any], parameter: Any) -> None:
    optimizer.param_groups = [{**group, "params": [parameter]}]
    step(optimizer)


@torch.no_grad()
def _update_whole(
    optimizer: optim.Optimizer, step: Any, group: dict[str, Any], parameter: Any
) -> None:
    """Every rank updates a gathered copy, with state that is whole too, and keeps its shard."""
    spec = spec_of(parameter)
    whole = gather_whole(shard_of(parameter), spec).clone()
    whole.grad = gather_whole(shard_of(parameter.grad), spec)
    optimizer.state[whole] = optimizer.state[parameter]
    _update(optimizer, step, group, whole)
    del optimizer.state[whole]
    shard_of(parameter).copy_(own_part(whole, spec))


@torch.no_grad()
def _update_with_muon(
    optimizer: optim.Optimizer, step: Any, group: dict[str, Any], parameter: Any
) -> None:
    """The momentum stays sharded. Only the update is gathered, in the bf16 that Muon uses."""
    if not isinstance(parameter, ShardedTensor):
        _update(optimizer, step, group, parameter)
        return
    state, spec, beta = optimizer.state[parameter], spec_of(parameter), group["momentum"]
    if "momentum_buffer" not in state:
        state["momentum_buffer"] = torch.zeros_like(parameter.grad)  # type: ignore[arg-type]
    gradient = shard_of(parameter.grad)
    momentum = shard_of(state["momentum_buffer"]).lerp_(gradient, 1 - beta)
    update = gradient.lerp(momentum, beta) if group["nesterov"] else momentum
    update = gather_whole(update.to(torch.bfloat16, copy=True), spec)
    update, rate = muon_direction(update, group)
    shard = shard_of(parameter).mul_(1 - group["lr"] * group["weight_decay"])
    shard.add_(own_part(update, spec), alpha=-rate)


def _move_state(
    move: Callable[[Tensor, Tensor], Tensor], optimizer: optim.Optimizer, parameter: Tensor
) -> None:
    states = optimizer.state.get(parameter, {})
    for key in states:
        if isinstance(states[key], Tensor):
            states[key] = move(parameter, states[key])
