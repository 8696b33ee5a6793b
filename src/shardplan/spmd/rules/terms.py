"""Vocabulary for writing rules."""

from collections.abc import Iterable

from shardplan.graph.ir import Op, TensorType
from shardplan.spmd.rule import Rule, rule


def named_dims(tensor: TensorType, whole: Iterable[int] = ()) -> list[str]:
    """A factor for each dim, numbered from the right so that broadcast dims line up."""
    rank = len(tensor.shape)
    blocked = normalised(whole, rank)
    return ["_" if dim in blocked else f"d{rank - dim}" for dim in range(rank)]


def normalised(dims: int | Iterable[int], rank: int) -> list[int]:
    """Dims counted from the left. A scalar has none, though ops accept 0 and -1 for it."""
    return [dim % rank for dim in ([dims] if isinstance(dims, int) else dims) if rank]


def along(op: Op, dims: int | Iterable[int]) -> Rule:
    """The rule of an op that works along `dims` of its first input, and separately for each
    position in the others. Its tensors have that input's rank, or broadcast to it."""
    rank = len(op.inputs[0].shape)
    whole = {f"d{rank - dim}" for dim in normalised(dims, rank)}

    def term(tensor: TensorType) -> list[str]:
        return ["_" if name in whole else name for name in named_dims(tensor)]

    return rule(op, ([term(t) for t in op.inputs], [term(t) for t in op.outputs]))
