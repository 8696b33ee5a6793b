"""What a segment's buckets of parameters hold and send."""

from collections.abc import Sequence

from shardplan.cost.model import CostModel
from shardplan.cost.weights import WeightCost, weight_cost
from shardplan.program.buckets import Bucket, buckets_of
from shardplan.program.lower import LoweredSegment, Program


class BucketCost:
    def __init__(
        self, bucket: Bucket, members: Sequence[WeightCost], cost_model: CostModel
    ) -> None:
        def total(name: str) -> int:
            return sum(getattr(member, name) for member in members)

        self.bucket, self.members = bucket, members
        self.copy, self.gathered, self.gradient = (
            total("copy"),
            total("gathered"),
            total("gradient"),
        )
        self.unreduced = total("unreduced")
        is_native = cost_model.backend.has_reduce_scatter
        self.arriving = self.gradient if is_native else self.unreduced - self.gradient
        """What a reduce-scatter receives into. On gloo that is every other rank's addend."""
        self.fetch_s, self.collect_s = total("fetch_s"), total("collect_s")
        self.fetches = [transfer for each in members for transfer in each.fetch_transfers]
        self.collects = [transfer for each in members for transfer in each.collect_transfers]
        self.gather, self.scatter, self.sum = (
            [cost_model.transfer(kind, axes, size)] if axes and size else []
            for kind, axes, size in (
                ("all_gather", bucket.axes, self.gathered),
                ("reduce_scatter", bucket.axes, self.unreduced),
                ("all_reduce", bucket.replica_axes, self.gradient),
            )
        )


def bucket_costs(
    program: Program, segment: LoweredSegment, cost_model: CostModel
) -> list[BucketCost]:
    decisions, graph = program.decisions, program.decisions.factored.graph
    shared = tuple(graph.parameters[name] in segment.finished for name in segment.parameters)
    slots = tuple(segment.inputs.index(graph.parameters[name]) for name in segment.parameters)
    key = segment.body, shared, slots, *(decisions.parameters[name] for name in segment.parameters)
    if key not in cost_model.memo:
        costs = cost_model.memo[key] = []
        for bucket in buckets_of(program, segment, cost_model.backend):
            kinds = [graph.types[segment.inputs[member.slot]] for member in bucket.members]
            pairs = zip(kinds, bucket.members, strict=True)
            members = [weight_cost(cost_model, kind, m.atoms, m.storage) for kind, m in pairs]
            costs.append(BucketCost(bucket, members, cost_model))
    return cost_model.memo[key]  # type: ignore[return-value]
