"""Normalisations."""

from shardplan.graph.ir import Op
from shardplan.spmd.registry import register
from shardplan.spmd.rule import Rule
from shardplan.spmd.rules.terms import along


@register("layer_norm", "rms_norm")
def over_trailing_dims(op: Op) -> Rule:
    return along(op, range(-len(op.args["normalized_shape"]), 0))


@register("softmax", "log_softmax")
def over_one_dim(op: Op) -> Rule:
    return along(op, op.args["dim"])
