"""Matmuls, convolutions and attention, in forms that trace and that have a fast kernel."""

from typing import Any

import torch

from shardplan.backend import CUDA, Attention
from shardplan.compat.torch_private import example
from shardplan.hf.experts import GROUPED_MATMUL_FALLBACK
from shardplan.trace.decompositions.table import Arguments, Recorder, decomposes
from shardplan.trace.inputs import dtype_name


@decomposes("_grouped_mm", GROUPED_MATMUL_FALLBACK)
def _grouped_matmul(recorder: Recorder, op: Any, args: Arguments) -> Any:
    """Torch's op can be traced in bfloat16 only. In other dtypes, transformers calls its own. On a
    GPU its backward may leave garbage in the gradient of an empty group, which our kernel mends."""
    source, weight, ends, *options = args.values()
    is_plain = (source.dim(), weight.dim()) == (2, 3) and all(x is None for x in options)
    runs_as_it_is = op.namespace == "aten" and source.dtype == torch.bfloat16
    if not is_plain or (runs_as_it_is and not recorder.on_cuda):
        return NotImplemented
    return recorder.kernel(
        "part_of_grouped_mm", source=source, weight=weight, ends=ends, first_row=0, first_group=0
    )


@decomposes("scaled_dot_product_attention")
def _grouped_attention(recorder: Recorder, op: Any, args: Arguments) -> Any:
    """Few of CUDA's fused kernels take grouped heads. The others need them repeated."""
    query = args["query"]
    if not (recorder.on_cuda and args["enable_gqa"]):
        return NotImplemented
    call = Attention(
        dtype_name(query.dtype),
        example(args["key"].shape[-1]),
        example(args["value"].shape[-1]),
        heads="grouped",
        mask=None if args["attn_mask"] is None else "fixed",
        dropout=args["dropout_p"],
    )
    if CUDA.kernel_for(call).is_fused:
        return NotImplemented

    def repeated(heads: torch.Tensor) -> torch.Tensor:
        shape = [*heads.shape]
        shape[-2:-2] = [query.shape[-3] // heads.shape[-3]]
        return heads.unsqueeze(-3).expand(shape).reshape(*shape[:-4], query.shape[-3], *shape[-2:])

    plain = {"key": repeated(args["key"]), "value": repeated(args["value"]), "enable_gqa": False}
    return recorder.record(str(op), op, {**args, **plain})


@decomposes("convolution", "conv1d", "conv2d", "conv3d")
@decomposes("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _convolution(recorder: Recorder, op: Any, args: Arguments) -> Any:
    """The CPU picks a library by the batch size, which would become a condition of the graph."""
    with (
        torch.backends.nnpack.flags(enabled=False),
        torch.backends.mkldnn.flags(
            enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None
        ),
    ):
        return recorder.record(str(op), op, args)
