"""From a config and a trace to a plan."""

import math

from shardplan.cost.estimate import estimate
from shardplan.errors import InputError, NoPlanFitsError
from shardplan.plan import FORMAT_VERSION, Plan
from shardplan.plan.model import Baseline, MeshSpec, Solver, SolverStatus, Source
from shardplan.plan.names import Lookup
from shardplan.plan.versions import installed_versions
from shardplan.program.axes import context_axes, expert_axes
from shardplan.program.binding import (
    describe_graph,
    describe_ops,
    describe_parameters,
    describe_pipeline,
    describe_schedule,
)
from shardplan.program.chunking import chunks_of
from shardplan.program.upgrade import upgraded
from shardplan.solve.alternatives import alternatives
from shardplan.solve.baselines import Tuned
from shardplan.solve.choice import Choice
from shardplan.solve.lottery import draw
from shardplan.solve.pins import Pins, resolve_pins
from shardplan.solve.search import Progress, evenly_shared_s
from shardplan.solve.setting import Priced, Setting
from shardplan.solve.shortfall import shortfall
from shardplan.spmd.layout import group_size

_OPTIMAL_GAP = 0.01
_CLEARLY_BETTER = 1.01


def solve(
    setting: Setting,
    source: Source,
    progress: Progress = lambda _: None,
    earlier: Plan | None = None,
) -> Plan:
    pins = pins_of(setting)
    if source.random_seed is not None:
        drawn = draw(setting, pins, source.random_seed)
        return write_down(setting, drawn, source, Solver(status="random", gap=1))
    choice = Choice(setting, pins, progress)
    choice.compare_with_recipes()
    choice.search()
    best, tuned = choice.best, choice.tuned
    if best is None or not best.fits:
        raise NoPlanFitsError(" ".join([shortfall(setting, choice), *choice.notes]))
    if earlier and (kept := _repriced(setting, earlier, pins)):
        rival = min((t.priced.seconds for t in tuned.values() if t.priced.fits), default=math.inf)
        if kept.seconds <= min(best.seconds * _CLEARLY_BETTER, max(rival, best.seconds)):
            best = kept
    return write_down(setting, best, source, _outcome(setting, choice, best), tuned)


def _outcome(setting: Setting, choice: Choice, best: Priced) -> Solver:
    bound = choice.bound
    # The bound is on the solver's model of the simulator. A plan well below it refutes it.
    is_refuted = bound > best.seconds * (1 + _OPTIMAL_GAP)
    if is_refuted:
        bound = evenly_shared_s(setting)
    gap = round(min(max(1 - bound / best.seconds, 0), 1), 4)
    status: SolverStatus
    if setting.config.recipe:
        status = "recipe"
    elif is_refuted:
        status = "unproven"
    elif gap <= _OPTIMAL_GAP:
        status = "optimal"
    else:
        status = "effort_limit" if choice.exhausted else "unproven"
    return Solver(status=status, gap=gap, notes=choice.notes)


def _repriced(setting: Setting, earlier: Plan, pins: Pins) -> Priced | None:
    """An earlier plan's decisions on today's graph, if they are still allowed and still fit."""
    old, new, mesh = earlier.config, setting.config, tuple(earlier.mesh.shape)
    same_rules = (old.search, old.recipe, old.cluster.devices) == (
        new.search,
        new.recipe,
        new.cluster.devices,
    )
    if not same_rules or earlier.source.random_seed is not None:
        return None
    rows = earlier.micro_batches * group_size(mesh, earlier.mesh.data_axes)
    if new.batch.global_size % rows or earlier.micro_batches not in setting.micro_batch_counts(
        mesh
    ):
        return None
    entries = Lookup(earlier.parameters)
    for name, value in setting.graph.parameters.items():
        entry, shape = entries.get(name), list(setting.graph.types[value].shape)
        if (
            entry is None
            or len(entry.shape) != len(shape)
            or (name in pins and entry.shape != shape)
        ):
            return None
    try:
        priced = setting.repriced(upgraded(earlier, setting.trace))
    except InputError:
        return None
    return priced if priced.fits else None


def pins_of(setting: Setting) -> Pins:
    graph = setting.graph
    ranks = {name: len(graph.types[value].shape) for name, value in graph.parameters.items()}
    names = {**{name: name for name in ranks}, **setting.aliases}
    return resolve_pins(setting.config.search.pin, names, ranks)


def write_down(
    setting: Setting,
    priced: Priced,
    source: Source,
    solver: Solver,
    tuned: dict[str, Tuned] | None = None,
) -> Plan:
    decisions = priced.decisions
    pricer = setting.pricer(decisions.mesh, decisions.micro_batches)
    return Plan(
        format_version=FORMAT_VERSION,
        versions=installed_versions(),
        source=source,
        config=setting.config,
        graph=describe_graph(setting.trace),
        mesh=MeshSpec(
            shape=list(decisions.mesh),
            data_axes=list(decisions.data_axes),
            context_axes=context_axes(decisions),
            expert_axes=expert_axes(decisions),
        ),
        micro_batches=decisions.micro_batches,
        pipeline_stages=decisions.pipeline_stages,
        pipeline=describe_pipeline(decisions),
        loss_chunks=chunks_of(decisions.factored.graph),
        parameters=describe_parameters(decisions),
        ops=describe_ops(decisions),
        schedule=describe_schedule(decisions),
        ops_without_rule=decisions.factored.ops_without_rule,
        estimate=estimate(priced.simulation, pricer),
        solver=solver,
        baselines=[
            Baseline(
                name=name,
                settings=_settings(best),
                step_time_s=best.priced.seconds,
                peak_memory_bytes=best.priced.peak,
                fits=best.priced.fits,
            )
            for name, best in (tuned or {}).items()
        ],
        alternatives={} if solver.status == "random" else alternatives(decisions, pricer),
    )


def _settings(tuned: Tuned) -> str:
    stages, legs = tuned.priced.decisions.pipeline_stages, len(tuned.priced.decisions.cuts) + 1
    degrees = {"pp": stages, "virtual_stages": legs // stages}
    parts = [f"{name}={degree}" for name, degree in degrees.items() if degree > 1]
    return ", ".join(
        [*parts, *[f"zero_stage={tuned.roles.zero_stage}"] * (stages > 1), tuned.describe()]
    )
