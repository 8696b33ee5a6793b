"""Ops that keep the elements in order and group them into other dims."""

from collections import deque
from collections.abc import Sequence

from shardplan.ir.graph import Op
from shardplan.ir.sizes import Size, common_divisor, product, quotient
from shardplan.sharding.registry import register
from shardplan.sharding.rule import Call, Rule, Shard, replicated, rule
from shardplan.sharding.rules.terms import along_last, named_dims


@register("reshape", traits=["fusible", "view_or_copy", "copy"])
@register("flatten", traits=["fusible", "view_or_copy"])
@register("ravel", traits=["view_or_copy"])
@register("view.default", "_unsafe_view", traits=["fusible", "strict_view"])
@register("unflatten", "squeeze", traits=["fusible"])
@register("view_copy.default", "squeeze_copy")
@register("atleast_1d.default", "atleast_2d.default", "atleast_3d.default")
def reshape(op: Op) -> Rule:
    if 0 in op.inputs[0].shape:
        return replicated(op)
    sizes: dict[str, Size] = {}
    source, result = _Walk(op.inputs[0].shape, sizes), _Walk(op.outputs[0].shape, sizes)
    whole: list[str] = []
    while source.left and result.left:
        shared = common_divisor(source.next_size, result.next_size)
        if shared == 1:
            whole += _until_aligned(source, result)
        else:
            result.take(shared, source.take(shared))

    def to_local_shape(shard: Shard) -> Call:
        return "aten.reshape.default", {"self": op.args["self"], "shape": shard.output_shape()}

    terms = [source.term], [result.term]
    return rule(op, terms, sizes=sizes, whole=whole, rewrite=to_local_shape)


class _Walk:
    """Cuts a shape into named factors, from the left."""

    def __init__(self, shape: Sequence[Size], sizes: dict[str, Size]) -> None:
        self.term: list[list[str]] = [[] for _ in shape]
        self.left = deque((dim, size) for dim, size in enumerate(shape) if size != 1)
        self._sizes = sizes

    @property
    def next_size(self) -> Size:
        return self.left[0][1]

    def take(self, size: Size, name: str | None = None) -> str:
        name = name or f"f{len(self._sizes)}"
        self._sizes[name] = size
        dim, remaining = self.left.popleft()
        self.term[dim].append(name)
        if (rest := quotient(remaining, size)) and rest != 1:
            self.left.appendleft((dim, rest))
        return name


def _until_aligned(source: _Walk, result: _Walk) -> list[str]:
    """Take dims that cut across each other, until both sides have covered the same elements."""
    covered: dict[_Walk, Size] = {source: source.next_size, result: 1}
    names = [source.take(source.next_size)]
    while covered[source] != covered[result] and (source.left or result.left):
        is_behind = quotient(covered[result], covered[source]) is not None
        side = source if (is_behind and source.left) or not result.left else result
        covered[side] = product([covered[side], side.next_size])
        names.append(side.take(side.next_size))
    return names


@register("unsqueeze", traits=["fusible"])
@register("unsqueeze_copy")
def unsqueeze(op: Op) -> Rule:
    source = named_dims(op.inputs[0])
    at = op.args["dim"] % (len(source) + 1)
    return rule(op, ([source], [[*source[:at], "_", *source[at:]]]))


@register("view.dtype")
def reinterpret(op: Op) -> Rule:
    return along_last(op, int(op.inputs[0].item_size != op.outputs[0].item_size))


@register("view_as_real")
def as_real(op: Op) -> Rule:
    return rule(op, "... -> ... _")


@register("view_as_complex")
def as_complex(op: Op) -> Rule:
    call = "shardplan.pairs_as_complex", {"source": op.args["self"]}
    return rule(op, "... _ -> ...", rewrite=lambda _: call)
