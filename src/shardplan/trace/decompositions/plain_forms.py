"""Ops that are another op in disguise, or that read only the shape or dtype of a tensor."""

from typing import Any

import torch
from torch import Tensor

from shardplan.trace.decompositions.table import Arguments, Recorder, decomposes
from shardplan.trace.traced import Untraceable


@decomposes("zeros_like", "ones_like", "full_like", "empty_like")
@decomposes("new_zeros", "new_ones", "new_full", "new_empty", "empty.memory_format")
def _filled(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    """These read nothing but a shape and a dtype. Replicas must agree, so `empty` is zeros."""
    like = args.get("self")
    dtype = args["dtype"] or (torch.get_default_dtype() if like is None else like.dtype)
    value = args.get("fill_value", int("ones" in str(op)))
    return torch.full(args["size"] if "size" in args else args["self"].shape, value, dtype=dtype)


@decomposes("rand_like", "randn_like")
def _drawn(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    draw = torch.randn if "randn" in str(op) else torch.rand
    return draw(args["self"].shape, dtype=args["dtype"] or args["self"].dtype)


@decomposes("expand_as", "view_as", "reshape_as")
def _shaped_as(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    method = op.overloadpacket.__name__.removesuffix("_as")
    return getattr(args["self"], method)(args["other"].shape)


@decomposes("type_as", "to.other")
def _typed_as(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    return args["self"].to(args["other"].dtype)


@decomposes("dropout")
def _dropout(recorder: Recorder, op: Any, args: Arguments) -> Any:
    return NotImplemented if args["train"] and args["p"] else args["input"]


@decomposes("embedding")
def _embedding(recorder: Recorder, op: Any, args: Arguments) -> Any:
    if args["sparse"]:
        raise Untraceable("its embedding has sparse gradients; set sparse=False")
    return NotImplemented
