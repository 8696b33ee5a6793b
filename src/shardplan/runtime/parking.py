"""Keeps chosen parameters' optimizer state in host memory, under a stock optimizer.

Before the optimizer's own step, each such parameter is updated alone, with its state brought to
the device. Its gradient is then hidden until the step is over, so that it is not updated twice.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardplan.runtime.host import HostMemory

_HOST, _SPACE, _AWAY = "_shardplan_host", "_shardplan_parking_space", "_shardplan_is_parked"
_hidden: WeakKeyDictionary[Optimizer, list[tuple[Tensor, Tensor | None]]] = WeakKeyDictionary()


def offload_state_of(parameter: Tensor, host: HostMemory) -> None:
    setattr(parameter, _HOST, host)
    _install()


def is_parked(state: Tensor) -> bool:
    return getattr(state, _AWAY, False)


@torch.no_grad()
def park(parameter: Tensor, state: Tensor) -> None:
    """Move one of a parameter's state tensors to the host, if that is where it belongs."""
    host: HostMemory | None = getattr(parameter, _HOST, None)
    if host is None or is_parked(state) or state.shape != parameter.shape or not state.dim():
        return
    shard = _shard(state)
    if not hasattr(state, _SPACE):
        setattr(state, _SPACE, host.borrow(shard.nbytes).view(shard.dtype).view(shard.shape))
    host.link.copy(getattr(state, _SPACE), shard)()
    if shard.is_cuda:
        torch.cuda.current_stream(shard.device).synchronize()  # The script may read it at once.
    shard.data = getattr(state, _SPACE)
    setattr(state, _AWAY, True)


@torch.no_grad()
def _fetch(parameter: Tensor, state: Tensor) -> None:
    if is_parked(state):
        shard = _shard(state)
        resident = torch.empty(shard.shape, dtype=shard.dtype, device=parameter.device)
        getattr(parameter, _HOST).link.copy(resident, shard)()
        shard.data = resident
        setattr(state, _AWAY, False)


def _shard(state: Tensor) -> Tensor:
    return state.to_local() if isinstance(state, DTensor) else state


def _states(optimizer: Optimizer, parameter: Tensor) -> list[Tensor]:
    values = optimizer.state.get(parameter, {}).values()
    return [value for value in values if isinstance(value, Tensor)]


def _offloaded(optimizer: Optimizer) -> list[tuple[dict[str, Any], Tensor]]:
    groups = optimizer.param_groups
    return [(group, p) for group in groups for p in group["params"] if hasattr(p, _HOST)]


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not (offloaded := _offloaded(optimizer)):
        return
    step: Callable[..., Any] = inspect.unwrap(type(optimizer).step, stop=_has_no_hooks)
    # A stranger's optimizer may mix its parameters, and a closure would undo the hiding.
    if not step.__module__.startswith("torch.optim.") or any([*args[1:], *kwargs.values()]):
        for _, parameter in offloaded:
            for state in _states(optimizer, parameter):
                _fetch(parameter, state)
        return
    groups, hidden = optimizer.param_groups, _hidden.setdefault(optimizer, [])
    try:
        for group, parameter in offloaded:
            if parameter.grad is not None:
                optimizer.param_groups = [{**group, "params": [parameter]}]
                for state in _states(optimizer, parameter):
                    _fetch(parameter, state)
                step(optimizer)
                for state in _states(optimizer, parameter):
                    park(parameter, state)
                hidden.append((parameter, parameter.grad))
                parameter.grad = None
    finally:
        optimizer.param_groups = groups


def _has_no_hooks(step: Callable[..., Any]) -> bool:
    return not getattr(step, "hooked", False)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for parameter, gradient in _hidden.pop(optimizer, []):
        parameter.grad = gradient
    for _group, parameter in _offloaded(optimizer):
        for state in _states(optimizer, parameter):
            park(parameter, state)
