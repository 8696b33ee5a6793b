"""Keeps chosen parameters' optimizer state in host memory between its updates."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.runtime.execution.offload import HostMemory

_HOST, _SPACE, _AWAY = "_shardplan_host", "_shardplan_parking_space", "_shardplan_is_parked"


def offload_state_of(parameter: Tensor, host: HostMemory) -> None:
    setattr(parameter, _HOST, host)


def offloads_state(parameter: Tensor) -> bool:
    return hasattr(parameter, _HOST)


def is_offloaded(state: Tensor) -> bool:
    return getattr(state, _AWAY, False)


@torch.no_grad()
def to_host(parameter: Tensor, state: Tensor) -> Tensor:
    """One of a parameter's state tensors, on the host if that is where it belongs."""
    host: HostMemory | None = getattr(parameter, _HOST, None)
    if host is None or is_offloaded(state) or state.shape != parameter.shape or not state.dim():
        return state
    shard, space = _shard(state), getattr(state, _SPACE, None)
    if space is None:
        space = host.borrow(shard.nbytes).view(shard.dtype).view(shard.shape)
    host.link.copy(space, shard)()
    if shard.is_cuda:
        torch.cuda.current_stream(shard.device).synchronize()  # The script may read it at once.
    return _moved(state, space, space)


@torch.no_grad()
def to_device(parameter: Tensor, state: Tensor) -> Tensor:
    if not is_offloaded(state):
        return state
    space = getattr(state, _SPACE)
    resident = torch.empty(space.shape, dtype=space.dtype, device=parameter.device)
    getattr(parameter, _HOST).link.copy(resident, space)()
    return _moved(state, resident, space)


def _moved(state: Tensor, data: Tensor, space: Tensor) -> Tensor:
    if isinstance(state, DTensor):
        state.to_local().data = data  # A new DTensor would move it to the mesh's device.
    else:
        state = data.view(data.shape)
    setattr(state, _SPACE, space)
    setattr(state, _AWAY, data is space)
    return state


def _shard(state: Tensor) -> Tensor:
    return state.to_local() if isinstance(state, DTensor) else state
