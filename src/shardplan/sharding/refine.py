"""Cuts every dim of a graph into atoms, finely enough for all the ops that touch it."""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise

from shardplan.ir.graph import Graph, Node, Op
from shardplan.ir.sizes import Size, product, quotient
from shardplan.sharding.layout import Atoms
from shardplan.sharding.rule import Dim, Rule

Parts = tuple[Size, ...]
TensorParts = tuple[Parts, ...]


def refine(graph: Graph, rules: Mapping[Op, Rule]) -> list[Atoms]:
    """Spread each op's factors to its neighbours until nothing changes.

    Where two ops factor a dim in ways that have no common refinement, the first one wins.
    """
    parts = [tuple(_undivided(size) for size in kind.shape) for kind in graph.types]
    waiting = deque(range(len(graph.nodes)))
    queued = set(waiting)
    memo: dict[object, tuple[TensorParts, ...]] = {}
    while waiting:
        index = waiting.popleft()
        queued.remove(index)
        node = graph.nodes[index]
        before = tuple(parts[value] for value in _operands(node))
        if (node.op, before) not in memo:
            memo[node.op, before] = unify(rules[node.op], before)[0]
        for value, old, new in zip(_operands(node), before, memo[node.op, before], strict=True):
            if new != old and parts[value] == old:
                parts[value] = new
                readers = [reader for reader, _ in graph.consumers.get(value, ())]
                for neighbour in [graph.producers.get(value, index), *readers]:
                    if neighbour not in queued:
                        queued.add(neighbour)
                        waiting.append(neighbour)
    shared = {tensor: Atoms(tensor) for tensor in set(parts)}
    return [shared[tensor] for tensor in parts]


def unify(
    rule: Rule, tensors: Sequence[TensorParts]
) -> tuple[tuple[TensorParts, ...], dict[str, Parts], set[str]]:
    """Refine an op's tensors and its factors against each other.

    Returns the tensors' atoms, the factors' atoms, and the factors that cannot be split because
    they disagree with a tensor.
    """
    terms = rule.inputs + rule.outputs
    clashing: set[str] = set()
    while True:
        factors = {name: _undivided(size) for name, size in rule.sizes.items()}
        refined = [list(tensor) for tensor in tensors]
        dims = [
            (tensor, d, dim)
            for tensor, term in zip(refined, terms, strict=True)
            for d, dim in enumerate(term)
            if not set(dim) <= rule.whole | clashing
        ]
        clash = _settle(dims, factors, rule.whole | clashing)
        if clash is None:
            return tuple(map(tuple, refined)), factors, clashing
        clashing.update(clash)


def cut_among(atoms: Parts, sizes: Sequence[Size]) -> list[Parts]:
    """Hand a dim's atoms to its factors."""
    remaining, shares = list(atoms), []
    for size in sizes:
        share: list[Size] = []
        while product(share) != size:
            share.append(remaining.pop(0))
        shares.append(tuple(share))
    return shares


def _settle(
    dims: list[tuple[list[Parts], int, Dim]], factors: dict[str, Parts], whole: frozenset[str]
) -> Dim | None:
    """Refine in place until stable. Returns the factors of a dim that cannot be refined."""
    changed = True
    while changed:
        changed = False
        for tensor, d, dim in dims:
            wanted = tuple(size for name in dim for size in factors[name])
            common = _common_refinement(tensor[d], wanted)
            if common is None:
                return dim
            tensor[d] = common
            shares = cut_among(common, [product(factors[name]) for name in dim])
            for name, share in zip(dim, shares, strict=True):
                if name not in whole and share != factors[name]:
                    factors[name], changed = share, True
    return None


@cache
def _common_refinement(a: Parts, b: Parts) -> Parts | None:
    if a == b:
        return a
    prefixes = {p for parts in (a, b) for p in accumulate(parts, lambda x, y: product((x, y)))}
    atoms = [quotient(high, low) for low, high in pairwise([1, *sorted(prefixes, key=_growth)])]
    return None if None in atoms else tuple(atom for atom in atoms if atom is not None)


def _growth(size: Size) -> tuple[int, int, str]:
    if isinstance(size, int):
        return 0, size, ""
    return len(size.terms), size.coefficient, repr(size)


def _undivided(size: Size) -> Parts:
    return () if size == 1 else (size,)


def _operands(node: Node) -> tuple[int, ...]:
    return node.inputs + node.outputs
