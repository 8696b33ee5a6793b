"""Keeps a copy on the device of each plain tensor that a model reads."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardplan.compat.torch_private import write_count
from shardplan.runtime.distributed.readback import checksums


class DeviceCopies:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies = WeakIdKeyDictionary()

    def on_device(self, tensor: Tensor) -> Tensor:
        """The tensor is copied again only after the script has written to it."""
        if tensor.device.type == self._device.type:
            return tensor
        state = _state_of(tensor)
        known, copy = self._copies.get(tensor, (None, None))
        if known != state:
            # A copy that is first made during evaluation must serve training too.
            with torch.inference_mode(False):
                copy = tensor.detach().to(self._device, non_blocking=tensor.is_cpu)
            self._copies[tensor] = state, copy
        return copy


def _state_of(tensor: Tensor) -> object:
    # A write through `.data` or NumPy is not counted, but the checksum shows it.
    writes = 0 if tensor.is_inference() else write_count(tensor)
    return writes, tensor.is_cpu and checksums({"": tensor})
