"""Recognises the attention masks that a kernel needs no tensor for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardplan.graph.ir import Graph, leaves
from shardplan.graph.sizes import BATCH, Sizes, Symbolic, evaluate, symbol
from shardplan.kernels.calls import interpret

_SHORTEST_CHECKED = 64
_LONGEST_CHECKED = 16_384


@dataclass(frozen=True)
class Pattern:
    is_causal: bool
    """False for a mask that hides nothing."""
    guards: tuple[Symbolic, ...]
    """What the lengths must meet for the mask to have this pattern."""


def mask_pattern(graph: Graph, sizes: Sizes, mask: int) -> Pattern | None:
    """The pattern of a mask that depends on nothing but sizes, if it is causal or empty."""
    nodes = [graph.nodes[index] for index in graph.ancestors([mask])]
    made = {value for node in nodes for value in node.outputs}
    if mask not in made or any(n.op.random or not made.issuperset(n.inputs) for n in nodes):
        return None
    # A window or a chunk shows once the sequence is longer than any number in the mask's code.
    numbers = [abs(x) for n in nodes for x in leaves([*n.op.args.values()]) if type(x) is int]
    telling = max([_SHORTEST_CHECKED, *(2 * number for number in numbers if number < 2**31)])
    lengths = {name: size for name, size in sizes.items() if name != BATCH}
    planned = {name: min(size, telling) for name, size in lengths.items()}
    if telling == _SHORTEST_CHECKED:
        # The lengths differ, so that a mask between two sequences is not taken for causal.
        trial = {name: telling + i for i, name in enumerate(lengths)}
        if pattern := _pattern_at(graph, mask, [trial, planned], ()):
            return pattern
    guards = [symbol(f"{name} <= {size}") for name, size in lengths.items() if size < telling]
    return _pattern_at(graph, mask, [planned], tuple(guards))


def _pattern_at(
    graph: Graph, mask: int, trials: list[dict[str, int]], guards: tuple[Symbolic, ...]
) -> Pattern | None:
    shape = graph.types[mask].shape
    causal = empty = True
    for lengths in (*trials, {name: min(size, 3) for name, size in trials[-1].items()}):
        sizes = {**lengths, BATCH: 2}
        if len(shape) < 2 or max(evaluate(size, sizes) for size in shape) > _LONGEST_CHECKED:
            return None
        try:
            (values,) = interpret(graph, [mask], {}, sizes, torch.device("cpu"), {})
        except (RuntimeError, IndexError):
            if lengths in trials:
                return None
            continue  # The model cannot run so short a sequence.
        allowed = _allowed(values)
        if allowed is None:
            return None
        empty &= bool(allowed.all())
        lower = torch.ones(allowed.shape[-2:], dtype=torch.bool).tril()
        causal &= shape[-2] == shape[-1] != 1 and bool((allowed == lower).all())
    return Pattern(causal, guards) if causal or empty else None


def _allowed(mask: Tensor) -> Tensor | None:
    """Which positions may be attended to, or None for a mask that is a bias."""
    if not mask.is_floating_point():
        return mask
    allowed = mask == 0
    return allowed if (allowed | (mask <= torch.finfo(mask.dtype).min)).all() else None
