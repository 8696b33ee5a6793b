"""The part of the model that one pipeline stage holds, as the CP-SAT model sees it."""

from typing import NamedTuple

from shardplan.program.lower import Program
from shardplan.program.pipeline import warm_up


class Portion(NamedTuple):
    stages: tuple[int, ...]
    in_flight: float = 1
    """How many micro-batches' saved tensors it holds at most."""


def portions_of(program: Program) -> list[Portion]:
    ranks, count, portions = program.decisions.pipeline_stages, program.decisions.micro_batches, []
    for rank in range(ranks):
        legs = program.virtual_stages_on(rank)
        in_flight = min((warm_up(rank, ranks, len(program.virtual_stages)) + 1) / len(legs), count)
        portions.append(Portion(tuple(k for leg in legs for k in leg.segments), in_flight))
    return portions
