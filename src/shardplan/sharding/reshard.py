"""The collectives that turn one layout into another."""

from functools import cache
from typing import Literal, NamedTuple

from shardplan.sharding.layout import Axes, Layout

StepKind = Literal["slice", "mask", "all_gather", "reduce_scatter", "all_reduce", "all_to_all"]

TRANSPOSE: dict[StepKind, StepKind] = {
    "slice": "slice",
    "mask": "mask",
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
    "all_reduce": "all_reduce",
    "all_to_all": "all_to_all",
}
"""What each step does in backward."""


class Step(NamedTuple):
    """One collective or local change. `mask` makes a value partial: all ranks but one zero it."""

    kind: StepKind
    axes: Axes
    before: Layout
    after: Layout
    joined: int | None = None
    """The atom that stops being split over the axes."""
    cut: int | None = None
    """The atom that becomes split over them."""


@cache
def reshard_steps(source: Layout, target: Layout) -> tuple[Step, ...]:
    """Greedy: whatever shrinks the tensor goes first, and whatever grows it last."""
    steps: list[Step] = []
    layout = source
    while layout != target:
        step = _next_step(layout, target)
        layout = step.after
        if steps and (merged := _merged(steps[-1], step)):
            steps[-1] = merged
        else:
            steps.append(step)
    return tuple(steps)


def _next_step(layout: Layout, target: Layout) -> Step:
    pairs = list(enumerate(zip(layout.splits, target.splits, strict=True)))
    # An axis can only be added to, or taken from, the minor end of an atom's axes.
    leaving = {have[-1]: atom for atom, (have, want) in pairs if want[: len(have)] != have}
    arriving = {
        want[len(have)]: atom
        for atom, (have, want) in pairs
        if len(want) > len(have) and want[: len(have)] == have
    }
    kept = target.partial if layout.reduction == target.reduction else ()
    pending = tuple(axis for axis in layout.partial if axis not in kept)
    for axis, atom in arriving.items():
        if axis not in layout.axes and axis not in layout.partial:
            return _step("slice", (axis,), layout, cut=atom)
    for axis, atom in arriving.items():
        if axis in pending and layout.reduction == "sum":
            return _step("reduce_scatter", (axis,), layout, cut=atom)
    if unwanted := tuple(a for a in pending if a not in target.axes or layout.reduction != "sum"):
        return _step("all_reduce", unwanted, layout)
    for axis, atom in arriving.items():
        if axis in leaving:
            return _step("all_to_all", (axis,), layout, joined=leaving[axis], cut=atom)
    if leaving:
        axis = min(leaving, key=lambda axis: (axis in target.axes, axis))
        return _step("all_gather", (axis,), layout, joined=leaving[axis])
    return Step("mask", tuple(a for a in target.partial if a not in layout.partial), layout, target)


def _step(
    kind: StepKind, axes: Axes, layout: Layout, joined: int | None = None, cut: int | None = None
) -> Step:
    splits = list(layout.splits)
    if joined is not None:
        splits[joined] = splits[joined][:-1]
    if cut is not None:
        splits[cut] += axes
    partial = tuple(axis for axis in layout.partial if axis not in axes)
    after = Layout(tuple(splits), partial, layout.reduction if partial else "sum")
    return Step(kind, axes, layout, after, joined, cut)


def _merged(first: Step, second: Step) -> Step | None:
    """Two like steps on one atom as a single collective, if their axes are in mesh order."""
    alike = (first.kind, first.joined, first.cut) == (second.kind, second.joined, second.cut)
    axes = second.axes + first.axes if first.kind == "all_gather" else first.axes + second.axes
    if not alike or first.kind == "all_to_all" or list(axes) != sorted(axes):
        return None
    return first._replace(axes=axes, after=second.after)
