"""Ops that are another op in disguise, or that read only the shape or dtype of a tensor."""

from typing import Any

import torch
from torch import Tensor

from shardplan.compat.torch_private import example
from shardplan.trace.decompositions.table import Arguments, Recorder, decomposes, kind
from shardplan.trace.traced import Untraceable


@decomposes("zeros_like", "ones_like", "full_like", "empty_like")
@decomposes("new_zeros", "new_ones", "new_full", "new_empty", "empty.memory_format")
@decomposes("empty_strided", "new_empty_strided", "empty_permuted", "fill.Scalar", "zero")
def _filled(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    """These read nothing but a shape and a dtype. Replicas must agree, so `empty` is zeros."""
    like = args.get("self")
    dtype = args.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)
    value: Any = args.get("fill_value", args.get("value", int("ones" in kind(op))))
    return torch.full(args["size"] if "size" in args else args["self"].shape, value, dtype=dtype)


@decomposes("rand_like", "randn_like")
def _drawn(recorder: Recorder, op: Any, args: Arguments) -> Any:
    if args.get("generator") is not None:
        return NotImplemented
    draw = torch.randn if "randn" in str(op) else torch.rand
    return draw(args["self"].shape, dtype=args["dtype"] or args["self"].dtype)


@decomposes("randint_like.default", "randint_like.low_dtype")
def _drawn_integers(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    like = args["self"]
    return torch.randint(
        args.get("low", 0), args["high"], like.shape, dtype=args["dtype"] or like.dtype
    )


@decomposes("uniform", "normal_functional", "exponential", "cauchy", "geometric", "log_normal")
@decomposes("random", "bernoulli.p", "bernoulli.Tensor")
def _drawn_over(recorder: Recorder, op: Any, args: Arguments) -> Any:
    """The pure forms of `x.uniform_()` and its like, which overwrite `x` without reading it."""
    blank = torch.zeros(args["self"].shape, dtype=args["self"].dtype)
    return recorder.record(str(op), op, {**args, "self": blank})


@decomposes("expand_as", "view_as", "reshape_as")
def _shaped_as(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    method = op.overloadpacket.__name__.removesuffix("_as")
    return getattr(args["self"], method)(args["other"].shape)


@decomposes("type_as", "to.other")
def _typed_as(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    return args["self"].to(args["other"].dtype)


@decomposes("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout")
def _dropout(recorder: Recorder, op: Any, args: Arguments) -> Any:
    return NotImplemented if args["train"] and args["p"] else args["input"]


@decomposes("embedding", "embedding_bag")
def _embedding(recorder: Recorder, op: Any, args: Arguments) -> Any:
    if args["sparse"]:
        raise Untraceable("its embedding has sparse gradients; set sparse=False")
    return NotImplemented


@decomposes("index_put")
def _fill_by_mask(recorder: Recorder, op: Any, args: Arguments) -> Any:
    """`x[mask] = 0` needs no list of positions, so it can be split anywhere."""
    target, value = args["self"], args["values"]
    given = [(dim, index) for dim, index in enumerate(args["indices"]) if index is not None]
    is_scalar = all(isinstance(size, int) and size == 1 for size in value.shape)
    if len(given) != 1 or given[0][1].dtype != torch.bool or not is_scalar:
        return NotImplemented
    dim, mask = given[0]
    mask = mask.reshape((*mask.shape, *[1] * (target.dim() - dim - mask.dim())))
    value = value.reshape(()).to(target.dtype)
    return torch.where(mask, target + value if args["accumulate"] else value, target)


@decomposes("meshgrid")
def _meshgrid(recorder: Recorder, op: Any, args: Arguments) -> list[Tensor]:
    lines = [tensor.reshape(-1) for tensor in args["tensors"]]
    dims = list(range(len(lines)))
    if args.get("indexing") == "xy":
        dims[:2] = reversed(dims[:2])
    shape = [lines[dim].shape[0] for dim in dims]
    return [
        line.reshape([size if other == dim else 1 for other, size in enumerate(shape)]).expand(
            shape
        )
        for line, dim in zip(lines, dims, strict=True)
    ]


@decomposes("hstack", "vstack", "row_stack", "dstack", "column_stack")
def _stack_by_name(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    tensors = args["tensors"]
    if kind(op) == "column_stack":
        return torch.cat([x if x.dim() > 1 else x.reshape(-1, 1) for x in tensors], 1)
    if kind(op) == "hstack":
        return torch.cat([torch.atleast_1d(x) for x in tensors], int(tensors[0].dim() > 1))
    if kind(op) == "dstack":
        return torch.cat([torch.atleast_3d(x) for x in tensors], 2)
    return torch.cat([torch.atleast_2d(x) for x in tensors])


@decomposes("atleast_1d.Sequence", "atleast_2d.Sequence", "atleast_3d.Sequence")
def _of_each(recorder: Recorder, op: Any, args: Arguments) -> list[Tensor]:
    return [getattr(torch, kind(op))(tensor) for tensor in args["tensors"]]


@decomposes("cross")
def _cross(recorder: Recorder, op: Any, args: Arguments) -> Tensor:
    """Without a dim it takes the first of size 3, and a shard may have an earlier one."""
    dim = list(args["self"].shape).index(3) if args["dim"] is None else args["dim"]
    return torch.linalg.cross(args["self"], args["other"], dim=dim)


@decomposes("as_strided", "as_strided_copy", "as_strided_scatter")
def _as_strided(recorder: Recorder, op: Any, args: Arguments) -> Any:
    source, span = args["self"], 1
    strides, sizes = (map(example, numbers) for numbers in (source.stride(), source.shape))
    is_dense = True
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        is_dense &= size == 1 or stride == span
        span *= size
    offset_into_other = args["storage_offset"] is not None and source.slot.view is not None
    if kind(op) != "as_strided" or not is_dense or offset_into_other:
        raise Untraceable(
            f"it reads memory around a tensor with {kind(op)}, and a shard has other memory "
            "around it; call as_strided on a clone, or use unfold"
        )
    return NotImplemented
