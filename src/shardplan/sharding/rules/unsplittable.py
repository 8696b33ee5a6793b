"""Ops that are understood, and need their tensors whole."""

from dataclasses import replace

from shardplan.ir.graph import Op
from shardplan.sharding.registry import register
from shardplan.sharding.rule import Rule, replicated


@register("nonzero", "nonzero_numpy", "nonzero_static", "argwhere", "where.default")
@register("masked_select", "masked_scatter", "bincount", "repeat_interleave.Tensor")
@register("_unique2", "unique_dim")
def placed_by_all_the_data(op: Op) -> Rule:
    """Where a result goes, or how many there are, depends on every element."""
    return replicated(op)


@register("dist", "pdist")
@register("trace", "diag", "diagflat", "block_diag", "cartesian_prod", "put", "embedding_bag")
def across_all_dims(op: Op) -> Rule:
    return replicated(op)


@register("as_strided")
def as_strided(op: Op) -> Rule:
    """It reads memory, and a gathered tensor need not lie there as the traced one did."""
    args = {name: op.args[name] for name in ("size", "stride", "storage_offset")}
    call = "shardplan.restride", {"source": op.args["self"], "order": op.inputs[0].order, **args}
    return replace(replicated(op), rewrite=lambda _: call)
