"""How a graph's segments connect: the part of a program that no layout or fate changes."""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from weakref import WeakKeyDictionary

from shardplan.ir.segments import Segment
from shardplan.program.actions import Checkpoint, Leg, leg_of
from shardplan.sharding.factored import Factored


@dataclass(frozen=True, eq=False)
class Outline:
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
    """Equal for outlines that differ in nothing but the values that they connect to."""


_OUTLINES: WeakKeyDictionary[Factored, dict[Hashable, list[Outline]]] = WeakKeyDictionary()


def outline(factored: Factored, wanted: Sequence[int], cuts: tuple[int, ...] = ()) -> list[Outline]:
    cached, key = _OUTLINES.setdefault(factored, {}), (tuple(wanted), cuts)
    if key not in cached:
        whole = outline(factored, wanted) if cuts else _connect(factored, wanted)
        parts = (whole[leg.start : leg.stop] for leg in _ranges(whole, cuts))
        cached[key] = [each for part in parts for each in _with_parameters(factored, part)]
    return cached[key]


def training_outline(factored: Factored) -> list[Outline]:
    return outline(factored, [] if factored.graph.loss is None else [factored.graph.loss])


def legs_of(
    factored: Factored,
    wanted: Sequence[int],
    cuts: tuple[int, ...],
    checkpoints: tuple[Checkpoint, ...],
) -> tuple[Leg, ...]:
    return _legs(tuple(outline(factored, wanted, cuts)), cuts, checkpoints)


@lru_cache(maxsize=16)
def _legs(
    outlines: tuple[Outline, ...], cuts: tuple[int, ...], checkpoints: tuple[Checkpoint, ...]
) -> tuple[Leg, ...]:
    # The last stage makes the results, so it always runs for real.
    numbers = [each.number for each in outlines[:-1]]
    runs = {
        (bisect_left(numbers, start), bisect_left(numbers, stop)) for start, stop in checkpoints
    }
    runs = {run for run in runs if run[0] < run[1]}
    return tuple(leg_of(outlines, stages, runs) for stages in _ranges(outlines, cuts))


def _ranges(outlines: Sequence[Outline], cuts: Sequence[int]) -> list[range]:
    numbers = [each.number for each in outlines]
    ends = [0, *(bisect_left(numbers, cut) for cut in cuts), len(outlines)]
    return [range(start, stop) for start, stop in pairwise(ends)]


def _connect(factored: Factored, wanted: Sequence[int]) -> list[Outline]:
    graph, needed = factored.graph, factored.needed_for(wanted)
    parts = [(n, [i for i in s.nodes if i in needed]) for n, s in enumerate(factored.segments)]
    parts = [part for part in parts if part[1]] or parts[-1:]
    reads = [[value for i in nodes for value in graph.nodes[i].inputs] for _, nodes in parts]
    reads[-1] += [*wanted, *graph.updates.values()]
    last_read = {value: k for k in range(len(parts)) for value in reads[k]}
    shapes: dict[Hashable, object] = {}
    outlines = []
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
        outlines.append(
            Outline(segment, number, tuple(nodes), inputs, outputs, (), (), finished, shape)
        )
    return outlines


def _with_parameters(factored: Factored, leg: list[Outline]) -> list[Outline]:
    """Each leg fetches the parameters that it reads, even those tied to another leg's."""
    names = factored.parameter_names
    first = {value: each for each in reversed(leg) for value in each.inputs if value in names}
    last = {value: each for each in leg for value in each.inputs if value in names}
    outlines = []
    for each in leg:
        weights = tuple(value for value in each.inputs if first.get(value) is each)
        finished = tuple(v for v in each.inputs if v in each.finished or last.get(v) is each)
        parameters = tuple(names[value] for value in weights)
        outlines.append(replace(each, parameters=parameters, weights=weights, finished=finished))
    return outlines
