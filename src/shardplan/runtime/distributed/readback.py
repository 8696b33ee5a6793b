"""Reads a little of several tensors on the host, with at most one wait for the device."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from shardplan.compat.storage import as_bytes

_SAMPLED = 4096


def sample_of(tensor: Tensor) -> Tensor:
    """A few thousand elements, which is enough to tell two batches apart."""
    return tensor.detach().flatten()[:: 1 + tensor.numel() // _SAMPLED]


def read_together(tensors: Mapping[str, Tensor]) -> dict[str, bytes]:
    """Each tensor's bytes. Those that are on a device come over in one transfer."""
    flat = {name: as_bytes(tensor.flatten().clone()) for name, tensor in tensors.items()}
    on_device = {name: tensor for name, tensor in flat.items() if tensor.device.type != "cpu"}
    if on_device:
        joined = torch.cat(list(on_device.values())).cpu()
        parts = joined.split([len(tensor) for tensor in on_device.values()])
        flat.update(zip(on_device, parts, strict=True))
    return {name: tensor.numpy().tobytes() for name, tensor in flat.items()}


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    samples = read_together({name: sample_of(tensor) for name, tensor in tensors.items()})
    return {name: zlib.crc32(sample) for name, sample in samples.items()}
