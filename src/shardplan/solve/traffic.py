"""What one way of storing a parameter adds to each part of a step."""

from typing import NamedTuple

from shardplan.cost.weights import WeightCost
from shardplan.program.decisions import Storage, route
from shardplan.solve.space import Space, Weight


class Passage(NamedTuple):
    """A parameter's part in one of its bucket's collectives."""

    link: int
    axes: tuple[int, ...]
    seconds: float
    latency_s: float
    """Paid once for the whole bucket."""


class Traffic(NamedTuple):
    serial_s: float
    """Per step: copies and the optimizer, which nothing hides."""
    gather: Passage | None
    scatter: Passage | None
    sum: Passage | None
    gathers: int
    """In forward, per step."""
    regathered: bool
    scatters: int

    def least_seconds(self, regathers: int, companions: int) -> float:
        """The time of its collectives in a step, if it shares its buckets with all it can."""
        times = self.gathers + regathers * self.regathered, self.scatters, 1
        passages = zip((self.gather, self.scatter, self.sum), times, strict=True)
        return sum(n * (p.seconds + p.latency_s / companions) for p, n in passages if p)


def traffic(space: Space, weight: Weight, storage: Storage, cost: WeightCost) -> Traffic:
    pricer, count = space.pricer, space.micro_batches
    way = route(space.factored.atoms[weight.value], storage.layout, storage.stored, pricer.mesh)

    def share(name: str, axes: tuple[int, ...], size: int) -> Passage | None:
        if not axes or not size:
            return None
        # Large buffers move faster, so it is priced as its share of all the segment's weights.
        whole, latency = (pricer.transfer(name, axes, n) for n in (int(size / weight.share), 0))
        return Passage(
            whole.link, axes, (whole.seconds - latency.seconds) * weight.share, latency.seconds
        )

    per_use = storage.residency == "per_use"
    # The last segment's backward follows its forward at once.
    is_last = weight in space.sequence[-1].weights and len(weight.names) == 1
    gathers, regathered = count if per_use else 1, per_use and weight.is_local and not is_last
    return Traffic(
        cost.optimizer_s + (gathers + count * regathered) * cost.fetch_s + count * cost.collect_s,
        share("all_gather", way.axes, cost.gathered),
        share("reduce_scatter", way.axes, cost.unreduced),
        share("all_reduce", way.replica_axes, cost.gradient),
        gathers,
        regathered,
        1 if storage.residency == "accumulated" else count,
    )
