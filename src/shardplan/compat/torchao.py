"""What NF4 needs of torchao, which is an optional extra."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardplan.errors import InputError


@cache
def _nf4() -> Any:
    try:
        from torchao.quantization.quantize_.workflows.nf4 import nf4_tensor
    except ImportError:
        raise InputError(
            'train.frozen_precision = "nf4" needs torchao 0.18: pip install "shardplan[qlora]"'
        ) from None
    return nf4_tensor


def check_installed() -> None:
    _nf4()


def nf4_levels(dtype: torch.dtype, device: torch.device) -> Tensor:
    return _nf4().to_nf4(torch.ones(2, dtype=dtype, device=device), 2, 1).nf4


def to_nf4(blocks: Tensor, scales_in_a_block: int) -> tuple[Tensor, Tensor]:
    """The packed codes of each row of `blocks`, and its scale after double quantisation."""
    done = _nf4().to_nf4(blocks, blocks.shape[1], scales_in_a_block)
    factors = done.quantization_factor
    return done.quantized_data, done.dequantize_scalers(
        done.quantized_scalers, factors, scales_in_a_block
    )
