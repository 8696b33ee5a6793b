"""A training step with the planned optimizer, and its measured cost beside the estimate."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.jobs.compare import rows_of
from shardplan.jobs.meter import peak_bytes, training_state
from shardplan.plan import Plan
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.runtime.model import ShardedModel
from shardplan.trace.trees import tree_leaves

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "sgd-momentum": partial(torch.optim.SGD, momentum=0.9),
    "adamax": torch.optim.Adamax,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
}


def planned_optimizer(
    plan: Plan, parameters: Iterable[Tensor], **options: Any
) -> torch.optim.Optimizer:
    # A group may be empty, as on a pipeline stage whose layers are all frozen.
    groups = [{"params": [parameter for parameter in parameters if parameter.requires_grad]}]
    return OPTIMIZERS[plan.config.train.optimizer](groups, **options)


class Trainer:
    def __init__(self, model: ShardedModel, plan: Plan, learning_rate: float) -> None:
        self._model = model
        self._optimizer = planned_optimizer(plan, model.parameters(), lr=learning_rate)
        self.loss = self.seconds = 0.0
        """Of the latest step."""

    def step(self, batch: dict[str, Any]) -> None:
        """`batch` has the rows of all data ranks."""
        self._step(self._own_rows(batch))

    def metered_step(self, batch: dict[str, Any]) -> int:
        """A step's peak bytes on this rank. Watching a CPU's memory slows the step."""
        rows = self._own_rows(batch)
        resident = [
            *training_state(self._model, self._optimizer),
            *tree_leaves(rows, Tensor).values(),
        ]
        return peak_bytes(partial(self._step, rows), resident)

    def _own_rows(self, batch: dict[str, Any]) -> dict[str, Any]:
        shard = self._model.data_shard
        rows = torch.arange(shard.batch_size) + shard.rank * shard.batch_size
        return rows_of(self._model, batch, rows)

    def _step(self, batch: dict[str, Any]) -> None:
        start = time.perf_counter()
        loss = self._model._shardplan.forward_backward(batch, surrogate=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.loss = loss.item()  # On a GPU this waits for the whole step.
        self.seconds = time.perf_counter() - start


def measured_costs(plan: Plan, ranks: Ranks, seconds: float, peak: int) -> dict[str, Any]:
    """The worst rank's figures beside the plan's. Every rank calls this."""
    worst = torch.tensor([seconds, peak], dtype=torch.float64)
    dist.all_reduce(worst, dist.ReduceOp.MAX, group=ranks.host_group)
    return {
        "step_time_s": {"measured": worst[0].item(), "estimated": plan.estimate.step_time_s},
        "peak_memory_bytes": {
            "measured": int(worst[1]),
            "estimated": plan.estimate.peak_memory_bytes,
        },
    }
