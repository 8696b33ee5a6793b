"""Lookups by index."""

from shardplan.graph.ir import Op
from shardplan.graph.sizes import BATCH, mentions
from shardplan.spmd.registry import register
from shardplan.spmd.rule import Call, Rule, Shard, replicated, rule
from shardplan.spmd.rules.terms import named_dims


@register("embedding")
def embedding(op: Op) -> Rule:
    if op.args["scale_grad_by_freq"]:
        return rule(op, "_ h, ... -> ... h", whole=[f"...{i + 1}" for i in range(8)], heavy=True)

    def masked(shard: Shard) -> Call:
        if not shard.is_split("v"):
            return op.name, op.args
        args = {name: op.args[name] for name in ("weight", "indices", "padding_idx")}
        rows = op.shape("weight")[0]
        return "shardplan.masked_embedding", {**args, "start": shard.start("v"), "rows": rows}

    return rule(op, "v h, ... -> ... h", contiguous=["v"], rewrite=masked, heavy=True)


@register("index.Tensor")
def index(op: Op) -> Rule:
    source, *indices = op.inputs
    if any(tensor.dtype in ("bool", "uint8") for tensor in indices):
        return replicated(op)
    indexed = [dim for dim, operand in enumerate(op.args["indices"]) if operand is not None]
    term = ["_" if dim in indexed else f"s{dim}" for dim in range(len(source.shape))]
    rest = [name for name in term if name != "_"]
    # As in NumPy, adjacent indices leave their dims in place and others move to the front.
    at = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    return rule(op, ([term, *[["..."]] * len(indices)], [[*rest[:at], "...", *rest[at:]]]))


@register("shardplan.index_each_row")
def index_each_row(op: Op) -> Rule:
    source, *indices = op.inputs
    rest = [f"s{dim}" for dim in range(1 + len(indices), len(source.shape))]
    rows = f"...{op.args['trailing'] + 1}"
    term = [rows, *["_"] * len(indices), *rest]
    return rule(op, ([term, *[["..."]] * len(indices)], [["...", *rest]]))


@register("shardplan.own_rows")
def own_rows(op: Op) -> Rule:
    source = op.inputs[0]
    whole = [dim for dim, size in enumerate(source.shape) if not mentions(size, BATCH)]
    return rule(op, ([named_dims(source, whole)], [named_dims(source, whole)]))
