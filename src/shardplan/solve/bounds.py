"""A lower bound on a space's step time, and on what each choice adds to it.

Without the memory limit, the time is a sum of terms over single groups and pairs of groups.
Passing messages between them (MPLP: Globerson and Jaakkola, 2007) shifts cost about until the
terms' minima add up to a tight bound. What is left over in a term is the least that its choice
costs above that bound, so most choices can be ruled out before CP-SAT sees them.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardplan.solve.space import Kind, Link, Space, Use, Weight
from shardplan.solve.traffic import traffic
from shardplan.spmd.layout import Layout

Table = NDArray[np.float64]
_SWEEPS = 30
_EFFORT = 0.02
_EFFORT_PER_PAIR = 2e-6


@dataclass
class Pruned:
    options: list[list[int]]
    """Per group, the options that remain."""
    pairs: dict[tuple[Link, Use], list[tuple[Layout, Layout]]]
    """Per use across two groups, the pairs of layouts that remain."""


@dataclass
class _Edge:
    link: Link
    use: Use
    table: Table


class Bounds:
    def __init__(self, space: Space, cutoff: float) -> None:
        """Options that cannot come in under `cutoff` are dropped at once."""
        self.space = space
        self._costs = self._single_costs()
        self._edges: list[_Edge] = []
        self.seconds = sum(costs.min() for costs in self._costs)
        slack = max(cutoff - self.seconds, 0)
        self._alive = [np.flatnonzero(costs - costs.min() <= slack) for costs in self._costs]
        self._costs = [costs[alive] for costs, alive in zip(self._costs, self._alive, strict=True)]
        if slack:
            for link in (link for kind in space.kinds for link in kind.links):
                for use in link.uses:
                    self._add_use(link, use)
            self._pass_messages(cutoff)
        self.effort = _EFFORT + _EFFORT_PER_PAIR * sum(edge.table.size for edge in self._edges)
        """In CP-SAT's deterministic seconds, roughly."""

    def _single_costs(self) -> list[Table]:
        space = self.space
        costs = [np.zeros(count) for count in space.options]
        for kind in space.kinds:
            for index in kind.nodes:
                seconds = [
                    space.pricer.op(strategy).seconds for strategy in space.strategies[index]
                ]
                costs[space.group_of[index]] += space.micro_batches * kind.count * np.array(seconds)
            for weight in kind.weights:
                layouts = weight.layout.layouts
                least = {at: self._least_for(kind, weight, at) for at in dict.fromkeys(layouts)}
                costs[weight.layout.group] += np.array([least[layout] for layout in layouts])
        return costs

    def _least_for(self, kind: Kind, weight: Weight, layout: Layout) -> float:
        space, options = self.space, []
        # Nothing hides the first segment's traffic, nor any on a CPU.
        exposed = len(weight.names) if space.pricer.on_gloo else kind is space.sequence[0]
        for storage, cost in space.storages(weight, layout):
            load = traffic(space, weight, storage, cost)
            count = space.micro_batches * space.pricer.on_gloo
            options.append(
                len(weight.names) * load.serial_s
                + exposed * load.least_seconds(count, len(kind.weights))
            )
        return min(options)

    def _add_use(self, link: Link, use: Use) -> None:
        space, first, second = self.space, link.source.group, use.needs.group
        sources = [link.source.layouts[option] for option in self._alive[first]]
        targets = [use.needs.layouts[option] for option in self._alive[second]]
        # Readers that need the same layout share its cost, so each is charged a part.
        scale = space.micro_batches * link.count / len(link.uses)

        def seconds(source: Layout, target: Layout) -> float:
            return 0 if source == target else scale * space.conversion(link, source, target).seconds

        if first == second:
            self._costs[first] += np.array(list(map(seconds, sources, targets)))
            return
        rows, columns = (
            {at: i for i, at in enumerate(dict.fromkeys(side))} for side in (sources, targets)
        )
        table = np.array(
            [[seconds(source, target) for target in columns] for source in rows], float
        )
        places = np.ix_([rows[at] for at in sources], [columns[at] for at in targets])
        self._edges.append(_Edge(link, use, table[places]))

    def _pass_messages(self, cutoff: float) -> None:
        costs = self._costs
        for sweep in range(_SWEEPS):
            for edge in self._edges[:: -1 if sweep % 2 else 1]:
                first, second = edge.link.source.group, edge.use.needs.group
                joint = edge.table + costs[first][:, None] + costs[second]
                # Each sweep carries all that is known in its own direction.
                if sweep % 2:
                    costs[first] = joint.min(1) * 0.75
                    costs[second] = (joint - costs[first][:, None]).min(0)
                    costs[first] = (joint - costs[second]).min(1)
                else:
                    costs[second] = joint.min(0) * 0.75
                    costs[first] = (joint - costs[second]).min(1)
                    costs[second] = (joint - costs[first][:, None]).min(0)
                edge.table = joint - costs[first][:, None] - costs[second]
            self.seconds = float(sum(each.min() for each in costs))
            if self.seconds > cutoff:
                return

    def prune(self, cutoff: float) -> Pruned:
        """All that may be part of a plan that takes at most `cutoff`."""
        slack = cutoff - self.seconds
        excess = [costs - costs.min() for costs in self._costs]
        keep = [each <= slack for each in excess]
        allowed = {}
        for edge in self._edges:
            first, second = edge.link.source.group, edge.use.needs.group
            allowed[id(edge)] = edge.table + excess[first][:, None] + excess[second] <= slack
        for edge in [*self._edges, *reversed(self._edges)] * 2:
            first, second = edge.link.source.group, edge.use.needs.group
            pairs = allowed[id(edge)] = allowed[id(edge)] & keep[first][:, None] & keep[second]
            keep[first], keep[second] = pairs.any(1), pairs.any(0)
        remaining = {}
        for edge in self._edges:
            first, second = edge.link.source.group, edge.use.needs.group
            rows, columns = np.nonzero(allowed[id(edge)] & keep[first][:, None] & keep[second])
            sources = (edge.link.source.layouts[option] for option in self._alive[first][rows])
            targets = (edge.use.needs.layouts[option] for option in self._alive[second][columns])
            remaining[edge.link, edge.use] = list(dict.fromkeys(zip(sources, targets, strict=True)))
        return Pruned(
            [alive[kept].tolist() for alive, kept in zip(self._alive, keep, strict=True)], remaining
        )
