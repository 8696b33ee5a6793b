"""Views, and ops that only move elements about."""

from collections.abc import Sequence

from shardplan.graph.ir import Op
from shardplan.graph.sizes import Size, common_divisor, product, quotient
from shardplan.spmd.registry import register
from shardplan.spmd.rule import Rule, rule, with_arguments
from shardplan.spmd.rules.terms import along, named_dims, normalised


@register("reshape", "view.default", "_unsafe_view", "flatten", "unflatten", "squeeze", "ravel")
def reshape(op: Op) -> Rule:
    source, result, sizes, whole = _regroup(op.inputs[0].shape, op.outputs[0].shape)
    return rule(
        op,
        ([source], [result]),
        sizes=sizes,
        whole=whole,
        rewrite=lambda shard: (
            "aten.reshape.default",
            {"self": op.args["self"], "shape": shard.output_shape()},
        ),
    )


def _regroup(
    *shapes: Sequence[Size],
) -> tuple[list[list[str]], list[list[str]], dict[str, Size], list[str]]:
    """Name the factors that two shapes of equal size share, walking both from the left."""
    terms: list[list[list[str]]] = [[[] for _ in shape] for shape in shapes]
    left = [[[dim, size] for dim, size in enumerate(shape) if size != 1] for shape in shapes]
    sizes: dict[str, Size] = {}
    whole: list[str] = []

    def take(size: Size, *sides: int) -> str:
        name = f"f{len(sizes)}"
        sizes[name] = size
        for side in sides:
            dim, remaining = left[side][0]
            terms[side][dim].append(name)  # type: ignore[index]
            left[side][0][1] = quotient(remaining, size) or 1
            if left[side][0][1] == 1:
                left[side].pop(0)
        return name

    while left[0] and left[1] and 0 not in shapes[0]:
        shared = common_divisor(left[0][0][1], left[1][0][1])
        if shared != 1:
            take(shared, 0, 1)
            continue
        # The dims cut across each other here. Keep them whole until both sides line up again.
        taken: list[Size] = [1, 1]
        while taken[0] == 1 or (taken[0] != taken[1] and (left[0] or left[1])):
            behind = taken[0] == 1 or quotient(taken[1], taken[0]) is not None
            side = 0 if (behind and left[0]) or not left[1] else 1
            taken[side] = product([taken[side], left[side][0][1]])
            whole.append(take(left[side][0][1], side))
    return terms[0], terms[1], sizes, whole


@register("unsqueeze")
def unsqueeze(op: Op) -> Rule:
    source = named_dims(op.inputs[0])
    at = op.args["dim"] % (len(source) + 1)
    return rule(op, ([source], [[*source[:at], "_", *source[at:]]]))


@register("permute", "transpose", "t", "numpy_T", "mT")
def permute(op: Op) -> Rule:
    source = named_dims(op.inputs[0])
    return rule(op, ([source], [[source[dim] for dim in permutation(op)]]))


def permutation(op: Op) -> list[int]:
    rank = len(op.inputs[0].shape)
    if op.kind == "permute":
        return normalised(op.args["dims"], rank)
    if op.kind in ("t", "numpy_T") or not rank:
        return list(reversed(range(rank)))
    order = list(range(rank))
    a, b = normalised([op.args.get("dim0", -2), op.args.get("dim1", -1)], rank)
    order[a], order[b] = b, a
    return order


@register("expand")
def expand(op: Op) -> Rule:
    return rule(
        op, "... -> ...", rewrite=lambda shard: with_arguments(op, size=shard.output_shape())
    )


@register("slice", "narrow.default", "cat", "concat", "slice_scatter", "split_with_sizes")
def cut_or_join(op: Op) -> Rule:
    return along(op, op.args["dim"])


@register("split", "chunk")
def split(op: Op) -> Rule:
    """Equal parts can be split within each part, as the heads of a fused QKV projection are."""
    source = op.inputs[0]
    (dim,) = normalised(op.args["dim"], len(source.shape))
    if len({output.shape for output in op.outputs}) > 1 or op.outputs[0].shape[dim] == 1:
        return along(op, dim)
    part = named_dims(source)
    joined = [*part[:dim], ("parts", part[dim]), *part[dim + 1 :]]
    return rule(
        op,
        ([joined], [part] * len(op.outputs)),
        whole=["parts"],
        rewrite=lambda shard: (
            "aten.split_with_sizes.default",
            {
                "self": op.args["self"],
                "split_sizes": (shard.size(part[dim]),) * len(op.outputs),
                "dim": dim,
            },
        ),
    )


@register("select", "unbind", "select_scatter")
def select(op: Op) -> Rule:
    source = named_dims(op.inputs[0], whole=[op.args["dim"]])
    item = [name for name in source if name != "_"]
    results = [source] if op.kind == "select_scatter" else [item] * len(op.outputs)
    return rule(op, ([source, item], results))


@register("stack")
def stack(op: Op) -> Rule:
    result = named_dims(op.outputs[0], whole=[op.args["dim"]])
    return rule(op, ([[name for name in result if name != "_"]] * len(op.inputs), [result]))


@register("pad", "constant_pad_nd")
def pad(op: Op) -> Rule:
    amounts = op.args["pad"]
    return along(op, {-1 - i // 2 for i, amount in enumerate(amounts) if amount != 0})
