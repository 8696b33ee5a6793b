"""The fastest way through a chain of stages in a given memory, by dynamic programming.

It extends Rotor's recurrence (Beaumont, Eyraud-Dubois, Herrmann, Joly and Shilova, 2019): a stage
may save for backward in several modes, and a mode may send what it saves to the host. Such bytes
leave during the next stage's forward and return during that stage's backward.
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
    """One way for a stage to save. Its bytes leave out the stage's input."""

    backward_s: float
    kept: int
    """What stays on the device until its backward, its output included."""
    forward_peak: int
    backward_peak: int
    offloaded: int = 0


class Link(NamedTuple):
    forward_s: float
    input: int
    skim_peak: int
    waiting: int
    """What backward holds while this stage's turn is next, such as its output's gradient."""
    modes: Sequence[Mode]


@dataclass(frozen=True)
class Route:
    seconds: float
    modes: list[int]
    checkpoints: list[Checkpoint]


class Chain:
    def __init__(self, links: Sequence[Link], most: int, host_bandwidth: float = 0) -> None:
        """Finds the routes for every amount of memory up to `most` bytes."""
        self._links, self._bandwidth = links, host_bandwidth
        self.unit = max(-(-most // SLOTS), 1)
        self._levels = np.arange(self._slots(most) + 1)
        count = len(links)
        self._before = np.cumsum([0, *(link.forward_s for link in links)])
        self._times = np.zeros((count, count, len(self._levels)))
        """For stages i to j, forward and backward, at each level of memory."""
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
        top, count = min(memory // self.unit, len(self._levels) - 1), len(self._links)
        if top < 0 or math.isinf(self._times[0, -1, top]):
            return None
        route = Route(float(self._times[0, -1, top]), [0] * count, [])
        waiting = [(0, count - 1, top)]
        while waiting:
            first, last, level = waiting.pop()
            tails = np.zeros((count, len(self._levels)))
            for stage in range(first + 1, last + 1):
                tails[stage] = self._tail(stage, self._times[stage, last])
            while first <= last:
                choice = int(self._options(first, last, tails)[:, level].argmin())
                modes = self._links[first].modes
                if choice < len(modes):
                    route.modes[first] = choice
                    first, level = first + 1, level - self._slots(modes[choice].kept)
                else:
                    cut = first + 1 + choice - len(modes)
                    route.checkpoints.append((first, cut))
                    waiting.append((first, cut - 1, level))
                    first, level = cut, level - self._slots(self._links[cut].input)
        return route

    def _options(self, first: int, last: int, tails: NDArray[np.float64]) -> NDArray[np.float64]:
        """A row for each mode of `first`, then one for each stage that it may skim up to."""
        links = self._links
        floor = links[last].waiting if last < len(links) - 1 else 0
        rows = [self._saving(first, last, floor, mode) for mode in links[first].modes]
        peaks = [link.skim_peak + link.input for link in links[first:last]]
        peaks[:1] = [links[first].skim_peak] * len(peaks[:1])
        needs = -(-(np.maximum.accumulate(np.array(peaks, np.int64)) + floor) // self.unit)
        cuts = tails[first + 1 : last + 1] + self._times[first, first:last] - self._before[first]
        cuts[self._levels < needs[:, None]] = math.inf
        return np.vstack([*rows, cuts])

    def _saving(self, first: int, last: int, floor: int, mode: Mode) -> NDArray[np.float64]:
        seconds = self._links[first].forward_s + mode.backward_s
        need = max(floor + mode.forward_peak, mode.backward_peak)
        if first == last:
            fits = (self._levels >= self._slots(need)) & (not mode.offloaded)
            return np.where(fits, seconds, math.inf)
        if mode.offloaded:
            after = self._links[first + 1]
            beside = max(max(floor + m.forward_peak, m.backward_peak) for m in after.modes)
            need = max(need, mode.kept + mode.offloaded + beside)
            copy = mode.offloaded / self._bandwidth if self._bandwidth else math.inf
            covers = after.forward_s, min(m.backward_s for m in after.modes)
            seconds += sum(max(copy - cover, 0) for cover in covers)
        row = self._shifted(self._times[first + 1, last], mode.kept) + seconds
        row[: self._slots(need)] = math.inf
        return row

    def _tail(self, first: int, times: NDArray[np.float64]) -> NDArray[np.float64]:
        """The time to skim up to a stage, hold its input, and finish from there."""
        return self._shifted(times, self._links[first].input) + self._before[first]

    def _shifted(self, times: NDArray[np.float64], held: int) -> NDArray[np.float64]:
        slots = min(self._slots(held), len(times))
        return np.concatenate([np.full(slots, math.inf), times[: len(times) - slots]])

    def _slots(self, size: int) -> int:
        return -(-size // self.unit)


def joined(links: Sequence[Link]) -> Link:
    """Neighbours as one stage, whose parts all take the same mode."""
    modes = []
    for parts in zip(*(link.modes for link in links), strict=True):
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
    skims = [links[0].skim_peak, *(link.input + link.skim_peak for link in links[1:])]
    seconds = sum(link.forward_s for link in links)
    return Link(seconds, links[0].input, max(skims), links[-1].waiting, modes)
