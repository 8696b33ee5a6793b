"""What a segment's buckets of parameters hold and send."""

from collections.abc import Sequence

from shardplan.cost.model import Cache, CostModel, Transfer
from shardplan.cost.weights import WeightCost, weight_cost
from shardplan.program.buckets import Bucket, buckets_of
from shardplan.program.lower import LoweredSegment, Program
from shardplan.sharding.layout import Axes, real_axes


class BucketCost:
    def __init__(
        self, bucket: Bucket, members: Sequence[WeightCost], cost_model: CostModel
    ) -> None:
        self.bucket, self.members = bucket, members
        self.copy = sum(each.copy for each in members)
        self.gathered = sum(each.gathered for each in members)
        self.gradient = sum(each.gradient for each in members)
        self.unreduced = sum(each.unreduced for each in members)
        self.arriving = arriving_bytes(cost_model, self.gradient, self.unreduced)
        self.fetch_s = sum(each.fetch_s for each in members)
        self.collect_s = sum(each.collect_s for each in members)
        self.fetches = [transfer for each in members for transfer in each.fetch_transfers]
        self.collects = [transfer for each in members for transfer in each.collect_transfers]

        def collective(kind: str, axes: Axes, size: int) -> list[Transfer]:
            return [cost_model.transfer(kind, axes, size)] if axes and size else []

        amax = sum(each.amax for each in members)
        for transfer in collective("all_reduce", real_axes(cost_model.mesh), amax):
            self.fetches.append(transfer)
            self.fetch_s += transfer.seconds
        self.gather = collective("all_gather", bucket.axes, self.gathered)
        train, sent = cost_model.config.train, self.unreduced
        if train.other_trainer and not train.other_trainer.reduces_in_fp32:
            sent //= 2 if train.precision == "bf16-mixed" else 1
        self.scatter = collective("reduce_scatter", bucket.axes, sent)
        self.sum = collective("all_reduce", bucket.replica_axes, self.gradient)


def arriving_bytes(cost_model: CostModel, gradient: int, unreduced: int) -> int:
    """What a reduce-scatter receives into. On gloo that is every other rank's addend."""
    return gradient if cost_model.backend.has_reduce_scatter else unreduced - gradient


_BUCKETS = Cache[list[BucketCost]]()


def bucket_costs(
    program: Program, segment: LoweredSegment, cost_model: CostModel
) -> list[BucketCost]:
    decisions, known = program.decisions, cost_model.entries(_BUCKETS)
    storages = tuple([decisions.parameters[name] for name in segment.parameters])
    key = segment.body, segment.weight_uses, storages
    if (costs := known.get(key)) is None:
        costs = known[key] = []
        for bucket in buckets_of(program, segment, cost_model.backend):
            members = [
                weight_cost(cost_model, decisions.factored, segment.inputs[m.slot], m.storage)
                for m in bucket.members
            ]
            costs.append(BucketCost(bucket, members, cost_model))
    return costs
