"""Rewrites that keep a graph's results and let it be split as an expert would split it."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

from shardplan.backend import CUDA, Attention
from shardplan.ir.edit import Editor
from shardplan.ir.graph import Graph, Node, Operand, TensorType
from shardplan.ir.sizes import Sizes, product
from shardplan.trace.masks import mask_pattern

_ATTENTION = "aten.scaled_dot_product_attention.default"
_RESHAPES = ("view", "reshape", "unsqueeze")


def simplify(graph: Graph, sizes: Sizes, on_cuda: bool) -> Graph:
    graph = _restore_attention(graph, sizes, on_cuda)
    return _unfuse_projections(_index_within_rows(graph))


def _restore_attention(graph: Graph, sizes: Sizes, on_cuda: bool) -> Graph:
    """While traced, transformers spells out causal and empty masks, and repeats grouped key heads.
    All cost memory, and a mask rules out flash attention."""
    editor = Editor(graph)
    patterns = cache(partial(mask_pattern, graph, sizes))
    guards = set(graph.guards)

    def visit(node: Node) -> list[int] | None:
        if node.op.name != _ATTENTION:
            return None
        args, inputs = dict(node.op.args), list(node.inputs)
        if len(inputs) == 4 and not args["is_causal"] and (pattern := patterns(inputs[3])):
            is_square = node.op.shape("query")[-2] == node.op.shape("key")[-2]
            if is_square or not pattern.is_causal:
                args.update(attn_mask=None, is_causal=pattern.is_causal)
                guards.update(pattern.guards)
                inputs.pop()
        key, value = (_before_repeating_heads(graph, tensor) for tensor in inputs[1:3])
        has_kernel = len(inputs) == 3 and (not on_cuda or _gpus_fuse_grouped_heads(node, args))
        if has_kernel and key is not None and value is not None:
            heads = [graph.types[tensor].shape[:2] for tensor in (key, value)]
            if heads[0] == heads[1]:
                args["enable_gqa"] = True
                inputs[1:3] = key, value
        if args == node.op.args:
            return None
        return [editor.add(_ATTENTION, args, inputs, node.op.outputs[0], random=node.op.random)]

    return replace(editor.rewrite(visit), guards=tuple(sorted(guards, key=repr)))


def _gpus_fuse_grouped_heads(node: Node, args: dict[str, Any]) -> bool:
    query, key, value = node.op.inputs[:3]
    key_size, value_size = key.shape[-1], value.shape[-1]
    if not isinstance(key_size, int) or not isinstance(value_size, int):
        return False
    call = Attention(query.dtype, key_size, value_size, "grouped", dropout=args["dropout_p"])
    if args["is_causal"]:
        call = replace(call, causal="square" if query.shape[-2] == key.shape[-2] else "upper-left")
    return CUDA.kernel_for(call).is_fused


def _before_repeating_heads(graph: Graph, value: int) -> int | None:
    """`x`, if `value` is `x[:, :, None].expand(b, kv, n, s, d).reshape(b, kv * n, s, d)`."""
    shapes = [graph.types[value].shape]
    for kinds in (("reshape", "view"), ("expand",), ("unsqueeze",)):
        node = graph.producer(value)
        if node is None or node.op.kind not in kinds:
            return None
        value = node.inputs[0]
        shapes.append(graph.types[value].shape)
    merged, expanded, unsqueezed, source = shapes
    if len(source) != 4 or unsqueezed != (*source[:2], 1, *source[2:]):
        return None
    repeats = expanded == (*source[:2], expanded[2], *source[2:])
    return value if repeats and merged == (source[0], product(expanded[1:3]), *source[2:]) else None


def _index_within_rows(graph: Graph) -> Graph:
    """`x[arange(batch), i]` reads each sample from itself, so it need not gather the batch."""
    editor = Editor(graph)

    def visit(node: Node) -> list[int] | None:
        if node.op.name != "aten.index.Tensor" or None in node.op.args["indices"]:
            return None
        source, rows, *others = node.inputs
        counted, shape = graph.producer(rows), graph.types[rows].shape
        while counted and counted.op.kind in _RESHAPES:
            counted = graph.producer(counted.inputs[0])
        size = graph.types[source].shape[0]
        if not counted or counted.op.name != "aten.arange.default" or size not in shape:
            return None
        masks = any(graph.types[other].dtype in ("bool", "uint8") for other in others)
        if counted.op.args["end"] != size or masks or shape[0] != size:
            return None
        indices = tuple(Operand(i + 1) for i in range(len(others)))
        args = {"source": Operand(0), "indices": indices, "trailing": len(shape) - 1}
        return [editor.add("shardplan.index_each_row", args, [source, *others], node.op.outputs[0])]

    return editor.rewrite(visit)


def _unfuse_projections(graph: Graph) -> Graph:
    """Give each slice of a fused projection its own matmul, on a slice of the weight.

    Queries, keys and values of unequal width have no common factor to split, so a fused result
    would have to be gathered before it is sliced. This gathers the weight instead.
    """
    editor = Editor(graph)
    weights = set(graph.parameters.values())

    def visit(node: Node) -> list[int] | None:
        ranges = _last_dim_ranges(node)
        fused = graph.producer(node.inputs[0]) if ranges else None
        if not fused or fused.op.kind != "linear" or not weights.issuperset(fused.inputs[1:]):
            return None
        readers = [_last_dim_ranges(graph.nodes[i]) for i, _ in graph.consumers[node.inputs[0]]]
        if not all(readers) or node.inputs[0] in graph.outputs:
            return None
        return [
            project(fused, *span, kind) for span, kind in zip(ranges, node.op.outputs, strict=True)
        ]

    def project(fused: Node, start: int, stop: int, result: TensorType) -> int:
        args = {"self": Operand(0), "dim": 0, "start": start, "end": stop, "step": 1}
        parts = []
        for weight in fused.inputs[1:]:
            kind = graph.types[weight]
            part = replace(kind, shape=(stop - start, *kind.shape[1:]))
            parts.append(editor.add("aten.slice.Tensor", args, [weight], part, view=True))
        result = replace(result, order=None, dense=True)
        return editor.add(fused.op.name, fused.op.args, [fused.inputs[0], *parts], result)

    return editor.rewrite(visit)


def _last_dim_ranges(node: Node) -> list[tuple[int, int]]:
    """The ranges that a slice, or a split into unequal parts, takes from a last dim."""
    op = node.op
    if op.kind not in ("slice", "split_with_sizes"):
        return []
    rank = len(op.inputs[0].shape)
    width: Any = op.inputs[0].shape[-1]
    lengths: list[Any] = [output.shape[-1] for output in op.outputs]
    start = op.args.get("start") or 0
    if op.args["dim"] % rank != rank - 1 or op.args.get("step", 1) != 1:
        return []
    if not all(isinstance(size, int) for size in (width, start, *lengths)) or min(lengths) < 2:
        return []
    ranges = []
    start = max(start + width, 0) if start < 0 else start
    for length in lengths:
        ranges.append((start, start + length))
        start += length
    return ranges
