"""Draws the step: memory stacked by kind against the limit, over one lane for each resource."""

from collections.abc import Iterator
from typing import NamedTuple

from shardplan.config.units import format_bytes, format_seconds
from shardplan.plan.model import Memory, Phase, Plan
from shardplan.report.explain.markup import Markup, tag
from shardplan.report.explain.timeline import LANES, Stretch, phase_label, stretches
from shardplan.report.figures import ratio

WIDTH, LEFT, RIGHT = 1120, 72, 1112
TOP, FLOOR = 30, 250
LANE_HEIGHT, LANE_GAP = 26, 6
LANES_TOP = FLOOR + 30
BOTTOM = LANES_TOP + len(LANES) * (LANE_HEIGHT + LANE_GAP)
CHARACTER_WIDTH = 7
STACK = ("shared", "parameters", "optimizer", "gradients", "gathered", "activations", "temporary")
"""From the bottom up. What changes least lies lowest."""


class _Span(NamedTuple):
    phase: Phase
    left: float
    right: float


def step_chart(plan: Plan) -> Markup:
    parts = stretches(plan, fold_middle=True)
    scale = ratio(RIGHT - LEFT, sum(part.once_s for part in parts))
    spans, marks, x = [], [], float(LEFT)
    for part in parts:
        marks += _stretch_marks(part, x, x + scale * part.once_s)
        for phase in part.phases:
            spans.append(_Span(phase, x, x := x + scale * phase.time_s))
    end = format_seconds(plan.estimate.step_time_s)
    return tag(
        "svg",
        *_memory(plan, spans),
        *_passes(spans),
        *_lanes(spans),
        *marks,
        tag("text", end, x=RIGHT, y=BOTTOM + 14, class_="end"),
        *map(_hover, spans),
        viewBox=f"0 0 {WIDTH} {BOTTOM + 22}",
        role="img",
        aria_label="Memory and busy time over one step",
        id="step",
    )


def _fitting(words: str, left: float, right: float, y: float) -> list[Markup]:
    """`words` centred between `left` and `right`, if there is room."""
    if len(words) * CHARACTER_WIDTH > right - left:
        return []
    return [tag("text", words, x=(left + right) / 2, y=y, class_="middle")]


def _stretch_marks(part: Stretch, left: float, right: float) -> list[Markup]:
    label = part.label + (", one shown" if part.repeats > 1 else "")
    marks = [tag("line", x1=left, x2=left, y1=TOP - 22, y2=BOTTOM, class_="boundary")]
    if min(right, RIGHT - 60) - left > 60:
        marks.append(tag("text", format_seconds(part.start_s), x=left, y=BOTTOM + 14))
    return marks + _fitting(label, left, right, TOP - 10)


def _memory(plan: Plan, spans: list[_Span]) -> Iterator[Markup]:
    points: list[tuple[float, Memory]] = []
    for phase, left, right in spans:
        points += [(left, phase.first_peak), (right, phase.last_peak)]
    limit = plan.config.cluster.memory_limit
    peak = max([plan.estimate.peak_memory_bytes, *(_total(memory) for _, memory in points)])
    # Against a limit far above it, a small model would be a flat line.
    limit_shown = limit <= 5 * peak
    ceiling = 1.1 * (max(limit, peak) if limit_shown else peak)

    def height(size: float) -> float:
        return FLOOR - (FLOOR - TOP) * ratio(size, ceiling)

    for size in _ticks(ceiling):
        yield tag("line", x1=LEFT, x2=RIGHT, y1=height(size), y2=height(size), class_="grid")
        yield tag("text", format_bytes(size), x=LEFT - 8, y=height(size) + 4, class_="end")
    for level, kind in enumerate(STACK):
        upper = [(x, _total(memory, level + 1)) for x, memory in points]
        lower = [(x, _total(memory, level)) for x, memory in reversed(points)]
        outline = " ".join(f"{x:.1f},{height(size):.1f}" for x, size in upper + lower)
        yield tag("polygon", points=outline, class_=kind)
    words = f"limit {format_bytes(limit)}"
    if limit_shown:
        yield tag("line", x1=LEFT, x2=RIGHT, y1=height(limit), y2=height(limit), class_="limit")
        yield tag("text", words, x=RIGHT, y=height(limit) - 5, class_="end limit")
    else:
        yield tag("text", f"{words}, above this chart", x=RIGHT, y=TOP + 10, class_="end limit")


def _total(memory: Memory, kinds: int = len(STACK)) -> int:
    return sum(getattr(memory, kind) for kind in STACK[:kinds])


def _ticks(ceiling: float) -> range:
    step = 1
    while step * 6 < ceiling:
        step *= 2
    return range(0, int(ceiling) + 1, step)


def _passes(spans: list[_Span]) -> Iterator[Markup]:
    """Labels each run of forward or backward phases."""
    start = 0
    for index, span in enumerate(spans):
        if index + 1 == len(spans) or spans[index + 1].phase.kind != span.phase.kind:
            left = spans[start].left
            yield tag("line", x1=left, x2=left, y1=FLOOR, y2=LANES_TOP - 6, class_="boundary")
            yield from _fitting(span.phase.kind, left, span.right, FLOOR + 18)
            start = index + 1


def _lanes(spans: list[_Span]) -> Iterator[Markup]:
    for row, (lane, field) in enumerate(LANES.items()):
        top = LANES_TOP + row * (LANE_HEIGHT + LANE_GAP)
        yield tag("text", lane, x=LEFT - 8, y=top + 17, class_="end")
        yield tag("rect", x=LEFT, y=top, width=RIGHT - LEFT, height=LANE_HEIGHT, class_="idle")
        for phase, left, right in spans:
            if busy := LANE_HEIGHT * ratio(getattr(phase, field), phase.time_s):
                y, kind = top + LANE_HEIGHT - busy, f"busy {lane.replace(' ', '-')}"
                yield tag("rect", x=left, y=y, width=right - left, height=busy, class_=kind)


def _hover(span: _Span) -> Markup:
    phase = span.phase
    busy = ", ".join(f"{lane} {format_seconds(getattr(phase, f))}" for lane, f in LANES.items())
    peak = format_bytes(max(_total(phase.first_peak), _total(phase.last_peak)))
    words = f"{phase_label(phase)}: {format_seconds(phase.time_s)} ({busy}); peak {peak}"
    return tag(
        "rect",
        tag("title", words),
        x=span.left,
        y=TOP,
        width=span.right - span.left,
        height=BOTTOM - TOP - LANE_GAP,
        class_="hover",
    )
