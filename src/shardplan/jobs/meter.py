"""Measures the most tensor bytes that are alive at once. It knows nothing of the estimator."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.tensor import DTensor

from shardplan.compat.torch_private import TorchDispatchMode, shard_of
from shardplan.runtime.optim.state_offload import is_offloaded
from shardplan.runtime.tensors.nf4 import Nf4Shard, stored_tensors


def peak_bytes(step_function: Callable[[], object], resident_tensors: Iterable[Tensor]) -> int:
    """The peak while `step_function` runs. `resident_tensors` exist before it, and count too.

    On a GPU this is the allocator's own peak. On a CPU, real or fake, it is the sum of the
    storages that ops return, so it leaves out scratch space inside a kernel.
    """
    resident = [part for tensor in resident_tensors for part in stored_tensors(local(tensor))]
    gc.collect()
    if device := next((tensor.device for tensor in resident if tensor.is_cuda), None):
        del resident
        torch.cuda.reset_peak_memory_stats(device)
        step_function()
        return torch.cuda.max_memory_allocated(device)
    with metering(resident) as meter:
        step_function()
    return meter.peak


@contextmanager
def metering(resident: list[Tensor]) -> Iterator["_Meter"]:
    """On a CPU, for a step that is not one function. It empties the list, to keep nothing alive."""
    meter = _Meter(on_fakes=any(t.untyped_storage().device.type == "meta" for t in resident))
    while resident:
        meter.count(resident.pop().untyped_storage())
    resize = UntypedStorage.resize_

    def watched_resize(storage: UntypedStorage, size: int) -> Any:
        result = resize(storage, size)
        meter.recount(storage)
        return result

    # Resizing a storage, as gathered weights are freed, is no op that a dispatch mode sees.
    with mock.patch.object(UntypedStorage, "resize_", watched_resize), meter:
        yield meter


def training_state(model: nn.Module, optimizer: Any) -> list[Tensor]:
    """The tensors that live from one step to the next."""
    gradients = [parameter.grad for parameter in model.parameters()]
    states = [value for state in optimizer.state.values() for value in state.values()]
    tensors = _tensors([*model.parameters(), *model.buffers(), *gradients, *states])
    return [tensor for tensor in tensors if not is_offloaded(tensor)]


def local(tensor: Tensor) -> Tensor:
    return shard_of(tensor).detach() if isinstance(tensor, DTensor) else tensor


class _Meter(TorchDispatchMode):
    def __init__(self, on_fakes: bool) -> None:
        super().__init__()
        self._device = "meta" if on_fakes else "cpu"
        self._sizes: dict[int, int] = {}
        self._live = self.peak = 0

    def count(self, storage: UntypedStorage) -> None:
        if id(storage) not in self._sizes and storage.device.type == self._device:
            self._sizes[id(storage)] = 0
            weakref.finalize(storage, self._forget, id(storage))
        self.recount(storage)

    def recount(self, storage: UntypedStorage) -> None:
        if id(storage) in self._sizes:
            growth = storage.nbytes() - self._sizes[id(storage)]
            self._sizes[id(storage)] += growth
            self._live += growth
            self.peak = max(self.peak, self._live)

    def _forget(self, key: int) -> None:
        size = self._sizes.pop(key)
        self._live -= size

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if any(issubclass(kind, DTensor | Nf4Shard) for kind in types):
            return NotImplemented  # The op comes back here with local tensors.
        result = op(*args, **(kwargs or {}))
        if made := _storages(result):
            given = {id(storage) for storage in _storages([args, [*(kwargs or {}).values()]])}
            for storage in made:
                # A view of memory that is not the device's, such as the offload file, adds nothing.
                self.recount(storage) if id(storage) in given else self.count(storage)
        return result


def _storages(value: Any) -> list[UntypedStorage]:
    return [t.untyped_storage() for t in _tensors(value) if t.layout is torch.strided]


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
