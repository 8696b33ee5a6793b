"""Matmuls and convolutions that fake tensors would refuse, or tie to one batch size."""

from typing import Any

import torch

from shardplan.trace.decompositions.table import Arguments, Recorder, decomposes


@decomposes("_grouped_mm", "transformers::grouped_mm_fallback")
def _grouped_matmul(recorder: Recorder, op: Any, args: Arguments) -> Any:
    """Torch's op can be traced in bfloat16 only. In other dtypes, transformers calls its own."""
    source, weight, ends, *options = args.values()
    is_plain = (source.dim(), weight.dim()) == (2, 3) and all(x is None for x in options)
    if not is_plain or (op.namespace == "aten" and source.dtype == torch.bfloat16):
        return NotImplemented
    return recorder.kernel(
        "part_of_grouped_mm", source=source, weight=weight, ends=ends, first_row=0, first_group=0
    )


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
