"""A training step with the planned optimizer, and its measured cost beside the estimate."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardplan.jobs.compare import rows_of
from shardplan.jobs.meter import peak_bytes, training_state
from shardplan.plan import Plan
from shardplan.program.weight_formats import weight_format
from shardplan.runtime.distributed.ranks import Ranks
from shardplan.runtime.engine import Engine
from shardplan.runtime.model import ShardedModel
from shardplan.trace.trees import tree_leaves

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "muon": torch.optim.Muon,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "sgd-momentum": partial(torch.optim.SGD, momentum=0.9),
    "adamax": torch.optim.Adamax,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
}


class PlannedOptimizer:
    """The optimizer that a plan was priced with. Muon leaves some weights to AdamW."""

    def __init__(self, engine: Engine, parameters: Mapping[str, Tensor], lr: float) -> None:
        factored, train = engine.planned.decisions.factored, engine.plan.config.train
        groups: dict[str, list[Tensor]] = {}
        for name, parameter in parameters.items():
            if kind := weight_format(train, factored, factored.graph.parameters[name]).optimizer:
                groups.setdefault(kind, []).append(parameter)
        self._optimizers = []
        for kind, members in groups.items():
            # A dry run's tensors are on the CPU, where torch would not choose as it does on a GPU.
            has_choice = kind not in ("adamw-fused", "muon")
            options = {"foreach": engine.ranks.backend.foreach_optimizer} if has_choice else {}
            self._optimizers.append(OPTIMIZERS[kind](members, lr=lr, **options))

    @property
    def state(self) -> dict[Tensor, Any]:
        return {p: state for each in self._optimizers for p, state in each.state.items()}

    def step(self) -> None:
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()


class Trainer:
    def __init__(self, model: ShardedModel, learning_rate: float) -> None:
        self._model, engine = model, model._shardplan
        self._optimizer = PlannedOptimizer(engine, engine.parameters, learning_rate)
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
        engine = self._model._shardplan
        loss = engine.run_as_planned(engine.agree(batch, engine.cutter.step_rows))
        self._optimizer.step()
        if engine.ranks.backend.is_cuda:
            torch.cuda.synchronize()
        self.loss = math.nan if loss is None else loss.item()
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
