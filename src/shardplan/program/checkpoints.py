"""The order in which one micro-batch runs its segments, forward and backward.

A *checkpoint* is a run of segments that saves nothing in its first forward pass, and runs again
when its backward is due. Checkpoints nest: that second run may checkpoint parts of itself in turn.
"""

from collections.abc import Collection, Iterator
from typing import Literal

RunKind = Literal["forward", "checkpointed_forward", "backward"]
Checkpoint = tuple[int, int]
"""A first segment, and the one after the last."""


def execution_order(
    segments: range, checkpoints: Collection[Checkpoint]
) -> Iterator[tuple[RunKind, int]]:
    stops: dict[int, list[int]] = {}
    for start, stop in sorted(checkpoints):
        stops.setdefault(start, []).append(stop)
    waiting: list[range | int] = [segments]
    while waiting:
        due = waiting.pop()
        if isinstance(due, int):
            yield "backward", due
            continue
        segment = due.start
        while segment < due.stop:
            if stops.get(segment):
                waiting.append(checkpoint := range(segment, stops[segment].pop()))
                yield from (("checkpointed_forward", each) for each in checkpoint)
                segment = checkpoint.stop
            else:
                waiting.append(segment)
                yield "forward", segment
                segment += 1


def crossing_pair(checkpoints: Collection[Checkpoint]) -> tuple[Checkpoint, Checkpoint] | None:
    """Two checkpoints that overlap though neither holds the other, if there are any."""
    around: list[Checkpoint] = []
    for each in sorted(checkpoints, key=lambda each: (each[0], -each[1])):
        while around and around[-1][1] <= each[0]:
            around.pop()
        if around and around[-1][1] < each[1]:
            return around[-1], each
        around.append(each)
    return None
