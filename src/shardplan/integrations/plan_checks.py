"""Compares a trainer's settings with its plan, before the first step."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from shardplan.cost.weights import OPTIMIZERS
from shardplan.errors import InputError
from shardplan.plan import Plan
from shardplan.runtime.traces.retracing import warn

_PROBE_SHAPE = 64, 64


class Setting(NamedTuple):
    name: str
    """As the trainer calls it."""
    value: int


def check_global_batch(plan: Plan, size: Setting, steps: Setting, rows_each: int = 1) -> None:
    """`rows_each` is 2 where each of the trainer's samples is a pair."""
    ranks, planned = plan.config.cluster.devices, plan.config.batch.global_size
    given = size.value * steps.value * ranks * rows_each
    if given == planned:
        return
    pairs = f" x {rows_each} rows in a pair" if rows_each > 1 else ""
    fix = f"Set batch.global_size = {given} and plan again"
    per_rank, rest = divmod(planned, ranks * rows_each)
    if not rest:
        count = steps.value if per_rank % steps.value == 0 else 1
        fix += f", or use {size.name}={per_rank // count} and {steps.name}={count}"
    raise InputError(
        f"The plan is for a global batch of {planned}, and this run has {given}: "
        f"{size.name}={size.value} x {steps.name}={steps.value} x {ranks} ranks{pairs}. {fix}."
    )


def check_precision(plan: Plan, given: str, spellings: Mapping[str, tuple[str, ...]]) -> None:
    """`spellings` has, for each precision of a plan, the trainer's settings that agree with it."""
    planned = plan.config.train.precision
    if given not in spellings[planned]:
        fix = f"Use {spellings[planned][0]}"
        if meant := next((name for name, each in spellings.items() if given in each), None):
            fix += f', or set train.precision = "{meant}" and plan again'
        raise InputError(f"The plan is for {planned}, and this run has {given}. {fix}.")


def check_optimizer_memory(plan: Plan, optimizer: Optimizer) -> None:
    name = plan.config.train.optimizer
    planned = OPTIMIZERS[name].states + OPTIMIZERS[name].foreach_temporaries
    if (needed := _copies_of_the_weights(optimizer)) > planned:
        warn(
            f"The plan is for {name}, and this run's {type(optimizer).__name__} needs more memory: "
            f"state and scratch space of {needed:g} times the trained weights, in place of "
            f"{planned}. Set train.optimizer to the one that you use, and plan again."
        )


def _copies_of_the_weights(optimizer: Optimizer) -> float:
    """Its state is measured on one small matrix. It is 0 for one that cannot be built again."""
    weight = torch.zeros(_PROBE_SHAPE, requires_grad=True)
    weight.grad = torch.ones(_PROBE_SHAPE)
    try:
        probe = type(optimizer)([{**optimizer.param_groups[0], "params": [weight]}])  # type: ignore[call-arg]
        probe.step()
    except Exception:
        return 0
    tensors = [each for each in probe.state[weight].values() if isinstance(each, torch.Tensor)]
    states = round(sum(each.nbytes for each in tensors) / weight.nbytes, 1)
    known, options = OPTIMIZERS.get(type(optimizer).__name__.lower()), optimizer.param_groups[0]
    if not known or options.get("fused") or options.get("foreach") is False:
        return states
    return states + known.foreach_temporaries
