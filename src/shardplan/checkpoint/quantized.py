"""Dequantises fp8 and MXFP4 releases as they are read. Training then goes on in full precision."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.checkpoint.lazy import LazyTensor, Part, whole_part, with_span
from shardplan.checkpoint.rearranging import permuted, reshaped
from shardplan.errors import InputError
from shardplan.hf.quantization_config import ADVICE

_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_USUAL_BLOCK = 128, 128
_CHUNK_ELEMENTS = 2**20
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""The magnitudes of a 4-bit float. Its highest bit is the sign."""
_E8M0_BIAS = 127
_ACTIVATION_SCALES = (".activation_scale", ".input_scale", ".input_scale_ub")


def dequantized(
    stored: Mapping[str, LazyTensor], quantization: Mapping[str, Any] | None
) -> dict[str, LazyTensor]:
    """The tensors with each quantised one and its scales in the place of the weight they encode."""
    quantization = quantization or {}
    block = _declared_block(quantization)
    tensors = dict(stored)
    for name, tensor in stored.items():
        stem = name.removesuffix("blocks")
        if stem != name and tensor.dtype == torch.uint8 and f"{stem}scales" in stored:
            del tensors[name]
            tensors[stem[:-1]] = _mxfp4(name, tensor, tensors.pop(f"{stem}scales"))
            continue
        if tensor.dtype == torch.int8 and quantization.get("quant_method") == "fp8":
            # Some fp8 releases pack their experts two 4-bit floats to a byte.
            tensor = _Fp4(reshaped(tensor, [*tensor.shape, 1]))
        elif tensor.dtype not in _FP8 or "scale" in name.rpartition(".")[2]:
            continue
        scales = tensors.pop(_scales_name(name, stored))
        tensors[name] = _Scaled(tensor, scales, _blocks(name, tensor, scales, block))
        for suffix in _ACTIVATION_SCALES:
            tensors.pop(name.removesuffix(".weight") + suffix, None)
    return tensors


def _declared_block(quantization: Mapping[str, Any]) -> Sequence[int]:
    for group in (quantization.get("config_groups") or {}).values():
        if block := (group.get("weights") or {}).get("block_structure"):
            return block
    return quantization.get("weight_block_size") or _USUAL_BLOCK


def _scales_name(name: str, stored: Mapping[str, LazyTensor]) -> str:
    # Whatever they are called, the values are multiplied by them.
    spellings = f"{name}_scale_inv", f"{name}_scale", f"{name.removesuffix('.weight')}.scale"
    for spelling in spellings:
        if spelling in stored:
            return spelling
    raise InputError(
        f"The weights hold {name} in fp8, but not its scales ({spellings[0]}). Download them "
        "again, or use the model's unquantised release."
    )


def _blocks(
    name: str, values: LazyTensor, scales: LazyTensor, declared: Sequence[int]
) -> list[int]:
    """For each dim, how many values share a scale. The last block of a dim may be cut short."""
    rank = len(values.shape)
    grid = [*scales.shape, *[1] * (rank - len(scales.shape))]
    blocks = [*[1] * (rank - len(declared)), *declared][-rank:]
    if [math.ceil(size / block) for size, block in zip(values.shape, blocks, strict=True)] == grid:
        return blocks
    # One scale for the tensor or for each channel, or blocks of a size that was not declared.
    if len(grid) == rank and not any(s % n for s, n in zip(values.shape, grid, strict=True)):
        return [size // count for size, count in zip(values.shape, grid, strict=True)]
    raise InputError(
        f"{name} has shape {list(values.shape)}, which its scales of shape {list(scales.shape)} do "
        f"not cover in blocks of {list(declared)}. Check weight_block_size in its config.json."
    )


def _mxfp4(name: str, blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """`blocks` is [experts, out, groups, bytes], and the model's weight [experts, in, out]."""
    if len(blocks.shape) != 4 or blocks.shape[:-1] != scales.shape:
        raise InputError(f"{name} and its scales are not laid out as MXFP4 experts. {ADVICE}")
    return permuted(_Scaled(_Fp4(blocks), scales, [1, 1, 2 * blocks.shape[-1]]), [0, 2, 1])


class _Fp4(LazyTensor):
    """Groups of bytes in the last two dims, as one dim of floats. The low half of a byte leads."""

    def __init__(self, packed: LazyTensor) -> None:
        self._packed, self._group = packed, 2 * packed.shape[-1]
        self.shape, self.dtype = (*packed.shape[:-2], packed.shape[-2] * self._group), torch.float32

    def read_into(self, target: Tensor, part: Part) -> None:
        first, last = part[-1].start // self._group, math.ceil(part[-1].stop / self._group)
        packed = self._packed.read((*part[:-1], slice(first, last), slice(0, self._group // 2)))
        packed = packed.view(torch.uint8)
        codes = torch.stack([packed & 0x0F, packed >> 4], -1).flatten(-3)
        magnitudes = torch.tensor(_E2M1, dtype=torch.float32, device="cpu")
        values = torch.cat([magnitudes, -magnitudes])[codes.int()]
        target.copy_(values.narrow(-1, part[-1].start - first * self._group, target.shape[-1]))


class _Scaled(LazyTensor):
    def __init__(self, values: LazyTensor, scales: LazyTensor, blocks: list[int]) -> None:
        self._values, self._scales, self._blocks = values, scales, blocks
        self.shape, self.dtype = values.shape, torch.float32

    def read_into(self, target: Tensor, part: Part) -> None:
        if not target.numel():
            return
        rows = max(_CHUNK_ELEMENTS // target[0].numel(), 1)
        for index, piece in enumerate(target.split(rows)):
            start = part[0].start + index * rows
            chunk = with_span(part, 0, start, start + len(piece))
            piece.copy_(self._values.read(chunk).float() * self._scales_of(chunk))

    def _scales_of(self, part: Part) -> Tensor:
        """A scale for each value of the part."""
        owners = [
            torch.arange(span.start, span.stop, device="cpu") // block
            for span, block in zip(part, self._blocks, strict=True)
        ]
        grid = whole_part(self._scales.shape)
        if grid:
            grid = with_span(grid, 0, int(owners[0][0]), int(owners[0][-1]) + 1)
            owners[0] = owners[0] - grid[0].start
        stored = self._scales.read(grid)
        if stored.dtype == torch.uint8:
            scales = torch.exp2(stored.float() - _E8M0_BIAS)
        else:
            scales = stored.float()
        scales = scales.view([*scales.shape, *[1] * (len(part) - scales.dim())])
        for dim, indices in enumerate(owners):
            scales = scales.index_select(dim, indices)
        return scales
