"""Checks a trace in which Python numbers, such as an annealed weight, were left symbolic."""

import re
from collections.abc import Collection, Mapping

from shardplan.compat.torch_private import SYMBOLIC_TYPES
from shardplan.ir.graph import Graph, leaves
from shardplan.ir.sizes import Sizes, mentions
from shardplan.sharding.batching import VALUE_ARGUMENTS
from shardplan.trace.result import Trace
from shardplan.trace.size_one import compute_alike
from shardplan.trace.trees import tree_leaves

_NUMERIC_ARGUMENTS = VALUE_ARGUMENTS | {"exponent", "weight", "scale", "negative_slope", "args"}
"""Those that no sharding rule depends on, as one does on a dim or an index."""


def stands_for(symbolic: Trace, plain: Trace, sizes: Sizes, numbers: Mapping[str, float]) -> bool:
    """Whether `symbolic` computes what `plain` does at the numbers' present values.

    Code can tell a symbol from a number, as by `isinstance`, and may then take another path.
    """
    if any(tree_leaves(symbolic.output, kind) for kind in SYMBOLIC_TYPES):
        return False
    graph = symbolic.graph
    for op in {node.op for node in graph.nodes}:
        structure = [kind.shape for kind in op.outputs]
        structure += [value for name, value in op.args.items() if name not in _NUMERIC_ARGUMENTS]
        if any(mentions(leaf, name) for leaf in leaves(structure) for name in numbers):
            return False
    at = {**sizes, **numbers}
    return graph.holds_for(at) and compute_alike(graph, plain.graph, at)


def pinned(graph: Graph, symbols: Collection[str]) -> set[str]:
    """The symbols whose value the code needed, as `math.exp` and dropout's `p` do."""
    equations = (re.fullmatch(r"\((\w+) == [-+\d.e]+\)", repr(guard)) for guard in graph.guards)
    return {found[1] for found in equations if found and found[1] in symbols}
