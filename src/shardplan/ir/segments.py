"""Cuts a graph into segments, and finds the segments that repeat.

A segment is the unit in which parameters are gathered, gradients reduced and activations
recomputed or offloaded. Repeats are found from the graph's structure. The nesting of modules only
guides where to cut; what they are called never matters.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

from shardplan.ir.graph import Graph, Node
from shardplan.ir.sizes import Size

_PERIODS_TRIED = 64
_TYPICAL_SYMBOL = 64
_MATRICES_IN_A_BLOCK = 12


@dataclass(frozen=True, slots=True)
class Segment:
    nodes: range
    kind: int
    """The index of the first segment with the same ops and the same wiring."""


def find_segments(graph: Graph) -> list[Segment]:
    cutter = _Cutter(graph)
    cuts = sorted({0, len(graph.nodes), *cutter.cuts(range(len(graph.nodes)))})
    kinds: dict[Hashable, int] = {}
    spans = [range(start, stop) for start, stop in pairwise(cuts)]
    return [Segment(span, kinds.setdefault(cutter.wiring(span), i)) for i, span in enumerate(spans)]


def segment_name(graph: Graph, segment: Segment) -> str:
    """The module that holds all of a segment's weights, or its first and last that have any."""
    weights = set(graph.parameters.values())
    nodes = [graph.nodes[index] for index in segment.nodes]
    modules = [node.module for node in nodes if not weights.isdisjoint(node.inputs)]
    paths = [module.split(".") for module in modules or [node.module for node in nodes]]
    shared = paths[0][: min(_shared_depth(paths[0], path) for path in paths)]
    ends = dict.fromkeys(".".join(path) or "(model)" for path in (paths[0], paths[-1]))
    return ".".join(shared) if any(map(str.isdigit, shared)) else " to ".join(ends)


