"""Lets a graph with symbolic sizes serve a size of 1, where the model computes the same there."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from shardplan.graph.ir import Graph, map_arguments
from shardplan.graph.sizes import Sizes, Symbolic, evaluate, symbol

_RESHAPES = {"view", "reshape"}
_SAME_IF_SAME_SHAPE = {*_RESHAPES, "expand", "slice", "alias", "contiguous", "clone", "repeat"}


def extended_to(general: Graph, special: Graph, sizes: Sizes) -> Graph | None:
    """`general`, also holding wherever `special` does, if the two agree at `sizes`.

    Libraries often test for one row only to skip an `expand` that would change nothing.
    """
    numbers: dict[Hashable, int] = {}
    if general.bounds:
        return None
    if _recipes(general, sizes, numbers) != _recipes(special, sizes, numbers):
        return None
    case = " and ".join(map(repr, special.guards))
    guards = [g if evaluate(g, sizes) else symbol(f"{g!r} or {case}") for g in general.guards]
    return replace(general, guards=tuple(guards))


def have_same_values(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(
        tensor is second[name] or (not tensor.is_meta and tensor.equal(second[name]))
        for name, tensor in first.items()
    )


def _recipes(graph: Graph, sizes: Sizes, numbers: dict[Hashable, int]) -> list[Hashable]:
    """For each result, a number that is equal for values that are computed alike."""

    def concrete(argument: Any) -> Any:
        return map_arguments(argument, lambda x: evaluate(x, sizes) if type(x) is Symbolic else x)

    tables = (graph.inputs, graph.parameters, graph.buffers, graph.constants)
    recipes: dict[int, Hashable] = {v: name for table in tables for name, v in table.items()}
    for node in graph.nodes:
        op = node.op
        before, after = ([concrete(t.shape) for t in types] for types in (op.inputs, op.outputs))
        operands = tuple(recipes[value] for value in node.inputs)
        if op.kind in _SAME_IF_SAME_SHAPE and before == after:
            recipes[node.outputs[0]] = operands[0]
            continue
        call = after if op.kind in _RESHAPES else (op.name, concrete([*op.args.values()]))
        for position, value in enumerate(node.outputs):
            recipes[value] = numbers.setdefault((repr(call), operands, position), len(numbers))
    results = [graph.loss, *graph.outputs, *graph.updates.values()]
    return [recipes[value] for value in results if value is not None]
