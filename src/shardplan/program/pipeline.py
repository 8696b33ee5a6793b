"""Which legs a pipeline rank runs, and in what order."""

from collections.abc import Iterator
from typing import NamedTuple


class Pass(NamedTuple):
    leg: int
    micro_batch: int
    is_forward: bool


def passes(rank: int, ranks: int, legs: int, micro_batches: int) -> Iterator[Pass]:
    """One forward, one backward, as torch's `Schedule1F1B` and `ScheduleInterleaved1F1B` run.

    VirtualStage n is on rank n modulo `ranks`.
    """
    local = legs // ranks
    total, ahead = local * micro_batches, min(warm_up(rank, ranks, legs), local * micro_batches)

    def nth(number: int, is_forward: bool) -> Pass:
        group, place = divmod(number, ranks)
        turn, leg = divmod(group, local)
        leg = leg if is_forward else local - 1 - leg
        return Pass(leg * ranks + rank, turn * ranks + place, is_forward)

    yield from (nth(number, True) for number in range(ahead))
    for number in range(total):
        if number + ahead < total:
            yield nth(number + ahead, True)
        yield nth(number, False)


def warm_up(rank: int, ranks: int, legs: int) -> int:
    """The forward passes that a rank runs before it starts to alternate."""
    later = ranks - 1 - rank
    return later if legs == ranks else legs - ranks + 2 * later


def suits(micro_batches: int, ranks: int, legs: int) -> bool:
    return micro_batches >= ranks and (legs == ranks or micro_batches % ranks == 0)
