"""A shard of a frozen weight in QLoRA's 4-bit NormalFloat (Dettmers et al., 2023).

torchao quantises the whole weight, so that its values do not depend on how it is sharded. Each
rank then keeps the codes and scales of the blocks that its own part touches.
"""

import math
from typing import Any

import torch
from torch import Tensor

from shardplan.compat import torch_private, torchao
from shardplan.errors import InputError
from shardplan.program.weight_formats import NF4_BLOCK
from shardplan.trace.trees import map_tree

_SCALES_IN_A_BLOCK = 256
"""Scales are quantised too, in blocks of their own."""
_LEAST_AT_ONCE = 2**14
"""Elements. Dequantising takes scratch space, so a larger weight goes in up to eight parts."""
_BLOCKS_AT_ONCE = 2**14


class Nf4Shard(Tensor):
    """It reads as the dequantised tensor, and cannot be written to."""

    codes: Tensor
    """Two in a byte. Its last two dims are the blocks of a row, and the bytes of a block."""
    scales: Tensor
    pairs: Tensor
    """For each byte, the two values that it stands for."""
    offset: int
    """The columns of its first block that belong to another rank."""
    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @staticmethod
    def of(whole: Tensor, part: tuple[slice, ...]) -> "Nf4Shard":
        levels = torchao.nf4_levels(whole.dtype, whole.device)
        blocks = whole.detach().reshape(-1, NF4_BLOCK)
        codes, scales = _recovered(blocks, levels) or torchao.to_nf4(
            blocks, math.gcd(len(blocks), _SCALES_IN_A_BLOCK)
        )
        *rows, columns = part
        touched = *rows, slice(columns.start // NF4_BLOCK, math.ceil(columns.stop / NF4_BLOCK))
        grid = *whole.shape[:-1], whole.shape[-1] // NF4_BLOCK
        return _shard(
            [span.stop - span.start for span in part],
            codes.view(*grid, -1)[touched].clone(memory_format=torch.contiguous_format),
            scales.view(*grid, 1)[touched].clone(memory_format=torch.contiguous_format),
            torch.cartesian_prod(levels, levels),
            columns.start % NF4_BLOCK,
        )

    @staticmethod
    def zeros(shape: list[int], dtype: torch.dtype, device: torch.device) -> "Nf4Shard":
        """For runs that measure memory and time, but not values."""
        grid = *shape[:-1], math.ceil(shape[-1] / NF4_BLOCK)
        codes = torch.zeros(*grid, NF4_BLOCK // 2, dtype=torch.uint8, device=device)
        scales, pairs = (torch.zeros(n, dtype=dtype, device=device) for n in ((*grid, 1), (256, 2)))
        return _shard(shape, codes, scales, pairs, 0)

    def write_to(self, target: Tensor) -> Tensor:
        if not target.numel():
            return target
        parts = min(math.ceil(target.numel() / _LEAST_AT_ONCE), 8)
        pieces = (each.chunk(parts) for each in (self.codes, self.scales, target))
        for codes, scales, rows in zip(*pieces, strict=True):
            values = self.pairs.index_select(0, codes.flatten().int())
            values = values.view(*scales.shape[:-1], NF4_BLOCK).mul_(scales)
            rows.copy_(values.flatten(-2).narrow(-1, self.offset, target.shape[-1]))
        return target

    def dense(self) -> Tensor:
        return self.write_to(self.scales.new_empty(self.shape))

    def take_values_of(self, other: "Nf4Shard") -> None:
        self.codes.copy_(other.codes)
        self.scales.copy_(other.scales)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Nf4Shard({self.dense()})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        aten, first = torch.ops.aten, args[0]
        if op in (aten.detach.default, aten.alias.default):
            return _shard(first.shape, first.codes, first.scales, first.pairs, first.offset)
        if op is aten.is_pinned.default:
            return False
        if op is aten.copy_.default and not isinstance(first, Nf4Shard):
            return args[1].write_to(first)
        if torch_private.schema(op).is_mutable and isinstance(first, Nf4Shard):
            if op is aten.copy_.default and torch.equal(first, args[1]):
                return first  # As when a state_dict that was saved from it is loaded back.
            raise InputError(
                "A weight that is stored in NF4 cannot be changed. Change it before "
                'shardplan.apply, or plan with train.frozen_precision = "bf16".'
            )
        args, kwargs = map_tree((args, kwargs or {}), Nf4Shard, lambda _, shard: shard.dense())
        return op(*args, **kwargs)


def dense(shard: Tensor) -> Tensor:
    return shard.dense() if isinstance(shard, Nf4Shard) else shard


def stored_tensors(shard: Tensor) -> list[Tensor]:
    return [shard.codes, shard.scales, shard.pairs] if isinstance(shard, Nf4Shard) else [shard]


def _shard(shape: Any, codes: Tensor, scales: Tensor, pairs: Tensor, offset: int) -> Nf4Shard:
    shard = torch_private.wrapper_tensor(Nf4Shard, shape, scales.dtype, codes.device)
    shard.codes, shard.scales, shard.pairs, shard.offset = codes, scales, pairs, offset
    return shard


def _recovered(blocks: Tensor, levels: Tensor) -> tuple[Tensor, Tensor] | None:
    """The codes and scales of values that were in NF4 before, as a checkpoint's were. Quantising
    them again would round their scales a second time."""
    midpoints, codes, scales = (levels[1:].float() + levels[:-1].float()) / 2, [], []
    for part in blocks.split(_BLOCKS_AT_ONCE):
        peaks = part.abs().amax(1, keepdim=True)
        # Rounding can leave the scale of a very small block below zero.
        candidates = torch.stack([peaks, -peaks])
        nearest = torch.bucketize(part.float() / candidates.float(), midpoints)
        nearest.clamp_(max=len(levels) - 1)
        is_exact = (levels[nearest] * candidates == part).all(2, keepdim=True)
        if not is_exact.any(0).all():
            return None
        chosen = torch.where(is_exact[0], nearest[0], nearest[1]).to(torch.uint8)
        codes.append(chosen[:, ::2] << 4 | chosen[:, 1::2])
        scales.append(torch.where(is_exact[0], peaks, -peaks))
    return torch.cat(codes), torch.cat(scales)
