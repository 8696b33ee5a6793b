"""The fastest way through a chain of segments in a given memory, by dynamic programming.

It extends Rotor's recurrence (Beaumont, Eyraud-Dubois, Herrmann, Joly and Shilova, 2019): a segment
may save for backward in several modes, and a mode may offload what it saves. Such bytes leave
during the next segment's forward and return during that segment's backward.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardplan.program.checkpoints import Checkpoint

SLOTS = 512
"""Memory is counted in this many steps, and sizes are rounded up to whole ones."""


class Mode(NamedTuple):
    """One way for a segment to save. Its bytes leave out the segment's input."""

    backward_s: float
    kept: int
    """What stays on the device until its backward, its output included."""
    forward_peak: int
    backward_peak: int
    offloaded: int = 0


class ChainSegment(NamedTuple):
    forward_s: float
    input: int
    checkpointed_peak: int
    waiting: int
    """What backward holds while this segment's turn is next, such as its output's gradient."""
    modes: Sequence[Mode]


@dataclass(frozen=True)
class Route:
    seconds: float
    modes: list[int]
    checkpoints: list[Checkpoint]


class Chain:
    def __init__(
        self, segments: Sequence[ChainSegment], most: int, host_bandwidth: float = 0
    ) -> None:
        """Finds the routes for every amount of memory up to `most` bytes."""
        self._segments, self._bandwidth = segments, host_bandwidth
        self.unit = max(-(-most // SLOTS), 1)
        self._levels = np.arange(self._slots(most) + 1)
        count = len(segments)
        self._before = np.cumsum([0, *(segment.forward_s for segment in segments)])
        self._times = np.zeros((count, count, len(self._levels)))
        """For segments i to j, forward and backward, at each level of memory."""
        for last in range(count):
            tails = np.zeros((count, len(self._levels)))
            for first in reversed(range(last + 1)):
                best = self._times[first, last] = self._options(first, last, tails).min(0)
                tails[first] = self._tail(first, best)

    @property
    def budgets(self) -> list[int]:
        """The amounts of memory at which the chain first fits, and then gets faster."""
        times = self._times[0, -1]
        faster = times < np.concatenate([[math.inf], times[:-1]]) * (1 - 1e-12)
        return [int(level) * self.unit for level in np.flatnonzero(faster)]

    def route(self, memory: int) -> Route | None:
        top, count = min(memory // self.unit, len(self._levels) - 1), len(self._segments)
        if top < 0 or math.isinf(self._times[0, -1, top]):
            return None
        route = Route(float(self._times[0, -1, top]), [0] * count, [])
        waiting = [(0, count - 1, top)]
        while waiting:
            first, last, level = waiting.pop()
            tails = np.zeros((count, len(self._levels)))
            for segment in range(first + 1, last + 1):
                tails[segment] = self._tail(segment, self._times[segment, last])
            while first <= last:
                choice = int(self._options(first, last, tails)[:, level].argmin())
                modes = self._segments[first].modes
                if choice < len(modes):
                    route.modes[first] = choice
                    first, level = first + 1, level - self._slots(modes[choice].kept)
                else:
                    cut = first + 1 + choice - len(modes)
                    route.checkpoints.append((first, cut))
                    waiting.append((first, cut - 1, level))
                    first, level = cut, level - self._slots(self._segments[cut].input)
        return route

    def _options(self, first: int, last: int, tails: NDArray[np.float64]) -> NDArray[np.float64]:
        """A row for each mode of `first`, then one for each end of a checkpoint from there."""
        segments = self._segments
        held = segments[last].waiting if last < len(segments) - 1 else 0
        rows = [self._saving(first, last, held, mode) for mode in segments[first].modes]
        peaks = [segment.checkpointed_peak + segment.input for segment in segments[first:last]]
        if peaks:
            peaks[0] = segments[first].checkpointed_peak
        needs = -(-(np.maximum.accumulate(np.array(peaks, np.int64)) + held) // self.unit)
        cuts = tails[first + 1 : last + 1] + self._times[first, first:last] - self._before[first]
        cuts[self._levels < needs[:, None]] = math.inf
        return np.vstack([*rows, cuts])

    def _saving(self, first: int, last: int, held: int, mode: Mode) -> NDArray[np.float64]:
        seconds = self._segments[first].forward_s + mode.backward_s
        need = max(held + mode.forward_peak, mode.backward_peak)
        if first == last:
            fits = (self._levels >= self._slots(need)) & (not mode.offloaded)
            return np.where(fits, seconds, math.inf)
        if mode.offloaded:
            after = self._segments[first + 1]
            beside = max(max(held + m.forward_peak, m.backward_peak) for m in after.modes)
            need = max(need, mode.kept + mode.offloaded + beside)
            copy = mode.offloaded / self._bandwidth if self._bandwidth else math.inf
            covers = after.forward_s, min(m.backward_s for m in after.modes)
            seconds += sum(max(copy - cover, 0) for cover in covers)
        row = self._shifted(self._times[first + 1, last], mode.kept) + seconds
        row[: self._slots(need)] = math.inf
        return row

    def _tail(self, first: int, times: NDArray[np.float64]) -> NDArray[np.float64]:
        """The time to reach a segment saving nothing, hold its input, and finish from there."""
        return self._shifted(times, self._segments[first].input) + self._before[first]

    def _shifted(self, times: NDArray[np.float64], held: int) -> NDArray[np.float64]:
        slots = min(self._slots(held), len(times))
        return np.concatenate([np.full(slots, math.inf), times[: len(times) - slots]])

    def _slots(self, size: int) -> int:
        return -(-size // self.unit)


def joined(segments: Sequence[ChainSegment]) -> ChainSegment:
    """Neighbours as one segment, whose parts all take the same mode."""
    modes = []
    for parts in zip(*(segment.modes for segment in segments), strict=True):
        below = np.cumsum([0, *(part.kept for part in parts)]).tolist()
        modes.append(
            Mode(
                sum(part.backward_s for part in parts),
                below[-1],
                max(held + part.forward_peak for held, part in zip(below, parts, strict=False)),
                max(held + part.backward_peak for held, part in zip(below, parts, strict=False)),
                max(part.offloaded for part in parts),
            )
        )
    peaks = [
        segments[0].checkpointed_peak,
        *(segment.input + segment.checkpointed_peak for segment in segments[1:]),
    ]
    seconds = sum(segment.forward_s for segment in segments)
    return ChainSegment(seconds, segments[0].input, max(peaks), segments[-1].waiting, modes)
