"""The order in which one micro-batch runs its stages, forward and backward.

A *checkpoint* is a run of stages that is first only skimmed, saving nothing, and runs again when
its backward is due. Checkpoints nest: that second run may skim parts of itself in turn.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

Kind = Literal["forward", "skim", "backward"]
Checkpoint = tuple[int, int]
"""A first stage, and the one after the last."""


class Wiring(Protocol):
    @property
    def inputs(self) -> tuple[int, ...]: ...
    @property
    def outputs(self) -> tuple[int, ...]: ...
    @property
    def weights(self) -> tuple[int, ...]:
        """The inputs that are parameters, which the stage fetches itself."""


@dataclass(frozen=True, slots=True)
class Action:
    kind: Kind
    stage: int
    dropped: tuple[int, ...] = ()
    """The values that no later action reads."""
    back_to_back: bool = False
    """Whether it is a forward that its own backward follows at once, or that backward. The
    weights then stay gathered between the two."""


@dataclass(frozen=True, eq=False)
class Leg:
    """The stages of one pipeline stage; without a pipeline, all of them."""

    stages: range
    received: tuple[int, ...]
    sent: tuple[int, ...]
    """What later legs read, even if this one only passes it on."""
    released: tuple[int, ...]
    """The sent values that this leg's own backward does not start from."""
    forward: tuple[Action, ...]
    backward: tuple[Action, ...]


def order(stages: range, checkpoints: Collection[Checkpoint]) -> Iterator[tuple[Kind, int]]:
    stops: dict[int, list[int]] = {}
    for start, stop in sorted(checkpoints):
        stops.setdefault(start, []).append(stop)
    waiting: list[range | int] = [stages]
    while waiting:
        due = waiting.pop()
        if isinstance(due, int):
            yield "backward", due
            continue
        stage = due.start
        while stage < due.stop:
            if stops.get(stage):
                waiting.append(skimmed := range(stage, stops[stage].pop()))
                yield from (("skim", each) for each in skimmed)
                stage = skimmed.stop
            else:
                waiting.append(stage)
                yield "forward", stage
                stage += 1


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


def leg_of(wirings: Sequence[Wiring], stages: range, checkpoints: Collection[Checkpoint]) -> Leg:
    steps = list(order(stages, [each for each in checkpoints if each[0] in stages]))
    received, sent = passing(wirings, stages.start), passing(wirings, stages.stop)
    live: set[int] = set()
    released: tuple[int, ...] = ()
    actions = []
    for position in reversed(range(len(steps))):
        if position == len(stages) - 1:
            released = tuple(value for value in sent if value not in live)
            live.update(sent)
        kind, stage = steps[position]
        pair = [("forward", stage), ("backward", stage)]
        first = position - (kind == "backward")
        # Between the two passes a pipeline runs other micro-batches, except on its last stage.
        back_to_back = steps[first : first + 2] == pair and (first != len(stages) - 1 or not sent)
        dropped: tuple[int, ...] = ()
        if kind != "backward":
            wiring = wirings[stage]
            dropped = tuple(v for v in wiring.inputs + wiring.outputs if v not in live)
            live.update(wiring.inputs)
            live.difference_update(wiring.outputs + wiring.weights)
        actions.append(Action(kind, stage, dropped, back_to_back))
    actions.reverse()
    forward, backward = tuple(actions[: len(stages)]), tuple(actions[len(stages) :])
    return Leg(stages, received, sent, released, forward, backward)


def passing(wirings: Sequence[Wiring], cut: int) -> tuple[int, ...]:
    """The values that are made before a stage, and read by it or after it."""
    read = {value for wiring in wirings[cut:] for value in wiring.inputs}
    return tuple(value for wiring in wirings[:cut] for value in wiring.outputs if value in read)
