"""A quick lower bound on a space's step time, and on the time of each choice in it.

It is a Lagrangian relaxation. Given multipliers for the slowest link's time and for memory (see
`lagrangian`), a plan's cost is a sum of terms over single groups and over pairs of groups. Message
passing (MPLP: Globerson and Jaakkola, 2007) moves cost between the terms until their minima add up
to a tight bound. Any multipliers give a bound, and cutting planes (Kelley, 1960) find good ones.
What is left over in a term is the least that its option adds, so many options can be ruled out.

Activations take no memory here, so the bound also holds for more micro-batches.
"""

import math
from dataclasses import dataclass

import numpy as np

from shardplan.search import constants
from shardplan.search.bounds.lagrangian import PARTS, LagrangianTerms, StorageOptions, Table
from shardplan.search.space import Flow, Space, Use
from shardplan.sharding.layout import Layout

_LINK_MULTIPLIERS = np.linspace(0, 1, 11)
_MEMORY_MULTIPLIERS = np.array(
    [0, *(2.0**n * m for n in range(-9, 5) for m in (1, 1.25, 1.5, 1.75))]
)
"""For the whole memory limit, in step times."""

Multipliers = tuple[float, ...]


@dataclass
class Pruned:
    options: list[list[int]]
    """Per group, the options that remain."""
    pairs: dict[tuple[Flow, Use], list[tuple[Layout, Layout]]]
    """Per use across two groups, the pairs of layouts that remain."""

    @property
    def size(self) -> int:
        return sum(map(len, self.options)) + sum(map(len, self.pairs.values()))


@dataclass(eq=False)
class _Edge:
    flow: Flow
    use: Use
    terms: Table
    least: Table
    """Per pair of options, a bound on the plans that take both."""

    def __post_init__(self) -> None:
        self.first, self.second = self.flow.source.group, self.use.needs.group


