"""What parameters cost: their state, their traffic and the optimizer's step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardplan.cost.model import Cache, CostModel, Transfer
from shardplan.ir.graph import TensorType
from shardplan.program.decisions import Storage, unsharding
from shardplan.program.weight_formats import WeightFormat, weight_format
from shardplan.sharding.factored import Factored
from shardplan.sharding.layout import Atoms, group_size


class Optimizer(NamedTuple):
    """torch's default implementation, in tensors the size of the parameter."""

    states: int
    passes: int
    """Reads and writes of a step."""
    foreach_temporaries: int
    """On a GPU, all parameters are updated at once."""
    loop_temporaries: int
    """On a CPU they are updated in turn, and the last one's denominator is still alive."""


OPTIMIZERS = {
    "sgd": Optimizer(0, 3, 0, 0),
    "sgd-momentum": Optimizer(1, 8, 0, 0),
    "adam": Optimizer(2, 18, 1, 2),
    "adamw": Optimizer(2, 20, 1, 2),
    "adamw-fused": Optimizer(2, 7, 0, 0),
    "muon": Optimizer(1, 13, 0, 0),
    "adamax": Optimizer(2, 19, 1, 2),
    "adagrad": Optimizer(1, 13, 2, 1),
    "rmsprop": Optimizer(1, 13, 1, 1),
}
_NEWTON_SCHULZ_STEPS = 5
_BF16 = 2


@dataclass(frozen=True)
class WeightCost:
    """One parameter under one way of storing it. Sizes are bytes on one device."""

    elements: int
    """Of its shard."""
    shards: int
    """The ranks that it is gathered from."""
    shard: int
    gradient: int
    optimizer_state: int
    optimizer_s: float
    optimizer_scratch: int
    """What its update holds beside the optimizer's usual temporaries."""
    gathered: int
    """Its share of the bucket's gathered buffer."""
    copy: int
    """What its ops read, where that is not the shard itself."""
    raw_gradient: int
    """Its gradient as its ops produce it."""
    unreduced: int
    """Its share of the bucket's gradient buffer."""
    fetch_s: float
    """Copies and blocking collectives, each time that it is gathered."""
    collect_s: float
    """The same for each gradient."""
    fetch_transfers: tuple[Transfer, ...]
    collect_transfers: tuple[Transfer, ...]
    amax: int = 0
    """Its share of the amax that ranks agree on before they gather it in fp8."""

    @property
    def state(self) -> int:
        return self.shard + self.gradient + self.optimizer_state


_BY_PARAMETER = Cache[WeightCost]()
_BY_KIND = Cache[WeightCost]()
"""Parameters of one type that are stored alike share a cost."""


def weight_cost(
    cost_model: CostModel, factored: Factored, value: int, storage: Storage
) -> WeightCost:
    known, key = cost_model.entries(_BY_PARAMETER), (factored, value, storage)
    if (cost := known.get(key)) is None:
        kind, atoms = factored.graph.types[value], factored.atoms[value]
        stored_as = weight_format(cost_model.config.train, factored, value)
        alike = cost_model.entries(_BY_KIND)
        kind_key = kind, id(atoms), storage.layout, storage.stored, stored_as
        if kind_key not in alike:
            alike[kind_key] = _weight_cost(cost_model, kind, atoms, storage, stored_as)
        cost = known[key] = alike[kind_key]
    return cost


