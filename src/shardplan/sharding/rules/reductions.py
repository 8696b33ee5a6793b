"""Reductions, scans and sorts."""

from shardplan.ir.graph import Op
from shardplan.ir.sizes import product
from shardplan.sharding.registry import add_traits, register
from shardplan.sharding.rule import Call, Reduction, Rewrite, Rule, Shard, Term, replicated, rule
from shardplan.sharding.rules.terms import (
    along,
    along_last,
    named_dims,
    normalised,
    skipped_when_empty,
    whole_dims,
)


def reduced_dims(op: Op) -> list[int]:
    rank, dims = len(op.inputs[0].shape), op.args.get("dim")
    # An empty list means every dim, except to these two.
    everything = dims is None or (dims == () and op.kind not in ("any", "all"))
    return normalised(range(rank) if everything else dims, rank)  # type: ignore[arg-type]


def _terms(op: Op, *, partial: bool) -> tuple[list[Term], list[Term]]:
    """With `partial`, the reduced dims may be split too."""
    dims, source = reduced_dims(op), op.inputs[0]
    blocked = named_dims(source, whole=dims)
    result = blocked if op.args.get("keepdim") else [name for name in blocked if name != "_"]
    return [named_dims(source) if partial else blocked], [result] * len(op.outputs)


def _where_reduced_dims_are_split(op: Op, kernel: str, **args: object) -> Rewrite:
    dims, names = reduced_dims(op), named_dims(op.inputs[0])

    def rewrite(shard: Shard) -> Call:
        if not any(shard.is_split(names[dim]) for dim in dims):
            return op.name, op.args
        keepdim = bool(op.args.get("keepdim"))
        shared = {"source": op.args["self"], "dims": tuple(dims), "keepdim": keepdim}
        return f"shardplan.{kernel}", {**shared, **args}

    return rewrite


@register("sum", traits=["fusible", "reducing"])
@register("nansum", "count_nonzero")
def total(op: Op) -> Rule:
    return rule(op, _terms(op, partial=op.outputs[0].dtype != "bool"))


add_traits("shardplan.share_of_mean", traits=["fusible"])


@register("mean", traits=["fusible", "reducing"])
def mean(op: Op) -> Rule:
    count = product(op.inputs[0].shape[dim] for dim in reduced_dims(op))
    share = _where_reduced_dims_are_split(op, "share_of_mean", dtype=op.args["dtype"], count=count)
    return rule(op, _terms(op, partial=True), rewrite=share)


@register("amax", "amin", traits=["fusible", "reducing"])
@register("max.default", "min.default")
def extreme(op: Op) -> Rule:
    """No rank knows how many others tie with it, so only a value without a gradient is partial."""
    reduction: Reduction = "max" if "max" in op.kind else "min"
    partial = not op.outputs[0].differentiable
    share = _where_reduced_dims_are_split(op, "share_of_extreme", largest=reduction == "max")
    return rule(op, _terms(op, partial=partial), reduction=reduction, rewrite=share)


@register("shardplan.ties")
def ties(op: Op) -> Rule:
    peak = named_dims(op.inputs[0], whole=op.args["dims"])
    return rule(op, ([named_dims(op.inputs[0]), peak], [["_", *peak]]))


@register("any", "all")
def truth(op: Op) -> Rule:
    return rule(op, _terms(op, partial=True), reduction="max" if op.kind == "any" else "min")


@register("logsumexp", traits=["fusible", "reducing"])
@register("special_logsumexp")
def logsumexp(op: Op) -> Rule:
    partial = "float" in op.inputs[0].dtype
    share = _where_reduced_dims_are_split(op, "share_of_logsumexp")
    return rule(op, _terms(op, partial=partial), reduction="logsumexp", rewrite=share)


@register("argmax", "argmin", "max.dim", "min.dim", "aminmax", "prod", "nanmean")
@register("median", "nanmedian", "mode", "kthvalue", "std", "var_mean", "std_mean")
@register("var", "linalg_vector_norm", traits=["fusible", "reducing"])
@register("norm", "linalg_norm", "linalg_matrix_norm")
def over_whole_dims(op: Op) -> Rule:
    return rule(op, _terms(op, partial=False))


@register("quantile", "nanquantile")
def quantile(op: Op) -> Rule:
    (source,), (result,) = _terms(op, partial=False)
    levels = whole_dims(op.inputs[1]) if op.is_tensor("q") else []
    return skipped_when_empty(op, rule(op, ([source, levels], [[*levels, *result]])))


@register("cosine_similarity", "pairwise_distance")
def between_pairs(op: Op) -> Rule:
    widest = max(op.inputs, key=lambda tensor: len(tensor.shape))
    blocked = named_dims(widest, whole=[op.args.get("dim", -1)])
    result = blocked if op.args.get("keepdim") else [name for name in blocked if name != "_"]
    return rule(op, ([blocked[len(blocked) - len(t.shape) :] for t in op.inputs], [result]))


@register("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "diff")
@register("sort", "argsort", "msort", "topk", "linalg_cross")
def scan(op: Op) -> Rule:
    return along(op, op.args.get("dim", 0))


@register("multinomial")
def multinomial(op: Op) -> Rule:
    return along_last(op, 1)


@register("histc")
def histogram(op: Op) -> Rule:
    # Equal bounds stand for the range of the data.
    return replicated(op) if op.args["min"] == op.args["max"] else rule(op, "... -> _")
