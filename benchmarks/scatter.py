"""Estimated against measured, on logarithmic axes, as SVG."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

SIDE, MARGIN = 360, 56
BAND = 0.25
COLOURS = ["#0072b2", "#d55e00", "#999999", "#009e73", "#cc79a7", "#e69f00", "#000000"]


class Panel(NamedTuple):
    title: str
    points: list[tuple[str, float, float, bool]]
    """Series, measured, estimated, and whether it is drawn filled."""
    ticks: list[float]


def scatter_svg(*panels: Panel) -> str:
    series = sorted({point[0] for panel in panels for point in panel.points})
    colours = dict(zip(series, COLOURS, strict=False))
    width, height = len(panels) * (SIDE + MARGIN + 24), SIDE + 2 * MARGIN + 8
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for i, panel in enumerate(panels):
        left = MARGIN + i * (SIDE + MARGIN + 24)
        lines += [f'<g transform="translate({left} 36)">', *_drawn(panel, colours), "</g>"]
    for i, (name, colour) in enumerate(colours.items()):
        x, y = MARGIN + 96 * i, height - 18
        lines.append(f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>')
        lines.append(f'<text x="{x + 9}" y="{y + 4}">{name}</text>')
    lines.append(f'<text x="{width - 24}" y="{y + 4}" text-anchor="end">band: ±{BAND:.0%}</text>')
    return "\n".join([*lines, "</svg>", ""])


def _drawn(panel: Panel, colours: Mapping[str, str]) -> Iterator[str]:
    low, high = panel.ticks[0], panel.ticks[-1]

    def along(value: float) -> float:
        return round(SIDE * math.log(value / low) / math.log(high / low), 1)

    def at(measured: float, estimated: float) -> str:
        return f"{along(measured)},{SIDE - along(estimated):.1f}"

    above = at(low, low * (1 + BAND)), at(high / (1 + BAND), high)
    below = at(high, high * (1 - BAND)), at(low / (1 - BAND), low)
    corners = [at(low, low), *above, at(high, high), *below]
    yield f'<text y="-12" font-weight="bold">{panel.title}</text>'
    yield f'<polygon points="{" ".join(corners)}" fill="#eeeeee"/>'
    yield f'<path d="M0 0H{SIDE}V{SIDE}H0ZM0 {SIDE}L{SIDE} 0" fill="none" stroke="#777777"/>'
    for tick in panel.ticks:
        yield f'<text x="{along(tick)}" y="{SIDE + 16}" text-anchor="middle">{tick}</text>'
        yield f'<text x="-6" y="{SIDE - along(tick) + 4:.1f}" text-anchor="end">{tick}</text>'
    yield f'<text x="{SIDE // 2}" y="{SIDE + 34}" text-anchor="middle">measured</text>'
    upright = f"translate(-36 {SIDE // 2}) rotate(-90)"
    yield f'<text transform="{upright}" text-anchor="middle">estimated</text>'
    # The largest series lies underneath.
    names = [point[0] for point in panel.points]
    for name, measured, estimated, filled in sorted(panel.points, key=lambda p: -names.count(p[0])):
        paint = f'stroke="{colours[name]}" fill="{colours[name] if filled else "none"}"'
        yield f'<circle transform="translate({at(measured, estimated)})" r="3" {paint}/>'