def _weight_cost(
    cost_model: CostModel, kind: TensorType, atoms: Atoms, storage: Storage, stored_as: WeightFormat
) -> WeightCost:
    mesh, trained = cost_model.mesh, kind.differentiable
    item, stored_item = kind.item_size, stored_as.item_size
    way = unsharding(atoms, storage.layout, storage.stored, mesh)
    elements = math.prod(cost_model.local_sizes(kind.shape, storage.stored))
    widened = base = elements * group_size(mesh, way.axes)
    fetches, collects = [], []
    for dim in way.resharded_dims:
        if axes := tuple(axis for axis in storage.stored[dim] if axis not in way.axes):
            widened *= group_size(mesh, axes)
            fetches.append(cost_model.transfer("all_gather", axes, widened * item))
            collects += [cost_model.transfer("reduce_scatter", axes, widened * item)] * trained
    used = cost_model.local_bytes(kind, atoms, storage.layout)
    copy = used if way.axes or way.resharded_dims or stored_item != item else 0
    optimizer, shard = OPTIMIZERS[stored_as.optimizer or "sgd"], math.ceil(elements * stored_item)
    update_s, scratch = cost_model.copy_s(shard * optimizer.passes * trained), 0
    if stored_as.optimizer == "muon":
        seconds, scratch = _orthogonalising(cost_model, kind, storage)
        update_s += seconds
    resharding = cost_model.copy_s(2 * widened * item) if way.resharded_dims else 0
    packing = cost_model.copy_s(elements * (stored_item + item)) if way.axes else 0
    unpacking = cost_model.copy_s(copy + (copy if way.axes else shard)) if copy else 0
    sent, amax = elements * item, 0
    if stored_as.is_gathered_in_fp8 and way.axes:
        sent = item * math.ceil(elements / item)
        amax = item * math.prod(map(cost_model.number, kind.shape[:-2]))
        # The shard is read for its amax, cast and rounded. The whole is widened, and then scaled.
        passes = elements * stored_item, elements * (stored_item + item), elements * (item + 1)
        packing = sum(map(cost_model.copy_s, passes))
        unpacking = cost_model.copy_s(base * (1 + item)) + cost_model.copy_s(2 * base * item)
    if stored_as.is_nf4:
        # Codes are widened to indices, looked up in a table and scaled, each in its own kernel.
        unpacking += cost_model.copy_s(elements * (4 + 4 * item))
    collecting = resharding + cost_model.copy_s(base * (item + stored_item)) if trained else 0
    return WeightCost(
        elements=elements,
        shards=group_size(mesh, way.axes),
        shard=shard,
        gradient=shard * trained,
        optimizer_state=shard * optimizer.states * trained,
        optimizer_s=update_s,
        optimizer_scratch=scratch,
        gathered=sent * group_size(mesh, way.axes) * bool(way.axes),
        copy=copy,
        raw_gradient=used * trained,
        unreduced=int(base * stored_item) * trained,
        fetch_s=packing + unpacking + resharding + sum(each.seconds for each in fetches),
        collect_s=collecting + sum(each.seconds for each in collects),
        fetch_transfers=tuple(fetches),
        collect_transfers=tuple(collects),
        amax=amax,
    )


def _orthogonalising(
    cost_model: CostModel, kind: TensorType, storage: Storage
) -> tuple[float, int]:
    """The seconds and bytes of Muon's iteration, which each rank runs on the gathered update."""
    short, long = sorted(map(cost_model.number, kind.shape))
    whole, gram = _BF16 * short * long, _BF16 * short * short
    products = (short, short, long), (short, short, short), (short, long, short)
    seconds = _NEWTON_SCHULZ_STEPS * sum(map(cost_model.bf16_matmul_s, products))
    if axes := tuple(sorted(axis for axes in storage.stored for axis in axes)):
        seconds += cost_model.transfer("all_gather", axes, whole).seconds
    return seconds, 3 * whole + 2 * gram


def optimizer_temporaries(cost_model: CostModel, gradients: Sequence[int]) -> int:
    """Given each trained parameter's bytes, in the optimizer's order."""
    optimizer = OPTIMIZERS[cost_model.config.train.optimizer]
    if cost_model.backend.foreach_optimizer:
        return optimizer.foreach_temporaries * sum(gradients)
    each = optimizer.loop_temporaries
    pairs = zip([0, *gradients], gradients, strict=False)
    return max((before * bool(each) + each * size for before, size in pairs), default=0)
