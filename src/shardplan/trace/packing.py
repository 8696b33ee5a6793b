"""Finds the ops through which the documents of a packed row would see each other.

Only the positions say where a document starts. An op that carries activations along the sequence
keeps documents apart only if its module compares positions, as a mask for attention does.
"""

from collections.abc import Callable
from functools import partial

from shardplan.ir.graph import Graph, Node, Op
from shardplan.ir.sizes import BATCH, Size, mentions
from shardplan.sharding.registry import rule_for
from shardplan.trace.result import Trace

POSITIONS = "position_ids"
_SCANS = ("conv", "cum", "select", "unbind", "lstm", "gru", "rnn")


def describe_leak(traced: Trace) -> str | None:
    """Why the model cannot be given packed rows, if it cannot."""
    if (node := _first_leak(traced)) is None:
        return None
    return (
        f"The documents of a packed row would see each other: {node.op.kind} in module "
        f"{node.module or '(the model itself)'!r} runs along the sequence, and {POSITIONS} does "
        'not stop it where a document starts. Plan with batch.masking = "padded" and one document '
        'a row, or with "none" to train on joined text as it is.'
    )


def _first_leak(traced: Trace) -> Node | None:
    graph, positions = traced.graph, traced.inputs.tensors.get(POSITIONS)
    if positions is None or not isinstance(length := positions.shape[-1], str):
        return None
    activations = graph.descendants(graph.parameters.values())
    activations &= graph.descendants(graph.inputs.values())
    boundaries = _boundaries(graph, activations)
    masked = (node for node in graph.nodes if not boundaries.isdisjoint(node.inputs))
    aware = {node.module for node in masked if not activations.isdisjoint(node.inputs)}
    # What comes after the last weight is the loss, which shifts and sums over tokens by design.
    weights = set(graph.parameters.values())
    weighted = [n for n in graph.nodes if not weights.isdisjoint(n.inputs)]
    fixed = graph.types[graph.inputs[POSITIONS]].shape[-1]
    for index in graph.ancestors(value for node in weighted for value in node.outputs):
        node = graph.nodes[index]
        # No mask on its input or output can stop a convolution's window.
        is_aware = node.module in aware or node.module.rpartition(".")[0] in aware - {""}
        if is_aware and not node.op.kind.startswith("conv"):
            continue
        if isinstance(fixed, int) and not node.op.kind.startswith(_SCANS):
            continue  # A loop over tokens has fixed the length, which a width may now equal.
        for slot, value in enumerate(node.inputs):
            if value in activations and _runs_along(
                node.op, slot, partial(_is_length, length, fixed)
            ):
                return node
    return None


def _boundaries(graph: Graph, activations: set[int]) -> set[int]:
    """The values that are made from comparisons of positions, and from no weight."""
    from_positions = graph.descendants([graph.inputs[POSITIONS]]) - activations
    tests = [value for value in from_positions if graph.types[value].dtype == "bool"]
    return graph.descendants(tests) - activations


def _is_length(name: str, fixed: Size, size: Size) -> bool:
    """Where rows are flattened into the sequence, tokens are only routed, as to experts."""
    if isinstance(fixed, int):
        return size == fixed
    return mentions(size, name) and not mentions(size, BATCH)


def _runs_along(op: Op, slot: int, is_length: Callable[[Size], bool]) -> bool:
    """Whether a result's token depends on another token of this input. The op's sharding rule
    tells: a dim whose elements stay apart can be split, and is still there afterwards."""
    dims = [dim for dim, size in enumerate(op.inputs[slot].shape) if is_length(size)]
    rule = rule_for(op, 1) if dims else None
    if rule is None or _keeps_tokens_apart(op):
        return False
    kept = {factor for output in rule.outputs for dim in output for factor in dim} - rule.whole
    return any(kept.isdisjoint(rule.inputs[slot][dim]) for dim in dims)


def _keeps_tokens_apart(op: Op) -> bool:
    """Ops whose rules keep a dim whole for other reasons."""
    if op.kind.startswith("conv"):
        return set(op.shape("weight")[2:]) == {1}
    return op.kind in ("view", "reshape", "flatten", "unflatten") or op.kind.endswith("_like")
