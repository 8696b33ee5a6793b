"""What one micro-batch runs in each virtual stage of a pipeline."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

from shardplan.program.checkpoints import Checkpoint, RunKind, execution_order
from shardplan.program.wiring import Wiring, crossing_values, stage_ranges, wire_segments
from shardplan.sharding.factored import Factored


@dataclass(frozen=True, slots=True)
class SegmentRun:
    kind: RunKind
    segment: int
    dropped: tuple[int, ...] = ()
    """The values that no later action reads."""
    back_to_back: bool = False
    """Whether it is a forward that its own backward follows at once, or that backward. The
    weights then stay gathered between the two."""


@dataclass(frozen=True, eq=False)
class VirtualStage:
    """The segments of one pipeline stage; without a pipeline, all of them."""

    segments: range
    received: tuple[int, ...]
    sent: tuple[int, ...]
    """What later legs read, even if this one only passes it on."""
    released: tuple[int, ...]
    """The sent values that this leg's own backward does not start from."""
    forward: tuple[SegmentRun, ...]
    backward: tuple[SegmentRun, ...]


def virtual_stages_of(
    factored: Factored,
    wanted: Sequence[int],
    cuts: tuple[int, ...],
    checkpoints: tuple[Checkpoint, ...],
) -> tuple[VirtualStage, ...]:
    return _virtual_stages(tuple(wire_segments(factored, wanted, cuts)), cuts, checkpoints)


@lru_cache(maxsize=16)
def _virtual_stages(
    wirings: tuple[Wiring, ...], cuts: tuple[int, ...], checkpoints: tuple[Checkpoint, ...]
) -> tuple[VirtualStage, ...]:
    # The last segment makes the results, so it always runs for real.
    numbers = [each.number for each in wirings[:-1]]
    runs = {
        (bisect_left(numbers, start), bisect_left(numbers, stop)) for start, stop in checkpoints
    }
    runs = {run for run in runs if run[0] < run[1]}
    return tuple(
        _virtual_stage(wirings, segments, runs) for segments in stage_ranges(wirings, cuts)
    )


def _virtual_stage(
    wirings: Sequence[Wiring], segments: range, checkpoints: Collection[Checkpoint]
) -> VirtualStage:
    steps = list(execution_order(segments, [each for each in checkpoints if each[0] in segments]))
    received, sent = (
        crossing_values(wirings, segments.start),
        crossing_values(wirings, segments.stop),
    )
    live: set[int] = set()
    released: tuple[int, ...] = ()
    actions = []
    for position in reversed(range(len(steps))):
        if position == len(segments) - 1:
            released = tuple(value for value in sent if value not in live)
            live.update(sent)
        kind, segment = steps[position]
        pair = [("forward", segment), ("backward", segment)]
        first = position - (kind == "backward")
        # Between the two passes a pipeline runs other micro-batches, except on its last segment.
        back_to_back = steps[first : first + 2] == pair and (first != len(segments) - 1 or not sent)
        dropped: tuple[int, ...] = ()
        if kind != "backward":
            wiring = wirings[segment]
            dropped = tuple(v for v in wiring.inputs + wiring.outputs if v not in live)
            live.update(wiring.inputs)
            live.difference_update(wiring.outputs + wiring.weights)
        actions.append(SegmentRun(kind, segment, dropped, back_to_back))
    actions.reverse()
    forward, backward = tuple(actions[: len(segments)]), tuple(actions[len(segments) :])
    return VirtualStage(segments, received, sent, released, forward, backward)
