"""Cuts a graph into segments, and finds the segments that repeat.

A segment is the unit in which parameters are gathered, gradients reduced and activations
recomputed or offloaded. Repeats are found from the graph's structure, never from module names.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from shardplan.graph.ir import Graph
from shardplan.graph.sizes import Size

_PERIODS_TRIED = 64
_TYPICAL_SYMBOL = 64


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
        texts: dict[str, int] = {}
        self.tokens = [texts.setdefault(self._text(i), len(texts)) for i in range(len(graph.nodes))]
        matrices = {value for value in self.weights if len(graph.types[value].shape) > 1}
        weighted = (not matrices.isdisjoint(node.inputs) for node in graph.nodes)
        self.matrices_before = list(accumulate(weighted, initial=0))
        self.crossing = self._crossing_bytes()

    def _text(self, index: int) -> str:
        node = self.graph.nodes[index]
        return f"{node.op.text}{[value in self.weights for value in node.inputs]}"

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
        yield from run
        yield from self.cuts(range(span.start, run[0]))
        yield from self.cuts(range(run[-1], span.stop))

    def _longest_run(self, span: range) -> range | None:
        """The boundaries of the back-to-back repeats that fold away the most nodes."""
        best, best_score = None, 0
        for period in _likely_periods(self.tokens, span):
            for start, stop in _periodic_stretches(self.tokens, span, period):
                if self._matrices(start, start + period) and stop - start - period > best_score:
                    best, best_score = (start, stop, period), stop - start - period
        if best is None:
            return None
        start, stop, period = best
        # Any rotation of a block repeats too. Take the one that is cut at the narrowest point.
        starts = range(start, min(start + period, stop - 2 * period + 1))
        start = min(starts, key=lambda first: (*self._cut_cost(first + period), first))
        return range(start, stop + 1, period)

    def _narrow_points(self, span: range) -> Iterator[int]:
        """Halve a stretch without repeats until each part has few weights."""
        most = max(4, math.isqrt(self.matrices_before[-1]) // 2)
        total = self._matrices(span.start, span.stop)
        if total <= most:
            return
        middle = [i for i in span if total <= 4 * self._matrices(span.start, i) <= 3 * total]
        cut = min(middle, key=self._cut_cost)
        yield cut
        yield from self._narrow_points(range(span.start, cut))
        yield from self._narrow_points(range(cut, span.stop))

    def _cut_cost(self, index: int) -> tuple[int, int]:
        before, after = (self.graph.nodes[i].module.split(".") for i in (index - 1, index))
        return self.crossing[index], _shared_depth(before, after)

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
