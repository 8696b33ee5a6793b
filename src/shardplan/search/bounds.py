"""A quick lower bound on a space's step time, and on the time of each choice in it.

Given a price for the link's time and one for memory (see `charges`), a plan's cost is a sum of
terms over single groups and pairs of groups. Passing messages between them (MPLP: Globerson and
Jaakkola, 2007) shifts cost about until the terms' minima add up to a tight bound. Any prices give
a bound; cutting planes (Kelley, 1960) find good ones. What is left over in a term is the least that
its choice adds, so many choices can be ruled out before a solver sees them.

Activations take no memory here, so the bound also holds for more micro-batches.
"""

import math
from dataclasses import dataclass

import numpy as np

from shardplan.search.charges import PARTS, Charges, Table, Ways
from shardplan.search.space import Link, Space, Use
from shardplan.sharding.layout import Layout

_SWEEPS = 30
_SETTLED = 1e-4
_PRICINGS = 10
_CLOSE_ENOUGH = 1.01
_LINK_PRICES = np.linspace(0, 1, 11)
_MEMORY_PRICES = np.array([0, *(2.0**n * m for n in range(-9, 5) for m in (1, 1.25, 1.5, 1.75))])
"""Of all memory, in step times."""
_EFFORT_PER_PAIR = 3e-6
_EFFORT_PER_USE = 4e-4

Prices = tuple[float, ...]


@dataclass
class Pruned:
    options: list[list[int]]
    """Per group, the options that remain."""
    pairs: dict[tuple[Link, Use], list[tuple[Layout, Layout]]]
    """Per use across two groups, the pairs of layouts that remain."""

    @property
    def size(self) -> int:
        return sum(map(len, self.options)) + sum(map(len, self.pairs.values()))


@dataclass(eq=False)
class _Edge:
    link: Link
    use: Use
    charges: Table
    least: Table
    """Per pair of options, a bound on the plans that take both."""

    def __post_init__(self) -> None:
        self.first, self.second = self.link.source.group, self.use.needs.group


class Bounds:
    def __init__(self, space: Space, cutoff: float, limit: float = math.inf) -> None:
        """Options that cannot come in under `cutoff` within `limit` bytes are dropped at once."""
        self.space, self.seconds = space, 0.0
        charges = Charges(space, limit)
        self._singles, self._ways = charges.of_ops(), charges.of_weights()
        self._alive = [np.arange(count) for count in space.options]
        self._least = [np.zeros(count) for count in space.options]
        """Per group and option, a bound on the plans that take it."""
        self._edges: list[_Edge] = []
        if sum(ways.charges[-1].min() for ways in self._ways) > 1:
            self.seconds = math.inf
        else:
            self._tighten(cutoff)
        if self.seconds < cutoff:
            self._drop_options(cutoff)
            for link in (link for kind in space.kinds for link in kind.links):
                for use in link.uses:
                    self._add_use(charges, link, use)
            self._tighten(cutoff)
        pairs = sum(edge.least.size for edge in self._edges)
        self.effort = _EFFORT_PER_USE * len(self._edges) + _EFFORT_PER_PAIR * pairs
        """In CP-SAT's deterministic seconds, roughly."""

    def _drop_options(self, cutoff: float) -> None:
        alive = self._alive = [np.flatnonzero(least <= cutoff) for least in self._least]
        self._least = [least[alive[group]] for group, least in enumerate(self._least)]
        self._singles = [table[:, alive[group]] for group, table in enumerate(self._singles)]
        self._ways = [Ways(each.group, each.charges[:, alive[each.group]]) for each in self._ways]

    def _add_use(self, charges: Charges, link: Link, use: Use) -> None:
        first, second = link.source.group, use.needs.group
        table = charges.of_use(link, use, self._alive[first], self._alive[second])
        if first == second:
            self._singles[first] += table
        else:
            self._edges.append(_Edge(link, use, table, np.zeros(table.shape[1:])))

    def _tighten(self, cutoff: float) -> None:
        """Try next the prices at which the best of the plans seen so far costs most."""
        prices: Prices = (0, 0, 0)
        tried, grid, ceiling = set[Prices](), None, np.array(math.inf)
        while prices not in tried and len(tried) < _PRICINGS:
            tried.add(prices)
            charge = self._charge_of(self._cheapest(prices, cutoff), prices)
            self.seconds = max(self.seconds, *(float(least.min()) for least in self._least))
            axes = _LINK_PRICES, _LINK_PRICES, _MEMORY_PRICES * self.seconds
            grid = grid or np.meshgrid(*axes, indexing="ij")
            ceiling = np.minimum(ceiling, _cost(charge, grid) - grid[-1])
            if self.seconds >= cutoff or ceiling.max() <= self.seconds * _CLOSE_ENOUGH:
                return
            prices = tuple(float(axis.flat[ceiling.argmax()]) for axis in grid)

    def _cheapest(self, prices: Prices, cutoff: float) -> list[int]:
        """Raise the bounds by what these prices prove. Returns a cheap option for each group."""
        costs = [_cost(table, prices) for table in self._singles]
        for ways in self._ways:
            costs[ways.group] += _cost(ways.charges, prices).min(1)
        costs[0] -= prices[-1]
        tables = {edge: _cost(edge.charges, prices) for edge in self._edges}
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

    def _charge_of(self, choice: list[int], prices: Prices) -> Table:
        charge = np.zeros(PARTS)
        for table, option in zip(self._singles, choice, strict=True):
            charge += table[:, option]
        for ways in self._ways:
            table = ways.charges[:, choice[ways.group]]
            charge += table[:, _cost(table, prices).argmin()]
        for edge in self._edges:
            charge += edge.charges[:, choice[edge.first], choice[edge.second]]
        return charge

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
            sources = (edge.link.source.layouts[o] for o in self._alive[edge.first][rows].tolist())
            targets = (
                edge.use.needs.layouts[o] for o in self._alive[edge.second][columns].tolist()
            )
            remaining[edge.link, edge.use] = list(dict.fromkeys(zip(sources, targets, strict=True)))
        return Pruned(
            [alive[kept].tolist() for alive, kept in zip(self._alive, keep, strict=True)], remaining
        )


def _cost(charges: Table, prices: "Prices | tuple[Table, ...]") -> Table:
    # No matrix product: its rounding differs between processors.
    return charges[0] + charges[1] * prices[0] + charges[2] * prices[1] + charges[3] * prices[2]


def _pass_messages(costs: list[Table], tables: dict[_Edge, Table], cutoff: float) -> float:
    """Shifts cost from the tables to the groups, in place, and returns the bound."""
    bound = earlier = float(sum(cost.min() for cost in costs))
    for sweep in range(_SWEEPS if tables else 0):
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
            if bound > cutoff or bound - earlier <= _SETTLED * abs(bound):
                break
            earlier = bound
    return bound