class Bounds:
    def __init__(self, space: Space, cutoff: float, limit: float = math.inf) -> None:
        """Options that cannot come in under `cutoff` within `limit` bytes are dropped at once."""
        self.space, self.seconds = space, 0.0
        terms = LagrangianTerms(space, limit)
        self._singles, self._storages = terms.of_ops(), terms.of_weights()
        self._alive = [np.arange(count) for count in space.options]
        self._least = [np.zeros(count) for count in space.options]
        """Per group and option, a bound on the plans that take it."""
        self._edges: list[_Edge] = []
        if sum(storages.terms[-1].min() for storages in self._storages) > 1:
            self.seconds = math.inf
        else:
            self._tighten(cutoff)
        if self.seconds < cutoff:
            self._drop_options(cutoff)
            for flow in (flow for block in space.block_types for flow in block.flows):
                for use in flow.uses:
                    self._add_use(terms, flow, use)
            self._tighten(cutoff)
        pairs = sum(edge.least.size for edge in self._edges)
        self.effort = (
            constants.EFFORT_PER_USE * len(self._edges) + constants.EFFORT_PER_PAIR * pairs
        )
        """In CP-SAT's deterministic seconds, roughly."""

    def _drop_options(self, cutoff: float) -> None:
        alive = self._alive = [np.flatnonzero(least <= cutoff) for least in self._least]
        self._least = [least[alive[group]] for group, least in enumerate(self._least)]
        self._singles = [table[:, alive[group]] for group, table in enumerate(self._singles)]
        self._storages = [
            StorageOptions(each.group, each.terms[:, alive[each.group]]) for each in self._storages
        ]

    def _add_use(self, terms: LagrangianTerms, flow: Flow, use: Use) -> None:
        first, second = flow.source.group, use.needs.group
        table = terms.of_use(flow, use, self._alive[first], self._alive[second])
        if first == second:
            self._singles[first] += table
        else:
            self._edges.append(_Edge(flow, use, table, np.zeros(table.shape[1:])))

    def _tighten(self, cutoff: float) -> None:
        """Try next the multipliers at which the best of the plans seen so far costs most."""
        multipliers: Multipliers = (0, 0, 0)
        tried, grid, ceiling = set[Multipliers](), None, np.array(math.inf)
        while multipliers not in tried and len(tried) < constants.MULTIPLIERS_TRIED:
            tried.add(multipliers)
            summed = self._terms_of(self._cheapest(multipliers, cutoff), multipliers)
            self.seconds = max(self.seconds, *(float(least.min()) for least in self._least))
            axes = _LINK_MULTIPLIERS, _LINK_MULTIPLIERS, _MEMORY_MULTIPLIERS * self.seconds
            grid = grid or np.meshgrid(*axes, indexing="ij")
            ceiling = np.minimum(ceiling, _cost(summed, grid) - grid[-1])
            if (
                self.seconds >= cutoff
                or ceiling.max() <= self.seconds * constants.BOUND_CLOSE_ENOUGH
            ):
                return
            multipliers = tuple(float(axis.flat[ceiling.argmax()]) for axis in grid)

    def _cheapest(self, multipliers: Multipliers, cutoff: float) -> list[int]:
        """Raise the bounds by what these multipliers prove. Returns each group's cheap option."""
        costs = [_cost(table, multipliers) for table in self._singles]
        for storages in self._storages:
            costs[storages.group] += _cost(storages.terms, multipliers).min(1)
        costs[0] -= multipliers[-1]
        tables = {edge: _cost(edge.terms, multipliers) for edge in self._edges}
        bound = _pass_messages(costs, tables, cutoff)
        for least, cost in zip(self._least, costs, strict=True):
            np.maximum(least, cost + (bound - cost.min()), out=least)
        later: list[list[tuple[int, Table]]] = [[] for _ in costs]
        for edge, table in tables.items():
            if edge.first < edge.second:
                later[edge.first].append((edge.second, table))
            else:
                later[edge.second].append((edge.first, table.T))
        choice = []
        for cost, neighbours in zip(costs, later, strict=True):
            choice.append(int(cost.argmin()))
            for group, table in neighbours:
                costs[group] += table[choice[-1]]
        return choice

    def _terms_of(self, choice: list[int], multipliers: Multipliers) -> Table:
        summed = np.zeros(PARTS)
        for table, option in zip(self._singles, choice, strict=True):
            summed += table[:, option]
        for storages in self._storages:
            table = storages.terms[:, choice[storages.group]]
            summed += table[:, _cost(table, multipliers).argmin()]
        for edge in self._edges:
            summed += edge.terms[:, choice[edge.first], choice[edge.second]]
        return summed

    def prune(self, cutoff: float) -> Pruned:
        """All that may be part of a plan that takes at most `cutoff`."""
        keep = [least <= cutoff for least in self._least]
        allowed = {edge: edge.least <= cutoff for edge in self._edges}
        for edge in [*self._edges, *reversed(self._edges)] * 2:
            allowed[edge] &= keep[edge.first][:, None] & keep[edge.second]
            keep[edge.first] &= allowed[edge].any(1)
            keep[edge.second] &= allowed[edge].any(0)
        remaining = {}
        for edge, pairs in allowed.items():
            rows, columns = np.nonzero(pairs & keep[edge.first][:, None] & keep[edge.second])
            sources = (edge.flow.source.layouts[o] for o in self._alive[edge.first][rows].tolist())
            targets = (
                edge.use.needs.layouts[o] for o in self._alive[edge.second][columns].tolist()
            )
            remaining[edge.flow, edge.use] = list(dict.fromkeys(zip(sources, targets, strict=True)))
        return Pruned(
            [alive[kept].tolist() for alive, kept in zip(self._alive, keep, strict=True)], remaining
        )


def _cost(terms: Table, multipliers: "Multipliers | tuple[Table, ...]") -> Table:
    # No matrix product: its rounding differs between processors.
    return (
        terms[0] + terms[1] * multipliers[0] + terms[2] * multipliers[1] + terms[3] * multipliers[2]
    )


def _pass_messages(costs: list[Table], tables: dict[_Edge, Table], cutoff: float) -> float:
    """Shifts cost from the tables to the groups, in place, and returns the bound."""
    bound = earlier = float(sum(cost.min() for cost in costs))
    if not tables:
        return bound
    for sweep in range(constants.MESSAGE_SWEEPS):
        for edge in reversed(tables) if sweep % 2 else tables:
            # Each sweep carries most of what is known in its own direction.
            behind, ahead = (edge.second, edge.first) if sweep % 2 else (edge.first, edge.second)
            table = tables[edge].T if sweep % 2 else tables[edge]
            joint = table + costs[behind][:, None] + costs[ahead]
            others = bound - costs[behind].min() - costs[ahead].min()
            least = edge.least.T if sweep % 2 else edge.least
            np.maximum(least, joint + others, out=least)
            costs[behind] = (joint - joint.min(0) * 0.75).min(1)
            joint -= costs[behind][:, None]
            costs[ahead] = joint.min(0)
            np.subtract(joint, costs[ahead], out=table)
            bound = float(others + costs[behind].min() + costs[ahead].min())
        if sweep % 2:
            if bound > cutoff or bound - earlier <= constants.MESSAGES_SETTLED * abs(bound):
                break
            earlier = bound
    return bound
