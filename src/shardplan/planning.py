"""The planner from end to end: build the model, trace it, and solve."""

from pathlib import Path

from torch import nn

from shardplan.config import LoadedConfig
from shardplan.errors import InputError
from shardplan.models import ModelSource
from shardplan.plan import Plan, read_plan
from shardplan.plan.model import Source
from shardplan.solve.planner import solve
from shardplan.solve.search import Progress
from shardplan.solve.setting import Setting


def trace_config(loaded: LoadedConfig, progress: Progress) -> Setting:
    progress("Building the model without weights")
    source = ModelSource(loaded.config, loaded.directory)
    model = source.build_meta()
    progress("Tracing")
    return Setting(loaded.config, source.trace(model), first_names(model))


def first_names(model: nn.Module) -> dict[str, str]:
    """For every name of a parameter, tied ones too, the name that the graph knows it by."""
    firsts = {id(parameter): name for name, parameter in model.named_parameters()}
    return {name: firsts[id(p)] for name, p in model.named_parameters(remove_duplicate=False)}


def make_plan(
    loaded: LoadedConfig, source: Source, progress: Progress, earlier: Plan | None = None
) -> Plan:
    """The decisions of an `earlier` plan are kept unless new ones are clearly better."""
    return solve(trace_config(loaded, progress), source, progress, earlier)


def earlier_plan(path: Path) -> Plan | None:
    try:
        return read_plan(path) if path.is_file() else None
    except InputError:
        return None
