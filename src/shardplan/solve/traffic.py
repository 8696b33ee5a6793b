"""What one way of storing a parameter adds to each part of a step."""

from typing import NamedTuple

from shardplan.cost.pricer import Transfer
from shardplan.cost.weights import WeightCost
from shardplan.program.decisions import Storage, route
from shardplan.solve.space import Kind, Space, Weight


class Traffic(NamedTuple):
    serial_s: float
    """Per step: copies and the optimizer, which nothing hides."""
    gather: Transfer | None
    scatter: Transfer | None
    sum: Transfer | None
    gathers: int
    """In forward, per step."""
    regathered: bool
    scatters: int

    def step_seconds(self, micro_batches: int) -> list[float]:
        """Per link, the time of all of its collectives in a step."""
        links = [0.0, 0.0]
        times = self.gathers + micro_batches * self.regathered, self.scatters, 1
        for transfer, count in zip((self.gather, self.scatter, self.sum), times, strict=True):
            if transfer:
                links[transfer.link] += count * transfer.seconds
        return links


def traffic(
    space: Space, kind: Kind, weight: Weight, storage: Storage, cost: WeightCost
) -> Traffic:
    pricer, count = space.pricer, space.micro_batches
    way = route(space.factored.atoms[weight.value], storage.layout, storage.stored, pricer.mesh)

    def share(name: str, axes: tuple[int, ...], size: int) -> Transfer | None:
        # A segment's parameters travel together, so each bears a share of the latency.
        if not axes or not size:
            return None
        bucket = pricer.transfer(name, axes, size * len(kind.weights))
        return bucket._replace(seconds=bucket.seconds / len(kind.weights))

    per_use = storage.residency == "per_use"
    gathers, regathered = count if per_use else 1, per_use and weight.is_local
    return Traffic(
        cost.optimizer_s + (gathers + count * regathered) * cost.fetch_s + count * cost.collect_s,
        share("all_gather", way.axes, cost.gathered),
        share("reduce_scatter", way.axes, cost.unreduced),
        share("all_reduce", way.replica_axes, cost.gradient),
        gathers,
        regathered,
        1 if storage.residency == "accumulated" else count,
    )
