"""Normalisations."""

from shardplan.ir.graph import Op, TensorType
from shardplan.ir.sizes import product
from shardplan.sharding.registry import register
from shardplan.sharding.rule import Call, Rule, Shard, rule, with_arguments
from shardplan.sharding.rules.terms import along, along_last, named_dims


@register("layer_norm", "rms_norm", traits=["fusible", "reducing"])
@register("native_layer_norm")
def over_trailing_dims(op: Op) -> Rule:
    return along_last(op, len(op.args["normalized_shape"]))


@register("softmax", "log_softmax", traits=["fusible", "reducing"])
@register("_safe_softmax", "special_softmax", "special_log_softmax")
def over_one_dim(op: Op) -> Rule:
    return along(op, op.args["dim"])


@register("renorm", "_weight_norm")
def of_each_slice(op: Op) -> Rule:
    names = named_dims(op.inputs[0])
    # To weight norm, dim -1 means the norm of the whole tensor.
    is_total = op.kind == "_weight_norm" and op.args["dim"] == -1
    kept = [] if is_total else [op.args["dim"] % len(names)]
    return along(op, [dim for dim in range(len(names)) if dim not in kept])


@register("group_norm", traits=["fusible", "reducing"])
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


@register("native_group_norm")
def native_group_norm(op: Op) -> Rule:
    """It also returns each group's statistics, and is told its input's sizes."""
    channels = ("g", "c")
    source = ["n", channels, *"_" * (len(op.inputs[0].shape) - 2)]

    def rewrite(shard: Shard) -> Call:
        rows, groups = shard.size("n"), shard.size("g")
        return with_arguments(op, N=rows, C=product([groups, shard.size("c")]), group=groups)

    return rule(
        op,
        ([source, [channels], [channels]], [source, ["n", "g"], ["n", "g"]]),
        sizes={"g": op.args["group"]},
        whole=["c"],
        rewrite=rewrite,
    )


@register("batch_norm", "native_batch_norm", "_native_batch_norm_legit")
@register("_native_batch_norm_legit_no_training")
def batch_norm(op: Op) -> Rule:
    """As `infer_sharding` meets it: a trace holds the kernels below, which also split the batch.

    These need the batch whole, for its statistics or because their backward crashes on no rows.
    """
    source = ["_", "c", *"_" * (len(op.inputs[0].shape) - 2)]

    def per_channel(tensor: TensorType) -> list[str]:
        # Statistics that were not computed come back empty.
        return ["c" if tensor.shape[0] == op.inputs[0].shape[1] else "_"]

    inputs, outputs = ([source, *map(per_channel, each[1:])] for each in (op.inputs, op.outputs))
    return rule(op, (inputs, outputs))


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
