"""Reads and writes by index."""

from shardplan.ir.graph import Op
from shardplan.ir.sizes import BATCH, mentions
from shardplan.sharding.registry import register
from shardplan.sharding.rule import Call, Rule, Shard, replicated, rule
from shardplan.sharding.rules.terms import named_dims, normalised, whole_dims


@register("embedding", traits=["lookup", "vocabulary"])
def embedding(op: Op) -> Rule:
    if op.args["scale_grad_by_freq"]:
        # The gradient is divided by how often each index occurs among all of them.
        ids = whole_dims(op.inputs[1])
        return rule(op, ([["_", "h"], ids], [[*ids, "h"]]), heavy=True)

    def masked(shard: Shard) -> Call:
        if not shard.is_split("v"):
            return op.name, op.args
        args = {name: op.args[name] for name in ("weight", "indices", "padding_idx")}
        rows = op.shape("weight")[0]
        return "shardplan.masked_embedding", {**args, "start": shard.start("v"), "rows": rows}

    return rule(op, "v h, ... -> ... h", contiguous=["v"], rewrite=masked, heavy=True)


@register("index.Tensor", "_unsafe_index.Tensor")
def index(op: Op) -> Rule:
    if _has_mask(op):
        return replicated(op)
    source, indices, picked = _indexing_terms(op, split_indices=True)
    return rule(op, ([source, *indices], [picked]))


@register("index_put")
def index_put(op: Op) -> Rule:
    """Ranks can add their own share of the values, but cannot agree on who overwrites whom."""
    if _has_mask(op):
        return replicated(op)
    adds = op.args["accumulate"] and op.outputs[0].dtype != "bool"
    target, indices, picked = _indexing_terms(op, split_indices=adds)
    rank = len(op.shape("values"))
    values = [*["_"] * rank, *picked][len(picked) :]
    return rule(op, ([target, *indices, values], [target]), addends=["self"])


def _has_mask(op: Op) -> bool:
    indices = [op.inputs[operand.index] for operand in op.args["indices"] if operand is not None]
    return any(tensor.dtype in ("bool", "uint8") for tensor in indices)


def _indexing_terms(op: Op, split_indices: bool) -> tuple[list[str], list[list[str]], list[str]]:
    """The terms of `x`, of each index, and of `x[indices]`."""
    given = {dim: operand for dim, operand in enumerate(op.args["indices"]) if operand is not None}
    name_dims = named_dims if split_indices else whole_dims
    indices = [name_dims(op.inputs[operand.index]) for operand in given.values()]
    source = ["_" if dim in given else f"s{dim}" for dim in range(len(op.shape("self")))]
    rest = [name for name in source if name != "_"]
    # As in NumPy, adjacent indices leave their dims in place and others move to the front.
    at = min(given) if max(given) - min(given) == len(given) - 1 else 0
    return source, indices, [*rest[:at], *max(indices, key=len), *rest[at:]]


@register("index_select")
def index_select(op: Op) -> Rule:
    if not op.shape("self"):
        return replicated(op)
    source = named_dims(op.inputs[0], whole=[op.args["dim"]])
    result = ["i" if name == "_" else name for name in source]
    return rule(op, ([source, ["i"] * len(op.shape("index"))], [result]))


@register("index_add", "index_copy", "index_fill", "index_reduce")
def write_slices(op: Op) -> Rule:
    target = named_dims(op.inputs[0], whole=[op.args["dim"]])
    adds = op.kind == "index_add" and op.outputs[0].dtype != "bool"
    slices = "i" if adds else "_"
    values = [slices if name == "_" else name for name in target]
    if not target or (op.is_tensor("source") and not op.shape("source")):
        return replicated(op)
    terms = [target, [slices] * len(op.shape("index")), values if op.is_tensor("source") else []]
    return rule(op, (terms, [target]), addends=["self"])


@register("gather")
def gather(op: Op) -> Rule:
    if len({len(tensor.shape) for tensor in op.inputs}) > 1:
        return replicated(op)
    source, picked = _elementwise_index_terms(op, split_indices=True)
    return rule(op, ([source, picked], [picked]))


@register("scatter", "scatter_add", "scatter_reduce")
def scatter(op: Op) -> Rule:
    if len({len(tensor.shape) for tensor in op.inputs}) > 1:
        return replicated(op)
    adds = op.kind == "scatter_add" and op.outputs[0].dtype != "bool"
    adds = adds and op.shape("index") == op.shape("src")
    target, picked = _elementwise_index_terms(op, split_indices=adds)
    return rule(op, ([target, picked, picked], [target]), addends=["self"])


def _elementwise_index_terms(op: Op, split_indices: bool) -> tuple[list[str], list[str]]:
    """An index may be shorter than the other tensors in any dim, and that dim is then whole."""
    sizes = list(zip(*(tensor.shape for tensor in op.inputs), strict=True))
    indexed = normalised(op.args["dim"], len(sizes))
    unequal = [dim for dim, of_dim in enumerate(sizes) if len(set(of_dim)) > 1]
    source = named_dims(op.inputs[0], whole=indexed + unequal)
    return source, ["i" if dim in indexed and split_indices else n for dim, n in enumerate(source)]


@register("take_along_dim")
def take_along_dim(op: Op) -> Rule:
    if op.args["dim"] is None:
        return replicated(op)
    source, picked = named_dims(op.inputs[0], whole=[op.args["dim"]]), named_dims(op.inputs[1])
    return rule(op, ([source, picked], [picked]))


@register("take")
def take(op: Op) -> Rule:
    return rule(op, ([whole_dims(op.inputs[0]), ["..."]], [["..."]]))


@register("one_hot")
def one_hot(op: Op) -> Rule:
    return replicated(op) if op.args["num_classes"] == -1 else rule(op, "... -> ... _")


@register("bucketize.Tensor", "isin.Tensor_Tensor", "isin.Tensor_Scalar")
def look_up_each(op: Op) -> Rule:
    return rule(op, ([["..."], *map(whole_dims, op.inputs[1:])], [["..."]]))


@register("searchsorted")
def search_sorted(op: Op) -> Rule:
    if not op.is_tensor("self"):
        return replicated(op)
    sequences = named_dims(op.inputs[0], whole=[-1])
    values = named_dims(op.inputs[1])
    return rule(op, ([sequences, values, sequences], [values]))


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
