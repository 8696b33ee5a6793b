"""Prices a stored plan's decisions with this release's tracer and cost model."""

from shardplan.cost.estimate import estimate
from shardplan.plan import Plan
from shardplan.plan.versions import COST_MODEL, TRACE_VERSION
from shardplan.program.upgrade import upgraded
from shardplan.search.problem import Problem
from shardplan.trace.result import Trace


def priced_again(plan: Plan, problem: Problem) -> Plan:
    plan = upgraded(plan, problem.trace)
    cost_model = problem.cost_model(tuple(plan.mesh.shape), plan.micro_batches)
    fresh = estimate(problem.repriced(plan).simulation, cost_model)
    return plan.model_copy(update={"config": problem.config, "estimate": fresh})


def up_to_date(plan: Plan, traced: Trace) -> Plan:
    """`plan`, priced again if its estimate is an older release's, to compare a run with."""
    if (plan.graph.trace_version, plan.estimate.cost_model) == (TRACE_VERSION, COST_MODEL):
        return plan
    return priced_again(plan, Problem(plan.config, traced))
