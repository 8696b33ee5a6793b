"""Rewrites an output head and its cross-entropy as one op that works in chunks."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from shardplan.ir.edit import Editor, loss_only
from shardplan.ir.graph import Graph, Named, Node, Operand

CLASS_TERMS, HEAD_TERMS = "shardplan.class_terms", "shardplan.head_terms"
_COPIES = {"clone", "contiguous", "restride"}
_RESHAPES = {"view", "reshape", "_unsafe_view", "flatten"}
_MOST_CHUNKS = 16


class _Head(NamedTuple):
    linear: Node
    row_ops: list[Node]
    """The slices and reshapes between it and the loss, which its input can undergo instead."""
    steps: tuple[tuple[Any, ...], ...]


@lru_cache(maxsize=4)
def chunked(graph: Graph, chunks: int) -> Graph | None:
    """A graph of the loss alone, or None if no head's logits feed only a cross-entropy."""
    graph = loss_only(graph)
    heads, editor, modules = _heads(graph), Editor(graph), {}

    def visit(node: Node) -> list[int] | None:
        if (head := heads.get(node.outputs[0])) is None:
            return None
        given, args = head.linear.inputs, head.linear.op.args
        hidden = given[args["input"].index]
        for each in head.row_ops:
            hidden = _on_hidden(editor, each, hidden)
        inputs = [hidden, given[args["weight"].index], node.inputs[node.op.args["target"].index]]
        inputs += [given[args["bias"].index]] if args["bias"] is not None else []
        names = dict(
            zip(
                ("hidden", "weight", "target", "bias"),
                map(Operand, range(len(inputs))),
                strict=False,
            )
        )
        kept = {key: node.op.args[key] for key in ("ignore_index", "classes", "start")}
        new = {"bias": None, **names, **kept, "steps": head.steps, "chunks": chunks}
        result = editor.add(HEAD_TERMS, new, inputs, node.op.outputs[0])
        modules[result] = head.linear.module
        return [result]

    if not heads:
        return None
    graph = editor.rewrite(visit)
    nodes = [replace(n, module=modules.get(n.outputs[0], n.module)) for n in graph.nodes]
    return replace(graph, nodes=nodes)


def useful_chunks(graph: Graph) -> int:
    """Enough to make a chunk's logits about as small as the head's input."""
    shapes = [head.linear.op.shape("weight") for head in _heads(loss_only(graph)).values()]
    ratios = [n // k for n, k in shapes if isinstance(n, int) and isinstance(k, int) and k]
    return min(max([1, *ratios]), _MOST_CHUNKS)


def chunks_of(graph: Graph) -> int:
    return next((n.op.args["chunks"] for n in reversed(graph.nodes) if n.op.name == HEAD_TERMS), 1)


def _heads(graph: Graph) -> dict[int, _Head]:
    losses = (node for node in graph.nodes if node.op.name == CLASS_TERMS)
    found = {node.outputs[0]: _head_of(graph, node.inputs[0]) for node in losses}
    return {value: head for value, head in found.items() if head}


def _head_of(graph: Graph, logits: int) -> _Head | None:
    chain: list[Node] = []
    while (node := graph.producer(logits)) and len(graph.consumers[logits]) == 1:
        if node.op.kind == "linear" and len(node.op.shape("weight")) == 2:
            return _follow(node, chain[::-1])
        if len(node.inputs) != 1 or len(node.outputs) != 1:
            break
        chain.append(node)
        logits = node.inputs[0]
    return None


def _follow(linear: Node, chain: list[Node]) -> _Head | None:
    row_ops, steps = [], list[tuple[Any, ...]]()
    position = len(linear.op.outputs[0].shape) - 1
    for node in chain:
        op, args = node.op, node.op.args
        before, after = op.inputs[0].shape, op.outputs[0].shape
        is_last = position == len(before) - 1 and before[-1:] == after[-1:]
        if op.kind in ("to", "_to_copy"):
            steps.append(("to", Named(f"torch.{op.outputs[0].dtype}")))
        elif op.kind == "tanh":
            steps.append(("tanh",))
        elif op.kind in ("mul", "div") and type(args["other"]) in (int, float):
            if args.get("rounding_mode"):
                return None
            steps.append((op.kind, args["other"]))
        elif is_last and (op.kind in _RESHAPES or op.kind == "slice"):
            if before != after:
                row_ops.append(node)
            position = len(after) - 1
        elif (order := _permutation(node)) is not None:
            if (rows := [dim for dim in order if dim != position]) != sorted(rows):
                return None
            position = order.index(position)
        elif op.kind not in _COPIES:
            return None
    return _Head(linear, row_ops, tuple(steps)) if position == 1 else None


def _permutation(node: Node) -> list[int] | None:
    args, order = node.op.args, list(range(len(node.op.inputs[0].shape)))
    if node.op.kind == "transpose":
        order[args["dim0"]], order[args["dim1"]] = order[args["dim1"]], order[args["dim0"]]
        return order
    return [order[dim] for dim in args["dims"]] if node.op.kind == "permute" else None


def _on_hidden(editor: Editor, node: Node, hidden: int) -> int:
    kind = editor.types[hidden]
    shape = (*node.op.outputs[0].shape[:-1], kind.shape[-1])
    if node.op.kind == "slice":
        result = replace(kind, shape=shape, dense=False)
        return editor.add(node.op.name, node.op.args, [hidden], result, view=True)
    result = replace(kind, shape=shape, dense=True, order=None)
    args, is_view = {"self": Operand(0), "shape": shape}, kind.dense and kind.order is None
    return editor.add("aten.reshape.default", args, [hidden], result, view=is_view)
