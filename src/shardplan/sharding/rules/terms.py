"""Vocabulary for writing rules."""

from collections.abc import Iterable
from dataclasses import replace

from shardplan.ir.graph import Named, Op, TensorType
from shardplan.sharding.rule import Call, Rule, Shard, rule


def named_dims(tensor: TensorType, whole: Iterable[int] = ()) -> list[str]:
    """A factor for each dim, numbered from the right so that broadcast dims line up."""
    rank = len(tensor.shape)
    blocked = normalised(whole, rank)
    return ["_" if dim in blocked else f"d{rank - dim}" for dim in range(rank)]


def whole_dims(tensor: TensorType) -> list[str]:
    return ["_"] * len(tensor.shape)


def normalised(dims: int | Iterable[int], rank: int) -> list[int]:
    """Dims counted from the left. A scalar has none, though ops accept 0 and -1 for it."""
    return [dim % rank for dim in ([dims] if isinstance(dims, int) else dims) if rank]


def along(op: Op, dims: int | Iterable[int]) -> Rule:
    """The rule of an op that works along `dims`, and separately for each position in the others.
    Its tensors have the same rank, or broadcast to it."""
    rank = max(len(tensor.shape) for tensor in op.inputs + op.outputs)
    whole = {f"d{rank - dim}" for dim in normalised(dims, rank)}

    def term(tensor: TensorType) -> list[str]:
        return ["_" if name in whole else name for name in named_dims(tensor)]

    return rule(op, ([term(t) for t in op.inputs], [term(t) for t in op.outputs]))


def along_last(op: Op, count: int) -> Rule:
    return along(op, range(-count, 0))


def batched(op: Op, leading: int) -> Rule:
    """The rule of an op whose tensors share their first dims, and need the others whole."""

    def term(tensor: TensorType) -> list[str]:
        return [f"b{dim}" if dim < leading else "_" for dim in range(len(tensor.shape))]

    return rule(op, ([term(t) for t in op.inputs], [term(t) for t in op.outputs]))


def skipped_when_empty(op: Op, found: Rule, *factors: str) -> Rule:
    """For an op whose kernel fails when a rank has nothing of `factors`, or by default of any
    factor. Its outputs must have one shape."""

    def rewrite(shard: Shard) -> Call:
        if not any(map(shard.is_split, factors or found.sizes)):
            return op.name, op.args
        return "shardplan.unless_empty", {
            **op.args,
            "operator": op.name,
            "result_shape": shard.output_shape(),
            "result_dtypes": tuple(Named(f"torch.{output.dtype}") for output in op.outputs),
        }

    return replace(found, rewrite=rewrite)


def of_each_plane(op: Op, dims: int) -> Rule:
    """The rule of an op on the last `dims` dims, which takes the one before for its channels."""
    return skipped_when_empty(op, along_last(op, dims), f"d{dims + 1}")
