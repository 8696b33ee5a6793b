"""How a graph's segments connect: the part of a program that no layout or policy changes."""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from weakref import WeakKeyDictionary

from shardplan.ir.segments import Segment
from shardplan.sharding.factored import Factored


@dataclass(frozen=True, eq=False)
class Wiring:
    segment: Segment
    number: int
    """The segment's place among the graph's, of which some may not run."""
    nodes: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    parameters: tuple[str, ...]
    weights: tuple[int, ...]
    """The values of `parameters`."""
    finished: tuple[int, ...]
    shape: object
    """Equal for wirings that differ in nothing but the values that they connect to."""
    weight_uses: Hashable = ()
    """Equal for wirings whose parameters have the same slots, lifetimes and formats."""


_WIRINGS: WeakKeyDictionary[Factored, dict[Hashable, list[Wiring]]] = WeakKeyDictionary()


def wire_segments(
    factored: Factored, wanted: Sequence[int], cuts: tuple[int, ...] = ()
) -> list[Wiring]:
    cached, key = _WIRINGS.setdefault(factored, {}), (tuple(wanted), cuts)
    if key not in cached:
        whole = wire_segments(factored, wanted) if cuts else _connect(factored, wanted)
        parts = (whole[span.start : span.stop] for span in stage_ranges(whole, cuts))
        cached[key] = [each for part in parts for each in _with_parameters(factored, part)]
    return cached[key]


def training_wiring(factored: Factored) -> list[Wiring]:
    return wire_segments(factored, [] if factored.graph.loss is None else [factored.graph.loss])


def crossing_values(wirings: Sequence[Wiring], cut: int) -> tuple[int, ...]:
    """The values that are made before a segment, and read by it or after it."""
    read = {value for wiring in wirings[cut:] for value in wiring.inputs}
    return tuple(value for wiring in wirings[:cut] for value in wiring.outputs if value in read)


def stage_ranges(wirings: Sequence[Wiring], cuts: Sequence[int]) -> list[range]:
    numbers = [each.number for each in wirings]
    ends = [0, *(bisect_left(numbers, cut) for cut in cuts), len(wirings)]
    return [range(start, stop) for start, stop in pairwise(ends)]


def _connect(factored: Factored, wanted: Sequence[int]) -> list[Wiring]:
    graph, needed = factored.graph, factored.needed_for(wanted)
    parts = [(n, [i for i in s.nodes if i in needed]) for n, s in enumerate(factored.segments)]
    parts = [part for part in parts if part[1]] or parts[-1:]
    reads = [[value for i in nodes for value in graph.nodes[i].inputs] for _, nodes in parts]
    reads[-1] += [*wanted, *graph.updates.values()]
    last_read = {value: k for k in range(len(parts)) for value in reads[k]}
    shapes: dict[Hashable, object] = {}
    wirings = []
    for k, (number, nodes) in enumerate(parts):
        segment = factored.segments[number]
        made = [value for index in nodes for value in graph.nodes[index].outputs]
        own = set(made)
        inputs = tuple(value for value in dict.fromkeys(reads[k]) if value not in own)
        outputs = tuple(value for value in made if last_read.get(value, k) > k)
        finished = tuple(value for value in inputs if last_read[value] == k)
        key = (
            segment.kind,
            tuple(index - segment.nodes.start for index in nodes),
            tuple(map(made.index, outputs)),
            tuple(value in factored.batching.scaled for value in made),
            tuple(wanted) if k == len(parts) - 1 else None,
        )
        shape = shapes.setdefault(key, object())
        wirings.append(
            Wiring(segment, number, tuple(nodes), inputs, outputs, (), (), finished, shape)
        )
    return wirings


def _with_parameters(factored: Factored, virtual_stage: list[Wiring]) -> list[Wiring]:
    """A virtual stage gathers all parameters that it reads, even those tied to another's."""
    names = factored.parameter_names
    first = {v: each for each in reversed(virtual_stage) for v in each.inputs if v in names}
    last = {v: each for each in virtual_stage for v in each.inputs if v in names}
    wirings = []
    for each in virtual_stage:
        weights = tuple(value for value in each.inputs if first.get(value) is each)
        finished = tuple(v for v in each.inputs if v in each.finished or last.get(v) is each)
        parameters = tuple(names[value] for value in weights)
        kinds = finished, factored.hidden_matrices, factored.fp8_weights
        uses = tuple((each.inputs.index(v), *(v in kind for kind in kinds)) for v in weights)
        wirings.append(
            replace(
                each, parameters=parameters, weights=weights, finished=finished, weight_uses=uses
            )
        )
    return wirings
