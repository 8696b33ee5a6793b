"""Keeps chosen parameters' optimizer state in host memory between its updates."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.runtime.host import HostMemory

_HOST, _SPACE, _AWAY = "_shardplan_host", "_shardplan_parking_space", "_shardplan_is_parked"


def offload_state_of(parameter: Tensor, host: HostMemory) -> None:
    setattr(parameter, _HOST, host)


def offloads_state(parameter: Tensor) -> bool:
    return hasattr(parameter, _HOST)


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
def fetch(parameter: Tensor, state: Tensor) -> None:
    if is_parked(state):
        shard = _shard(state)
        resident = torch.empty(shard.shape, dtype=shard.dtype, device=parameter.device)
        getattr(parameter, _HOST).link.copy(resident, shard)()
        shard.data = resident
        setattr(state, _AWAY, False)


def _shard(state: Tensor) -> Tensor:
    return state.to_local() if isinstance(state, DTensor) else state
