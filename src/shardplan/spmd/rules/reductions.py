"""Reductions and scans."""

from shardplan.graph.ir import Op
from shardplan.graph.sizes import product
from shardplan.spmd.registry import register
from shardplan.spmd.rule import Call, Rule, Shard, Term, rule
from shardplan.spmd.rules.terms import along, named_dims, normalised


def reduced_dims(op: Op) -> list[int]:
    rank, dims = len(op.inputs[0].shape), op.args.get("dim")
    return normalised(range(rank) if dims in (None, ()) else dims, rank)


def reduction_terms(op: Op) -> tuple[list[Term], list[Term]]:
    dims, source = reduced_dims(op), op.inputs[0]
    kept = [name for dim, name in enumerate(named_dims(source)) if dim not in dims]
    result = named_dims(source, whole=dims) if op.args.get("keepdim") else kept
    return [named_dims(source)], [result] * len(op.outputs)


@register("sum")
def total(op: Op) -> Rule:
    return rule(op, reduction_terms(op))


@register("mean")
def mean(op: Op) -> Rule:
    dims, source = reduced_dims(op), op.inputs[0]

    def share_of_mean(shard: Shard) -> Call:
        if not any(shard.is_split(named_dims(source)[dim]) for dim in dims):
            return op.name, op.args
        return "shardplan.share_of_mean", {
            "source": op.args["self"],
            "dims": tuple(dims),
            "keepdim": bool(op.args.get("keepdim")),
            "dtype": op.args["dtype"],
            "count": product(source.shape[dim] for dim in dims),
        }

    return rule(op, reduction_terms(op), rewrite=share_of_mean)


@register("cumsum", "cumprod", "diff")
def scan(op: Op) -> Rule:
    return along(op, op.args["dim"])
