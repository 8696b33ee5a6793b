"""Ops that make a tensor from nothing. Each rank makes its own part, where position is no matter."""

from shardplan.graph.ir import Op
from shardplan.spmd.registry import register
from shardplan.spmd.rule import Rule, replicated, rule, with_arguments


@register("full", "ones", "zeros", "rand", "randn", "randint")
def filled(op: Op) -> Rule:
    return rule(
        op, ([], [["..."]]), rewrite=lambda shard: with_arguments(op, size=shard.output_shape())
    )


@register("arange", "eye", "linspace", "logspace", "randperm", "scalar_tensor")
def positional(op: Op) -> Rule:
    return replicated(op)
