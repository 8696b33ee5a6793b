"""Losses. Most are traced as a per-sample loss and a sum; see `shardplan.trace.decompositions`."""

from shardplan.graph.ir import Op
from shardplan.spmd.registry import register
from shardplan.spmd.rule import Rule, rule, with_arguments
from shardplan.spmd.rules.terms import named_dims


@register("shardplan.class_terms")
def class_terms(op: Op) -> Rule:
    rows = named_dims(op.inputs[1])
    return rule(
        op,
        ([[*rows[:1], "c", *rows[1:]], rows], [["_", *rows]]),
        contiguous=["c"],
        reduction="logsumexp",
        rewrite=lambda shard: with_arguments(op, start=shard.start("c")),
    )
