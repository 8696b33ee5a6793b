"""Whether a committed plan is still true of its config and of the model's code."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardplan.config import LoadedConfig, load_config
from shardplan.cost.estimate import COST_MODEL, estimate
from shardplan.errors import InputError
from shardplan.plan import Plan, dumps, loads
from shardplan.planning import trace_config
from shardplan.program.binding import first_difference
from shardplan.report.diff.changes import input_changes
from shardplan.solve.search import Progress
from shardplan.solve.setting import Setting

_ROUNDING = 2e-5
"""A plan holds six significant digits."""


@dataclass(frozen=True)
class Verdict:
    reasons: list[str]
    """Why the plan is stale; empty if it is current."""
    notes: list[str]
    setting: Setting


def config_of(plan: Plan, path: Path) -> LoadedConfig:
    config = path.resolve().parent / plan.source.config
    if not config.is_file():
        raise InputError(
            f"{path} was made from {plan.source.config}, relative to itself, and there is no such "
            "file. Move the plan back beside its config, or plan again."
        )
    return load_config(config.resolve(), plan.source.overrides)


def check_plan(plan: Plan, path: Path, progress: Progress) -> Verdict:
    loaded = config_of(plan, path)
    setting = trace_config(loaded, progress)
    inputs = plan.graph.model_copy(update={"inputs": setting.trace.inputs.to_json()})
    today = plan.model_copy(update={"config": loaded.config, "graph": inputs})
    changes = input_changes(plan, today)
    reasons = [
        f"{each.aspect} {each.subject} was {each.old}, and is {each.new}" for each in changes
    ]
    if difference := first_difference(plan, setting.graph):
        reasons.append(difference)
    if reasons:
        return Verdict(reasons, [], setting)
    if plan.estimate.cost_model != COST_MODEL:
        note = (
            f"its estimate is from cost model {plan.estimate.cost_model}, and this shardplan has "
            f"{COST_MODEL}; it was not priced again"
        )
        return Verdict([], [note], setting)
    progress("Pricing")
    return Verdict(_misestimates(plan, setting), [], setting)


def _misestimates(plan: Plan, setting: Setting) -> list[str]:
    mesh = tuple(plan.mesh.shape)
    priced = setting.repriced(plan)
    fresh = estimate(priced.simulation, setting.pricer(mesh, plan.micro_batches))
    again = loads(dumps(plan.model_copy(update={"estimate": fresh})), "plan").estimate
    found = list(_differences("estimate", plan.estimate.model_dump(), again.model_dump()))
    return found[:3] + [f"and {len(found) - 3} more figures differ"] * (len(found) > 3)


def _differences(name: str, written: Any, priced: Any) -> Iterator[str]:
    if isinstance(written, dict) and isinstance(priced, dict) and written.keys() == priced.keys():
        for key in written:
            yield from _differences(f"{name}.{key}", written[key], priced[key])
    elif isinstance(written, list) and isinstance(priced, list) and len(written) == len(priced):
        for index, pair in enumerate(zip(written, priced, strict=True)):
            yield from _differences(f"{name}[{index}]", *pair)
    elif isinstance(written, dict | list):
        yield f"{name} lists other entries than its decisions give"
    elif written != priced and not (
        isinstance(priced, float)
        and math.isclose(written, priced, rel_tol=_ROUNDING, abs_tol=1e-12)
    ):
        yield f"{name} says {written}, but its decisions are priced at {priced}"
