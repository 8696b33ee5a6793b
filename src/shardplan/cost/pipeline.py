"""How long pipeline stages wait for one another, and how long their messages take."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

from shardplan.program.pipeline import Direction, Pipeline, most_in_flight
from shardplan.program.schedule import events, schedules

Turn = Literal["first", "middle", "last"]
"""A micro-batch's place in the step. All those in the middle cost the same."""
_ROUNDS = 4
"""With this many micro-batches for each stage, a pipeline has reached its steady state."""


class Activity(NamedTuple):
    """A pass, or the transfer of its results, of all the micro-batches that share a turn."""

    virtual_stage: int
    direction: Direction
    turn: Turn
    is_transfer: bool = False


def turn_of(micro_batch: int, micro_batches: int) -> Turn:
    if micro_batch == micro_batches - 1:
        return "last"
    return "first" if micro_batch == 0 else "middle"


def micro_batches_to_simulate(pipeline: Pipeline, micro_batches: int) -> int:
    """Fewer than the step has, where each further one would only repeat the one before."""
    enough = _ROUNDS * pipeline.stages
    if pipeline.stages == 1:
        return min(micro_batches, 3)
    if micro_batches <= enough + pipeline.stages or not _has_steady_state(pipeline):
        return micro_batches
    return enough


def _has_steady_state(pipeline: Pipeline) -> bool:
    """GPipe has none: each further micro-batch is one more in flight."""
    enough = _ROUNDS * pipeline.stages
    return most_in_flight(pipeline, 0, enough) == most_in_flight(pipeline, 0, 2 * enough)


def finishing_times(
    pipeline: Pipeline, micro_batches: int, seconds: Mapping[Activity, float], in_order: bool = True
) -> list[float]:
    """When each stage ends its last pass."""
    simulated = micro_batches_to_simulate(pipeline, micro_batches)
    ends = _played(pipeline, simulated, seconds, in_order)
    if simulated == micro_batches:
        return ends
    one_round_later = _played(pipeline, simulated + pipeline.stages, seconds, in_order)
    rounds = (micro_batches - simulated) / pipeline.stages
    return [end + (later - end) * rounds for end, later in zip(ends, one_round_later, strict=True)]


def _played(
    pipeline: Pipeline, micro_batches: int, seconds: Mapping[Activity, float], in_order: bool
) -> list[float]:
    timeline, last_passes = _timeline(pipeline, micro_batches, in_order)
    ends: list[float] = []
    for activity, after in timeline:
        start = max(map(ends.__getitem__, after)) if after else 0
        ends.append(start + seconds[activity])
    return [ends[position] for position in last_passes]


@lru_cache(maxsize=32)
def _timeline(
    pipeline: Pipeline, micro_batches: int, in_order: bool
) -> tuple[list[tuple[Activity, tuple[int, ...]]], list[int]]:
    """Each event with the positions of those before it, and the position of each stage's last."""
    timeline, last_passes = [], [0] * pipeline.stages
    for position, event in enumerate(events(schedules(pipeline, micro_batches), in_order)):
        number, micro_batch, direction = event.source
        turn = turn_of(micro_batch, micro_batches)
        timeline.append((Activity(number, direction, turn, event.is_transfer), event.after))
        if not event.is_transfer:
            last_passes[pipeline.stage_of(number)] = position
    return timeline, last_passes
