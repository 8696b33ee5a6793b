"""Applies plans to the models that a Trainer is given."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from shardplan.errors import InputError, StalePlanError
from shardplan.integrations.trainer.arguments import stop_checkpointing
from shardplan.models import ModelSource
from shardplan.plan import Plan, read_plan
from shardplan.runtime.apply import apply, plan_path
from shardplan.runtime.model import ShardedModel
from shardplan.runtime.traces.retracing import warn


@dataclass(frozen=True)
class Sharding:
    """The arguments that `shardplan.trainer` adds."""

    plan: str | os.PathLike[str] | None
    weights: str | os.PathLike[str] | Literal[False] | None
    fresh: Collection[str]

    def apply_to(self, model: nn.Module, optimizer: Optimizer | None) -> ShardedModel:
        """An optimizer that the script has built already goes on with the sharded weights."""
        if isinstance(model, ShardedModel):
            return model
        stop_checkpointing(model)
        path, names = plan_path(self.plan), {p: name for name, p in model.named_parameters()}
        weights = _planned_weights(model, path) if self.weights is None else self.weights
        sharded = apply(model, path, weights=weights or None, fresh=self.fresh)
        if optimizer is not None:
            if sharded is not model:
                raise InputError(
                    "The plan adds LoRA adapters, which this optimizer does not hold. Add them "
                    "with PEFT before you build it, or leave it to the Trainer."
                )
            _rebind(optimizer, names, dict(sharded.named_parameters()))
        return sharded

    def apply_to_reference(self, model: nn.Module, trained: Plan) -> ShardedModel | None:
        """With the first plan of `cluster.shared_with` that is for this model."""
        if isinstance(model, ShardedModel):
            return model
        refusal = None
        for location in trained.config.cluster.shared_with:
            path = trained.source.directory(plan_path(self.plan)) / location
            if read_plan(path).config.train.forward_only:
                try:
                    return apply(model, path, weights=_planned_weights(model, path))
                except StalePlanError as error:
                    refusal = error
        if refusal:
            raise refusal
        warn(
            "The reference model is kept whole on every rank, and is not in the plan's estimate. "
            "Plan it with train.forward_only = true, and name that plan in cluster.shared_with."
        )
        return None


def _planned_weights(model: nn.Module, path: Path) -> str | None:
    """A model on the meta device is filled from the release that its plan's config names."""
    if not any(parameter.is_meta for parameter in model.parameters()):
        return None
    plan = read_plan(path)
    weights = ModelSource(plan.config, plan.source.directory(path)).pretrained_weights()
    if weights:
        warn(f"The model is filled from {weights}. To train from scratch, pass weights=False.")
    return weights


def _rebind(optimizer: Optimizer, names: dict[Any, str], now: dict[str, nn.Parameter]) -> None:
    """Another pipeline stage may hold a parameter, and then it is left out."""
    if any(optimizer.state.values()) or any(
        parameter not in names for group in optimizer.param_groups for parameter in group["params"]
    ):
        raise InputError(
            "This optimizer has state already, or parameters that are not the model's. Call "
            "shardplan.apply yourself, and build the optimizer after that."
        )
    for group in optimizer.param_groups:
        group["params"] = [now[names[p]] for p in group["params"] if names[p] in now]
        group.pop("param_names", None)
