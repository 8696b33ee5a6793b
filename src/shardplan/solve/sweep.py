"""Step time against the memory limit."""

from typing import NamedTuple

from shardplan.solve.choice import Choice
from shardplan.solve.pins import Pins
from shardplan.solve.search import Progress
from shardplan.solve.setting import Priced, Setting

_LIMITS = 8
_UNLIMITED = 2**50
_NO_GAIN = 1.005


class Point(NamedTuple):
    limit: int
    priced: Priced


def sweep_memory(setting: Setting, pins: Pins, progress: Progress) -> list[Point]:
    """From the least memory that any plan needs, to where more gains nothing."""

    def best_within(limit: int, known: Priced | None = None) -> Priced | None:
        progress(f"Sweeping: {limit:,} bytes")
        cluster = setting.config.cluster.model_copy(update={"memory_limit": limit})
        limited = setting.with_cluster(cluster)
        choice = Choice(limited, pins, lambda _: None)
        choice.offer(known and limited.price(known.decisions))
        choice.search()
        return choice.best

    smallest, fastest = best_within(1), best_within(_UNLIMITED)
    if smallest is None or fastest is None:
        return []
    points, ratio = list[Point](), max(fastest.peak / smallest.peak, 1)
    for step in range(_LIMITS):
        limit = round(smallest.peak * ratio ** (step / (_LIMITS - 1)))
        known = fastest if limit >= fastest.peak else points[-1].priced if points else smallest
        points.append(Point(limit, best_within(limit, known) or known))
        if points[-1].priced.seconds <= fastest.seconds * _NO_GAIN:
            break
    return points
