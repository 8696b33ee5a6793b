"""Ops that only move, repeat, cut or join elements."""

from shardplan.ir.graph import Op, leaves
from shardplan.ir.sizes import Size
from shardplan.sharding.registry import register
from shardplan.sharding.rule import Call, Rule, Shard, Term, replicated, rule, with_arguments
from shardplan.sharding.rules.terms import (
    along,
    along_last,
    named_dims,
    normalised,
    of_each_plane,
    whole_dims,
)

_REVERSING = ("t", "t_copy", "numpy_T", "matrix_H")


@register("permute", "transpose", "t", traits=["fusible"])
@register("permute_copy", "movedim", "moveaxis", *_REVERSING)
@register("transpose_copy", "swapaxes", "swapdims", "mT", "mH", "adjoint")
def permute(op: Op) -> Rule:
    source = named_dims(op.inputs[0])
    return rule(op, ([source], [[source[dim] for dim in permutation(op)]]))


def permutation(op: Op) -> list[int]:
    """For each dim of the result, the dim of the source that it is."""
    rank, args = len(op.inputs[0].shape), op.args
    if "dims" in args:
        return normalised(args["dims"], rank)
    if op.kind in _REVERSING or not rank:
        return list(reversed(range(rank)))
    if "destination" in args:
        places, dims = (normalised(args[name], rank) for name in ("destination", "source"))
        moved = dict(zip(places, dims, strict=True))
        others = (dim for dim in range(rank) if dim not in dims)
        return [moved[place] if place in moved else next(others) for place in range(rank)]
    order = list(range(rank))
    a, b = normalised(list(args.values())[1:] or [-2, -1], rank)
    order[a], order[b] = b, a
    return order


@register("expand", traits=["fusible"])
@register("expand_copy", "broadcast_to")
def expand(op: Op) -> Rule:
    return rule(
        op, "... -> ...", rewrite=lambda shard: with_arguments(op, size=shard.output_shape())
    )


@register("repeat", traits=["copy"])
@register("tile")
def repeat(op: Op) -> Rule:
    """Each dim of the result is its copies times the source's dim, and either may be split."""
    names, argument = named_dims(op.outputs[0]), "repeats" if op.kind == "repeat" else "dims"
    sizes: dict[str, Size] = {}
    for counts, prefix in ((op.shape("self"), ""), (op.args[argument], "copies_")):
        padded = [*[1] * (len(names) - len(counts)), *counts]
        sizes.update({prefix + name: count for name, count in zip(names, padded, strict=True)})
    if 0 in sizes.values():
        return replicated(op)

    def with_own_copies(shard: Shard) -> Call:
        return op.name, {**op.args, argument: tuple(shard.size(f"copies_{n}") for n in names)}

    terms = [named_dims(op.inputs[0])], [[(f"copies_{name}", name) for name in names]]
    return rule(op, terms, sizes=sizes, rewrite=with_own_copies)


@register("repeat_interleave.self_int", traits=["copy"])
def repeat_each(op: Op) -> Rule:
    source = named_dims(op.inputs[0])
    if not source or 0 in op.outputs[0].shape:
        return replicated(op)
    result: Term = [(*source, "copies")]
    if op.args["dim"] is not None:
        dim = op.args["dim"] % len(source)
        result = [*source[:dim], (source[dim], "copies"), *source[dim + 1 :]]
    return rule(
        op,
        ([source], [result]),
        sizes={**dict(zip(source, op.shape("self"), strict=True)), "copies": op.args["repeats"]},
        rewrite=lambda shard: with_arguments(op, repeats=shard.size("copies"), output_size=None),
    )


@register("repeat_interleave.self_Tensor")
def repeat_by_counts(op: Op) -> Rule:
    if op.args["dim"] is None or not op.shape("self"):
        return replicated(op)
    source = named_dims(op.inputs[0], whole=[op.args["dim"]])
    return rule(op, ([source, whole_dims(op.inputs[1])], [source]))


@register("slice", "narrow.default", "split_with_sizes", traits=["fusible"])
@register("narrow_copy", "slice_scatter", "split_with_sizes_copy")
@register("tensor_split.sections", "tensor_split.indices")
def cut(op: Op) -> Rule:
    return along(op, op.args["dim"])


@register("hsplit", "vsplit", "dsplit")
def cut_by_name(op: Op) -> Rule:
    return along(op, min("vhd".index(op.kind[0]), len(op.shape("self")) - 1))


@register("cat", traits=["fusible"])
@register("concat", "concatenate")
def join(op: Op) -> Rule:
    result = named_dims(op.outputs[0], whole=[op.args["dim"]])
    # An empty vector may be joined to tensors of any rank.
    return rule(op, ([["_"] if t.shape == (0,) else result for t in op.inputs], [result]))


@register("split", "chunk", traits=["fusible"])
@register("unsafe_split", "unsafe_chunk")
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


@register("select", "unbind", traits=["fusible"])
@register("unbind_copy", "select_scatter")
def select(op: Op) -> Rule:
    source = named_dims(op.inputs[0], whole=[op.args["dim"]])
    item = [name for name in source if name != "_"]
    results = [source] if op.kind == "select_scatter" else [item] * len(op.outputs)
    return rule(op, ([source, item], results))


@register("stack", traits=["fusible"])
def stack(op: Op) -> Rule:
    result = named_dims(op.outputs[0], whole=[op.args["dim"]])
    return rule(op, ([[name for name in result if name != "_"]] * len(op.inputs), [result]))


@register("constant_pad_nd", traits=["fusible"])
@register("pad")
def pad(op: Op) -> Rule:
    amounts = op.args["pad"]
    if op.args.get("mode", "constant") != "constant":
        return of_each_plane(op, len(amounts) // 2)
    return along(op, {-1 - i // 2 for i, amount in enumerate(amounts) if amount != 0})


@register("flip", "roll", "rot90")
def reorder(op: Op) -> Rule:
    dims = list(leaves(op.args["dims"]))
    # Without dims, `roll` works on the flattened tensor.
    return along(op, dims) if dims else replicated(op)


@register("fliplr", "flipud")
def flip_by_name(op: Op) -> Rule:
    return along(op, int(op.kind == "fliplr"))


@register("tril", "triu")
def triangle(op: Op) -> Rule:
    return along_last(op, 2)


@register("diagonal", "diagonal_copy", "linalg_diagonal", "diag_embed", "diagonal_scatter")
def diagonal(op: Op) -> Rule:
    embeds = op.kind == "diag_embed"
    matrix = named_dims(
        (op.outputs if embeds else op.inputs)[0], [op.args["dim1"], op.args["dim2"]]
    )
    line = [*(name for name in matrix if name != "_"), "_"]
    if op.kind == "diagonal_scatter":
        return rule(op, ([matrix, line], [matrix]))
    return rule(op, ([line], [matrix]) if embeds else ([matrix], [line]))


@register("unfold", "unfold_copy")
def windows(op: Op) -> Rule:
    source = named_dims(op.inputs[0], whole=[op.args["dimension"]])
    return rule(op, ([source], [[*source, "_"]]))
