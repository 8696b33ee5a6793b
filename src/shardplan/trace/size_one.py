"""Lets a graph with symbolic sizes serve a size of 1, where the model computes the same there."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from shardplan.ir.graph import Graph, leaves, map_arguments
from shardplan.ir.sizes import BATCH, Sizes, Symbolic, evaluate, mentions, symbol

_RESHAPES = {"view", "reshape"}
_SAME_IF_SAME_SHAPE = {*_RESHAPES, "expand", "slice", "alias", "contiguous", "clone", "repeat"}


def extended_to(general: Graph, special: Graph, sizes: Sizes, is_whole_step: bool) -> Graph | None:
    """`general`, also holding wherever `special` does, if the two agree at `sizes`.

    Libraries often test for one row only to skip an `expand` that would change nothing.
    """
    # A length could equal one of the model's widths by chance, but not at two lengths.
    longer = {name: size if size == 1 else 2 * size + 1 for name, size in sizes.items()}
    trials = [sizes, longer] if special.holds_for(longer) else [sizes]
    # A micro-batch of one row is to be squeezed as its whole step would be, which is not at all.
    is_part = not is_whole_step and [name for name in sizes if sizes[name] == 1] == [BATCH]
    if general.bounds or not all(compute_alike(general, special, at, not is_part) for at in trials):
        return None
    case = " and ".join(map(repr, special.guards))
    guards = [g if evaluate(g, sizes) else symbol(f"{g!r} or {case}") for g in general.guards]
    return replace(general, guards=tuple(guards))


def squeeze_guards(graph: Graph) -> tuple[Symbolic, ...]:
    """What the rows of a whole step must meet, for no `squeeze` to drop their dim."""
    guards = set()
    for op in {node.op for node in graph.nodes if node.op.kind.startswith("squeeze")}:
        shape, dims = op.inputs[0].shape, op.args.get("dim")
        for size in shape if dims is None or not shape else [shape[dim] for dim in leaves(dims)]:
            if mentions(size, BATCH) and not any(mentions(size, name) for name in graph.bounds):
                guards.add(symbol(f"{size!r} != 1"))
    return tuple(sorted(guards, key=repr))


def compute_alike(first: Graph, second: Graph, sizes: Sizes, by_shape: bool = True) -> bool:
    """Without `by_shape`, it is enough that they make the same calls."""
    numbers: dict[Hashable, int] = {}
    ours, theirs = (_recipes(g, g.with_bounds(sizes), numbers, by_shape) for g in (first, second))
    return ours == theirs


def have_same_values(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(
        tensor is second[name] or (not tensor.is_meta and tensor.equal(second[name]))
        for name, tensor in first.items()
    )


def _concrete(sizes: Sizes, leaf: Any) -> Any:
    value = evaluate(leaf, sizes) if type(leaf) is Symbolic else leaf
    # Symbolic arithmetic may be reordered, and then rounds otherwise.
    return float(f"{value:.12g}") if isinstance(value, float) else value


def _recipes(
    graph: Graph, sizes: Sizes, numbers: dict[Hashable, int], by_shape: bool
) -> list[Hashable]:
    """For each result, a number that is equal for values that are computed alike."""

    def concrete(argument: Any) -> Any:
        return map_arguments(argument, partial(_concrete, sizes))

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
        text = repr((call, after) if by_shape else call)
        for position, value in enumerate(node.outputs):
            recipes[value] = numbers.setdefault((text, operands, position), len(numbers))
    results = [graph.loss, *graph.outputs, *graph.updates.values()]
    return [recipes[value] for value in results if value is not None]