class _Cutter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.weights = set(graph.parameters.values())
        self.paths = [node.module.split(".") if node.module else [] for node in graph.nodes]
        texts: dict[Hashable, int] = {}
        self.tokens = [texts.setdefault(self._likeness(node), len(texts)) for node in graph.nodes]
        matrices = {value for value in self.weights if len(graph.types[value].shape) > 1}
        weighted = (not matrices.isdisjoint(node.inputs) for node in graph.nodes)
        self.matrices_before = list(accumulate(weighted, initial=0))
        self.crossing = self._crossing_bytes()

    def _likeness(self, node: Node) -> Hashable:
        """Blocks are cut alike even where some are frozen, though they are not of one kind."""
        shapes = tuple(kind.shape for kind in (*node.op.inputs, *node.op.outputs))
        is_weight = tuple(value in self.weights for value in node.inputs)
        return node.op.name, repr(node.op.args), shapes, is_weight

    def _crossing_bytes(self) -> list[int]:
        """Before each node, the bytes of the activations that have been made and are yet to be
        read. Masks and position tables do not count: they depend on no weight."""
        graph = self.graph
        change = [0] * (len(graph.nodes) + 1)
        for value in graph.descendants(self.weights) - self.weights:
            if readers := graph.consumers.get(value):
                size = math.prod(map(_typical, graph.types[value].shape))
                change[graph.producers[value] + 1] += size * graph.types[value].item_size
                change[readers[-1][0] + 1] -= size * graph.types[value].item_size
        return list(accumulate(change))

    def wiring(self, span: range) -> Hashable:
        graph = self.graph
        local: dict[int, int] = {}
        return tuple(
            (
                self.tokens[index],
                graph.nodes[index].op.text,
                tuple(local.setdefault(value, len(local)) for value in graph.nodes[index].inputs),
                tuple(local.setdefault(value, len(local)) for value in graph.nodes[index].outputs),
            )
            for index in span
        )

    def cuts(self, span: range) -> Iterator[int]:
        run = self._longest_run(span)
        if run is None:
            yield from self._narrow_points(span)
            return
        cuts = self._block_boundaries(run[1], span) or run
        yield from cuts
        yield from self.cuts(range(span.start, cuts[0]))
        yield from self.cuts(range(cuts[-1], span.stop))

    def _longest_run(self, span: range) -> range | None:
        """The boundaries of the back-to-back repeats that fold away the most nodes."""
        stretches = [
            (start, stop, period)
            for period in _likely_periods(self.tokens, span)
            for start, stop in _periodic_stretches(self.tokens, span, period)
            if self._matrices(start, start + period)
        ]
        for start, stop, period in sorted(stretches, key=lambda s: s[0] + s[2] - s[1]):
            # Any rotation of a block repeats too. Take the one that is cut at the narrowest point.
            starts = range(start, min(start + period, stop - 2 * period + 1))
            second = min((first + period for first in starts), key=self._cut_cost)
            if self._feeds(range(second - period, second), range(second, second + period)):
                return range(second - period, stop + 1, period)
        return None

    def _feeds(self, first: range, second: range) -> bool:
        """Whether one repeat's weights work on the other's result. Projections of one input to
        queries, keys and values repeat too, but side by side."""
        nodes = self.graph.nodes
        reached: set[int] = set()
        for index in range(first.start, second.stop):
            is_reached, has_matrix = (
                reached & {*nodes[index].inputs},
                self._matrices(index, index + 1),
            )
            if is_reached and has_matrix and index in second:
                return True
            if is_reached or (has_matrix and index in first):
                reached.update(nodes[index].outputs)
        return False

    def _block_boundaries(self, cut: int, span: range) -> list[int]:
        """If `cut` ends a block, the boundaries of that block and its siblings. Some of these may
        differ from the rest, as a first block or every other one does."""
        depth = self._depth(cut)
        parent = self.paths[cut][:depth]
        blocks = []
        for path, indices in groupby(span, lambda index: self.paths[index][: depth + 1]):
            members = list(indices)
            if len(path) > depth and path[:depth] == parent:
                blocks.append(range(members[0], members[-1] + 1))
        blocks = [block for block in blocks if self._matrices(block.start, block.stop) > 1]
        for _, group in groupby(pairwise(blocks), lambda pair: pair[0].stop == pair[1].start):
            pairs = list(group)
            if any(before.stop == after.start == cut for before, after in pairs):
                return [pairs[0][0].start, *(after.start for _, after in pairs), pairs[-1][1].stop]
        return []

    def _narrow_points(self, span: range) -> Iterator[int]:
        """Divide a stretch without repeats, between its outermost modules first, until each part
        has few weights."""
        most = max(4, math.isqrt(self.matrices_before[-1]) // 2)
        total = self._matrices(span.start, span.stop)
        if total <= most:
            return

        def cost(index: int) -> tuple[int, bool, int]:
            is_central = total <= 4 * self._matrices(span.start, index) <= 3 * total
            return self._depth(index), not is_central, self.crossing[index]

        cut = min((i for i in span if 0 < self._matrices(span.start, i) < total), key=cost)
        ends = max(self.crossing[span.start], self.crossing[span.stop])
        if total <= _MATRICES_IN_A_BLOCK and self._depth(cut) and self.crossing[cut] > ends > 0:
            return  # The cut would pass through a residual branch.
        yield cut
        yield from self._narrow_points(range(span.start, cut))
        yield from self._narrow_points(range(cut, span.stop))

    def _cut_cost(self, index: int) -> tuple[int, int]:
        return self.crossing[index], self._depth(index)

    def _depth(self, index: int) -> int:
        """How many modules a cut before this node would divide."""
        return _shared_depth(self.paths[index - 1], self.paths[index])

    def _matrices(self, start: int, stop: int) -> int:
        return self.matrices_before[stop] - self.matrices_before[start]


def _likely_periods(tokens: Sequence[int], span: range) -> list[int]:
    """The commonest distances between equal ops. A block may hold each of its ops twice."""
    positions = defaultdict(list)
    for index in span:
        positions[tokens[index]].append(index)
    distances = Counter(
        later - earlier
        for found in positions.values()
        for skip in (1, 2, 3, 4)
        for earlier, later in zip(found, found[skip:], strict=False)
    )
    return sorted(period for period, _ in distances.most_common(_PERIODS_TRIED))


def _periodic_stretches(
    tokens: Sequence[int], span: range, period: int
) -> Iterator[tuple[int, int]]:
    start = span.start
    for index in range(span.start, span.stop - period + 1):
        if index + period == span.stop or tokens[index] != tokens[index + period]:
            if index - start >= period:
                yield start, index + period
            start = index + 1


def _shared_depth(a: Sequence[str], b: Sequence[str]) -> int:
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def _typical(size: Size) -> int:
    # The cuts must not move with the batch size, so symbols get a fixed stand-in.
    return size if isinstance(size, int) else size.coefficient * _TYPICAL_SYMBOL ** len(size.terms)
