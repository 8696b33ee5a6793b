"""`shardplan.apply`: checks that a model is the planned one, and shards it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from torch import nn

from shardplan.errors import InputError, StalePlanError, TraceError
from shardplan.models import load_loss
from shardplan.plan import Plan, read_plan
from shardplan.plan.names import Lookup
from shardplan.program.binding import first_difference, parameter_difference
from shardplan.runtime.engine import Engine
from shardplan.runtime.materialize import materialize
from shardplan.runtime.model import ShardedModel, sharded_class
from shardplan.runtime.ranks import join
from shardplan.trace.inputs import Inputs
from shardplan.trace.tracer import LossFunction, Trace, trace

PLAN_VARIABLE = "SHARDPLAN_PLAN"


def apply(model: nn.Module, plan: str | os.PathLike[str] | None = None) -> ShardedModel:
    """Shard `model` in place as `plan` says, and return it. Every rank calls this.

    Args:
        plan: the plan's path. Under `shardplan apply PLAN -- SCRIPT` it may be left out.

    Raises:
        StalePlanError: if the model is not the one that the plan was made for.
    """
    path = plan or os.environ.get(PLAN_VARIABLE)
    if not path:
        raise InputError("Pass the plan's path, or launch with `shardplan apply PLAN -- SCRIPT`.")
    loaded = read_plan(path)
    loss = load_loss(loaded.config, config_directory(loaded, path))
    return shard(model, loaded, trace_as_planned(model, loaded, loss), loss)


def config_directory(plan: Plan, path: str | os.PathLike[str]) -> Path:
    return (Path(path).resolve().parent / plan.source.config).resolve().parent


def trace_as_planned(model: nn.Module, plan: Plan, loss: LossFunction | None) -> Trace:
    if isinstance(model, ShardedModel):
        raise InputError("This model is already sharded. Apply a plan to a fresh one.")
    entries = Lookup(plan.parameters)
    for name, parameter in model.named_parameters():
        entry = entries.get(name)
        _refuse_if(parameter_difference(entry, name, parameter.shape, parameter.requires_grad))
    config = plan.config
    try:
        with _in_train_mode(model):
            traced = trace(
                model,
                Inputs.from_json(plan.graph.inputs, plan.graph.sizes),
                precision=config.train.precision,
                loss=loss,
                on_cuda=not config.cluster.is_cpu,
            )
    except TraceError as error:
        raise StalePlanError(f"The model is not the planned one, which traced. {error}") from error
    _refuse_if(first_difference(plan, traced.graph))
    return traced


def shard(model: nn.Module, plan: Plan, traced: Trace, loss: LossFunction | None) -> ShardedModel:
    ranks = join(tuple(plan.mesh.shape), plan.config.cluster.is_cpu)
    engine = Engine(model, plan, traced, loss, ranks)
    stored = {name: kept.stored for name, kept in engine.planned.decisions.parameters.items()}
    materialize(model, stored, ranks, plan.config.train.precision)
    model.__class__ = cast(Any, sharded_class(type(model)))
    model._shardplan = cast(Any, engine)
    return cast(ShardedModel, model)


def _refuse_if(difference: str | None) -> None:
    if difference:
        raise StalePlanError(
            f"The model is not the planned one: {difference}. Build it as the plan's config does, "
            "or run `shardplan plan` again."
        )


@contextmanager
def _in_train_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.train()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
