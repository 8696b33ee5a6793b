"""How long pipeline stages wait for one another."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardplan.cost.device import Turn
from shardplan.cost.model import CostModel, Transfer
from shardplan.cost.network import Network
from shardplan.program.pipeline import passes

_ROUNDS = 4
"""After this many micro-batches per stage, each further one adds the same time."""


@dataclass
class VirtualStageTimes:
    """Seconds, by whether they are for the forward pass."""

    passes: dict[tuple[Turn, bool], float] = field(default_factory=dict)
    sends: dict[bool, float] = field(default_factory=dict)


def send_transfer(cost_model: CostModel, nbytes: int) -> Transfer:
    """Every device of a stage sends to its like in the next, over the slowest link between two."""
    cluster = cost_model.config.cluster
    if "pairs" not in cost_model.memo:
        apart = cluster.devices_per_node if cluster.nodes > 1 else math.prod(cost_model.mesh)
        cost_model.memo["pairs"] = Network(cluster, (2, apart))
    network: Network = cost_model.memo["pairs"]  # type: ignore[assignment]
    # A pair's all-gather sends one half each way.
    seconds = network.time("all_gather", (0,), 2 * nbytes)
    return Transfer("send", (), nbytes, seconds, int(cluster.nodes > 1))


def finishing_times(
    legs: Sequence[VirtualStageTimes], ranks: int, micro_batches: int
) -> list[float]:
    """When each rank ends its last backward pass."""
    if micro_batches <= (_ROUNDS + 1) * ranks:
        return _played(legs, ranks, micro_batches)
    short, long = (_played(legs, ranks, rounds * ranks) for rounds in (_ROUNDS, _ROUNDS + 1))
    more = micro_batches / ranks - _ROUNDS
    return [base + (later - base) * more for base, later in zip(short, long, strict=True)]


def _played(legs: Sequence[VirtualStageTimes], ranks: int, count: int) -> list[float]:
    """torch's 1F1B schedule waits for each send; its interleaved one sends in the background."""
    queues = [deque(passes(rank, ranks, len(legs), count)) for rank in range(ranks)]
    clocks, blocking = [0.0] * ranks, len(legs) == ranks
    arrivals = {(0, micro_batch, True): 0.0 for micro_batch in range(count)}
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue and queue[0] in arrivals:
                leg, micro_batch, is_forward = due = queue.popleft()
                turn: Turn = (
                    "last" if micro_batch == count - 1 else "middle" if micro_batch else "first"
                )
                end = max(clocks[rank], arrivals[due]) + legs[leg].passes[turn, is_forward]
                sent = end + legs[leg].sends[is_forward]
                clocks[rank] = sent if blocking else end
                if is_forward and leg == len(legs) - 1:
                    arrivals[leg, micro_batch, False] = end
                else:
                    arrivals[leg + (1 if is_forward else -1), micro_batch, is_forward] = sent
    return clocks
