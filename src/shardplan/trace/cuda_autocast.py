"""The casts that CUDA's autocast makes and the CPU's does not.

Traced tensors claim to be on the CPU, so torch's own dispatcher applies the CPU's rules. A plan for
GPUs gets CUDA's on top. The lists are those of torch's `autocast_mode.h`.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from shardplan.ir.graph import leaves, map_arguments


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOWER_PRECISION = _names(
    """addmv addr chain_matmul convolution einsum gru_cell linalg_multi_dot lstm_cell mv
    rnn_relu_cell rnn_tanh_cell"""
)
_FP32 = _names(
    """acos asin cosh cosine_similarity dist erfinv exp expm1 frobenius_norm group_norm layer_norm
    log log10 log1p log2 logsumexp native_layer_norm nuclear_norm pdist pow reciprocal renorm
    rms_norm rsqrt sinh softplus tan upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d"""
)
_FP32_RESULT = _names(
    """cumprod cumsum linalg_matrix_norm linalg_norm linalg_vector_norm log_softmax norm softmax
    sum"""
)
_WIDEST = _names("addcdiv addcmul atan2 bilinear cross dot index_put scatter_add tensordot vdot")
_GOVERNED = _LOWER_PRECISION | _FP32 | _FP32_RESULT | _WIDEST


def with_cuda_casts(op: Any, args: dict[str, Any]) -> dict[str, Any]:
    """An op's arguments as CUDA's autocast would pass them on. Call it from a dispatch mode."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or name not in _GOVERNED:
        return args
    # A dispatch mode runs with autocast off. This asks how it was where the op was called.
    with enable_reentrant_dispatch():
        if not torch.is_autocast_enabled("cpu"):
            return args
        lower = torch.get_autocast_dtype("cpu")
    dtypes = [leaf.dtype for leaf in leaves([*args.values()]) if _is_eligible(leaf)]
    if not dtypes or args.get("out") is not None:
        return args
    if name in _FP32_RESULT and "dtype" in args:
        is_settled = args["dtype"] is not None or dtypes[0] == torch.float32
        return args if is_settled else {**args, "dtype": torch.float32}
    if name in _WIDEST:
        return _cast(args, reduce(torch.promote_types, dtypes))
    return _cast(args, lower if name in _LOWER_PRECISION else torch.float32)


def _is_eligible(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dtype != torch.float64


def _cast(args: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    def cast(leaf: Any) -> Any:
        return leaf.to(dtype) if _is_eligible(leaf) else leaf

    return {key: map_arguments(value, cast) for key, value in args.items()}
