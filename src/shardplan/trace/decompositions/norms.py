"""Normalisations. Those that keep running statistics change them without saying so in their
schemas, so the change is spelt out here."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.trace.decompositions.table import Arguments, Recorder, decomposes
from shardplan.trace.traced import Untraceable


@decomposes("layer_norm", "rms_norm", "group_norm")
def _norm(recorder: Recorder, op: Any, args: Arguments) -> Any:
    """In mixed precision, a norm's weights may differ from its input in dtype."""
    dtype = args["input"].dtype
    weights = {key: args[key].to(dtype) for key in ("weight", "bias") if args.get(key) is not None}
    return recorder.record(str(op), op, {**args, **weights})


@decomposes("batch_norm")
def _batch_norm(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    source = args["input"]
    if not args["training"]:
        return _normalised(recorder, args, args["running_mean"], args["running_var"])
    dims = [0, *range(2, source.dim())]
    mean, variance = mean_and_variance(recorder, source, dims)
    with torch.no_grad():
        _update_running(args, mean, variance, math.prod(source.shape[dim] for dim in dims))
    return _normalised(recorder, args, mean, variance)


@decomposes("instance_norm")
def _instance_norm(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    source = args["input"]
    if not args["use_input_stats"]:
        return _normalised(recorder, args, args["running_mean"], args["running_var"])
    if args["running_mean"] is not None or args["running_var"] is not None:
        with torch.no_grad():
            mean, variance = mean_and_variance(recorder, source, range(2, source.dim()))
            _update_running(args, mean.mean(0), variance.mean(0), math.prod(source.shape[2:]))
    return torch.group_norm(source, source.shape[1], args["weight"], args["bias"], args["eps"])


@decomposes("native_batch_norm", "_batch_norm_impl_index", "cudnn_batch_norm", "miopen_batch_norm")
@decomposes("batch_norm_update_stats", "batch_norm_gather_stats")
@decomposes("batch_norm_gather_stats_with_counts")
def _hidden_update(recorder: Recorder, op: Any, args: Arguments) -> Any:
    tracks = args["running_mean"] is not None or args["running_var"] is not None
    if tracks and args.get("training", True):
        raise Untraceable(f"it updates running statistics with {op}; call F.batch_norm instead")
    return NotImplemented


def mean_and_variance(
    recorder: Recorder, source: Tensor, dims: Sequence[int], correction: float = 0
) -> tuple[Tensor, Tensor]:
    """Both in at least float32, from one reduction."""
    return recorder.kernel(
        "mean_and_variance",
        moments=recorder.kernel("moments", source=source, dims=tuple(dims)),
        count=math.prod(source.shape[dim] for dim in dims),
        correction=correction,
        dtype=torch.promote_types(source.dtype, torch.float32),
    )


def _update_running(args: Arguments, mean: Tensor, variance: Tensor, count: int) -> None:
    if (running := args["running_mean"]) is not None:
        running.lerp_(mean.to(running.dtype), args["momentum"])
    if (running := args["running_var"]) is not None:
        running.lerp_((variance * count / (count - 1)).to(running.dtype), args["momentum"])


def _normalised(recorder: Recorder, args: Arguments, mean: Tensor, variance: Tensor) -> Tensor:
    options = {name: args[name] for name in ("weight", "bias", "eps")}
    return recorder.kernel(
        "normalise_channels", source=args["input"], mean=mean, variance=variance, **options
    )
