"""Normalisations."""

from shardplan.graph.ir import Op
from shardplan.spmd.registry import register
from shardplan.spmd.rule import Rule, rule, with_arguments
from shardplan.spmd.rules.terms import along, named_dims


@register("layer_norm", "rms_norm")
def over_trailing_dims(op: Op) -> Rule:
    return along(op, range(-len(op.args["normalized_shape"]), 0))


@register("softmax", "log_softmax", "_softmax", "_log_softmax", "_safe_softmax")
@register("special_softmax", "special_log_softmax")
def over_one_dim(op: Op) -> Rule:
    return along(op, op.args["dim"])


@register("group_norm")
def group_norm(op: Op) -> Rule:
    channels = ("g", "c")
    source = ["n", channels, *"_" * (len(op.inputs[0].shape) - 2)]
    return rule(
        op,
        ([source, [channels], [channels]], [source]),
        sizes={"g": op.args["num_groups"]},
        whole=["c"],
        rewrite=lambda shard: with_arguments(op, num_groups=shard.size("g")),
    )


@register("shardplan.moments")
def moments(op: Op) -> Rule:
    source = named_dims(op.inputs[0])
    kept = [name for dim, name in enumerate(source) if dim not in op.args["dims"]]
    return rule(op, ([source], [["_", *kept]]))


@register("shardplan.mean_and_variance")
def mean_and_variance(op: Op) -> Rule:
    return rule(op, "_ ... -> ..., ...")


@register("shardplan.normalise_channels")
def normalise_channels(op: Op) -> Rule:
    return rule(op, "n c ..., c, c, c, c -> n c ...")
