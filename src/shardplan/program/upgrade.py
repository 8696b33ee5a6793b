"""Carries a plan over to a graph that it was not written for, and says what that changed."""

from dataclasses import replace

from shardplan.ir.fingerprint import graph_digest
from shardplan.plan import Plan
from shardplan.plan.names import Lookup, expand_ranges, family
from shardplan.plan.versions import TRACE_VERSION
from shardplan.program.binding import (
    bind,
    describe_graph,
    describe_ops,
    describe_parameters,
    describe_pipeline,
    describe_schedule,
    training_graph,
)
from shardplan.program.chunking import chunks_of
from shardplan.program.decisions import ActivationPolicy, Decisions
from shardplan.program.derive import derived_policies
from shardplan.program.staleness import changed_modules
from shardplan.sharding.factored import factorings
from shardplan.trace.result import Trace

_MOST_NAMED = 3
_TIGHT = 0.5
"""A plan under this share of its limit still fits if every tensor that it saves doubles."""


def upgraded(plan: Plan, traced: Trace) -> Plan:
    """An older tracer's plan with its decisions restated for `traced`, and its estimate as it was.

    The caller has checked that the model is the planned one.
    """
    if plan.graph.trace_version == TRACE_VERSION:
        return plan
    graph = training_graph(plan, traced.graph, strict=False)
    factored = factorings(graph, tuple(traced.inputs.batched)).on(tuple(plan.mesh.shape))
    decisions = bind(plan, factored, strict=False)
    changed = set(changed_modules(plan, traced.graph))
    is_tight = plan.estimate.peak_memory_bytes > _TIGHT * plan.config.cluster.memory_limit
    may_recompute = plan.config.search.recompute != "none"
    policies = derived_policies(
        decisions, changed, _orphans(plan, decisions), is_tight and may_recompute
    )
    decisions = replace(decisions, policies=policies)
    return plan.model_copy(
        update={
            "graph": describe_graph(traced),
            "pipeline": describe_pipeline(decisions),
            "loss_chunks": chunks_of(graph),
            "parameters": describe_parameters(decisions),
            "ops": describe_ops(decisions),
            "schedule": describe_schedule(decisions),
            "ops_without_rule": factored.ops_without_rule,
        }
    )


def upgrade_note(plan: Plan, traced: Trace) -> str | None:
    """What to tell the user of `upgraded`, if the graph is not the one that was planned."""
    if plan.graph.trace_version == TRACE_VERSION or graph_digest(traced.graph) == plan.graph.digest:
        return None
    modules = [family(module) or "(the model)" for module in changed_modules(plan, traced.graph)]
    return (
        f"The plan is from an older shardplan (trace version {plan.graph.trace_version}, now "
        f"{TRACE_VERSION}), which traced {_some(modules) or 'the model'} otherwise. It keeps its "
        "mesh, layouts and cuts, and the entries of those ops were derived again. `shardplan "
        "check` prices it again, and `shardplan check --update` rewrites it."
    )


def unmatched_note(plan: Plan, decisions: Decisions) -> str | None:
    """Names the entries of `plan` that `bind` passed over in making `decisions`, if any."""
    if not (entries := unmatched_entries(plan, decisions)):
        return None
    return (
        f"The model was traced again, and the plan's entries for {_some(entries)} no longer match "
        "its ops. The results are the same, but time and memory may differ from the estimate. "
        "Plan for the model as it is now to avoid that."
    )


def unmatched_entries(plan: Plan, decisions: Decisions) -> list[str]:
    graph, mesh = decisions.factored.graph, decisions.mesh

    def real(axes: list[int]) -> list[int]:
        return [axis for axis in axes if mesh[axis] > 1]

    entries, parameters, splits = [], Lookup(plan.parameters), Lookup(plan.ops)
    for name, storage in decisions.parameters.items():
        planned = parameters.get(name)
        found = decisions.factored.atoms[graph.parameters[name]].dims_mapping(storage.layout)
        if planned and list(map(real, planned.dims_mapping)) != list(map(list, found)):
            entries.append(name)
    for name, strategy in zip(graph.names, decisions.strategies, strict=True):
        split = splits.get(name) or {}
        if any(real(axes) and tuple(real(axes)) not in strategy.splits for axes in split.values()):
            entries.append(name)
    running = set(map(family, graph.names))
    entries += [name for name in plan.ops if family(name) not in running]
    entries += _orphans(plan, decisions)
    if len(decisions.checkpoints) < len(plan.schedule.checkpoints):
        entries.append("schedule.checkpoints")
    return list(map(family, entries))


def _orphans(plan: Plan, decisions: Decisions) -> dict[str, ActivationPolicy]:
    """The ops that the schedule names and the graph lacks."""
    names = set(decisions.factored.graph.names)
    lists: dict[ActivationPolicy, list[str]] = {
        "offload": plan.schedule.offload,
        "recompute": plan.schedule.recompute,
    }
    return {
        entry: policy
        for policy, entries in lists.items()
        for entry in expand_ranges(entries)
        if entry not in names and entry.rpartition("<")[0] not in names
    }


def _some(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    listed = ", ".join(names[:_MOST_NAMED])
    return f"{listed} and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else listed
