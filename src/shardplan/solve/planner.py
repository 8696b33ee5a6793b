"""From a config and a trace to a plan."""

import math
import random
from dataclasses import replace
from typing import Literal

from shardplan.config.units import format_bytes
from shardplan.cost.estimate import estimate
from shardplan.errors import InputError, NoPlanFitsError
from shardplan.graph.fingerprint import graph_digest, module_digests
from shardplan.plan import FORMAT_VERSION, Plan
from shardplan.plan.model import Baseline, Fingerprint, MeshSpec, Solver, Source
from shardplan.plan.names import Lookup, compress
from shardplan.program.binding import bind, describe_ops, describe_parameters, describe_schedule
from shardplan.program.decisions import Fate
from shardplan.program.draw import draw_decisions
from shardplan.solve.alternatives import alternatives
from shardplan.solve.baselines import Tuned, baselines, best_of
from shardplan.solve.families import configured, recipes_on
from shardplan.solve.pins import ImpossiblePinError, Pins, required_strategies, resolve_pins
from shardplan.solve.policies import policy_fates
from shardplan.solve.recipes import recipe_decisions
from shardplan.solve.search import Progress, Search, meshes, refinements
from shardplan.solve.setting import Priced, Setting
from shardplan.solve.space import data_axis_options
from shardplan.spmd.layout import group_size

Status = Literal["optimal", "effort_limit", "recipe", "random"]
_OPTIMAL_GAP = 0.01
_CLEARLY_BETTER = 1.01
_EXPOSED_SHARE = 0.02


def solve(
    setting: Setting,
    source: Source,
    progress: Progress = lambda _: None,
    earlier: Plan | None = None,
) -> Plan:
    config = setting.config
    pins = _pins(setting)
    if source.random_seed is not None:
        return write_down(
            setting,
            _draw(setting, pins, source.random_seed),
            source,
            Solver(status="random", gap=1),
        )
    progress("Pricing hand recipes")
    tuned = baselines(setting)
    search = Search(setting, pins, progress)
    if config.recipe:
        _search_recipe(setting, search)
    else:
        shapes = meshes(config)
        seeds = [best_of(setting, recipes_on(shapes[0]))] if config.search.mesh else tuned.values()
        for seed in () if pins else filter(None, seeds):
            search.offer(seed.priced)
        search.over_meshes(shapes)
        if search.best and not config.search.mesh and not pins and _waits_for_network(search.best):
            search.over_meshes(
                refinements(search.best.decisions.mesh, config.cluster.devices_per_node)
            )
    if search.best is None or not search.best.fits:
        raise NoPlanFitsError(_shortfall(setting, search))
    best = search.best
    if earlier and (kept := _repriced(setting, earlier, pins)):
        rival = min((t.priced.seconds for t in tuned.values() if t.priced.fits), default=math.inf)
        if kept.seconds <= min(best.seconds * _CLEARLY_BETTER, max(rival, best.seconds)):
            best = kept
    gap = min(max(1 - search.bound / best.seconds, 0), 1)
    status: Status = (
        "recipe" if config.recipe else "optimal" if gap <= _OPTIMAL_GAP else "effort_limit"
    )
    return write_down(setting, best, source, Solver(status=status, gap=round(gap, 4)), tuned)


def _waits_for_network(priced: Priced) -> bool:
    spans = priced.simulation.spans
    busy = sum((span.compute_s + span.recompute_s) * span.repeats for span in spans)
    return priced.fits and busy < priced.seconds * (1 - _EXPOSED_SHARE)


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
        priced = setting.price(bind(earlier, setting.factorings.on(mesh)))
    except InputError:
        return None
    return priced if priced.fits else None


def _pins(setting: Setting) -> Pins:
    graph = setting.graph
    ranks = {name: len(graph.types[value].shape) for name, value in graph.parameters.items()}
    names = {**{name: name for name in ranks}, **setting.aliases}
    return resolve_pins(setting.config.search.pin, names, ranks)


def _search_recipe(setting: Setting, search: Search) -> None:
    roles = configured(setting)
    rows = setting.config.batch.global_size // group_size(roles.mesh, roles.data_axes)
    factored = setting.factorings.on(roles.mesh)
    layouts = [
        recipe_decisions(factored, roles, count, setting.pricer(roles.mesh, count))
        for count in setting.micro_batch_counts(roles.mesh)
        if rows % count == 0
    ]
    if roles.tensor_axis is not None and not any(
        p.layout.axes for p in layouts[0].parameters.values()
    ):
        raise InputError(
            f"recipe.tp = {roles.mesh[-1]} splits no weight of this model: none has a dim that "
            "its op can share among that many ranks. Use a smaller tp."
        )
    if tuned := best_of(setting, [roles]):
        search.offer(tuned.priced)
    search.over_schedules(layouts)


def _draw(setting: Setting, pins: Pins, seed: int) -> Priced:
    config, chance = setting.config, random.Random(seed)
    if config.recipe:
        raise InputError(
            "--random draws its own layouts, so it cannot follow a [recipe]. Drop one."
        )
    shapes = meshes(config)
    chance.shuffle(shapes)
    for mesh in shapes:
        count = chance.choice(setting.micro_batch_counts(mesh)[:3])
        factored, pricer = setting.factorings.on(mesh), setting.pricer(mesh, count)
        try:
            required = required_strategies(factored, pins, pricer)
            break
        except ImpossiblePinError:
            if mesh == shapes[-1]:
                raise
    policy = config.search.recompute
    fates: list[Fate] = ["keep"]
    fates += ["recompute"] if policy == "auto" else []
    fates += ["offload"] if config.search.offload else []
    data_axes = chance.choice(data_axis_options(pricer))
    drawn = draw_decisions(
        factored, mesh, data_axes, count, pricer.sizes, chance, fates=fates, required=required
    )
    blocks = policy_fates(drawn, pricer, policy) if policy != "auto" else []
    forced = {place: fate for block in blocks for place, fate in block.items()}
    return setting.price(replace(drawn, fates={**drawn.fates, **forced}))


def write_down(
    setting: Setting,
    priced: Priced,
    source: Source,
    solver: Solver,
    tuned: dict[str, Tuned] | None = None,
) -> Plan:
    decisions, graph, inputs = priced.decisions, setting.graph, setting.trace.inputs
    pricer = setting.pricer(decisions.mesh, decisions.micro_batches)
    return Plan(
        format_version=FORMAT_VERSION,
        source=source,
        config=setting.config,
        graph=Fingerprint(
            digest=graph_digest(graph),
            modules=compress(module_digests(graph)),
            inputs=inputs.to_json(),
            sizes=inputs.sizes,
        ),
        mesh=MeshSpec(shape=list(decisions.mesh), data_axes=list(decisions.data_axes)),
        micro_batches=decisions.micro_batches,
        pipeline_stages=1,
        parameters=describe_parameters(decisions),
        ops=describe_ops(decisions),
        schedule=describe_schedule(decisions),
        ops_without_rule=decisions.factored.ops_without_rule,
        estimate=estimate(priced.simulation, pricer),
        solver=solver,
        baselines=[
            Baseline(
                name=name,
                settings=best.describe(),
                step_time_s=best.priced.seconds,
                peak_memory_bytes=best.priced.peak,
                fits=best.priced.fits,
            )
            for name, best in (tuned or {}).items()
        ],
        alternatives={} if solver.status == "random" else alternatives(decisions, pricer),
    )


def _shortfall(setting: Setting, search: Search) -> str:
    config, smallest = setting.config, search.best
    limit = config.cluster.memory_limit
    if smallest is None:
        return (
            "The search ran out of effort before it found any plan, so it is not known whether "
            "one fits. Raise search.effort."
        )
    memory = smallest.simulation.peak.memory
    holders = ", ".join(
        f"{kind} {format_bytes(size)}"
        for kind, size in sorted(memory.items(), key=lambda p: -p[1])
        if size
    )
    state = sum(memory[kind] for kind in ("parameters", "gradients", "optimizer"))
    fixes = [f"a memory_limit of {smallest.peak:,} bytes ({format_bytes(smallest.peak)})"]
    if (room := limit - (smallest.peak - state)) > 0:
        nodes = -(-config.cluster.nodes * state // room)
        fixes.append(f"about {nodes} nodes, with the batch grown to match")
    untried = [
        advice
        for applies, advice in (
            (config.search.recompute != "auto", 'search.recompute = "auto"'),
            (not config.search.offload, "search.offload = true"),
            (config.batch.micro_batches, "leaving batch.micro_batches to the search"),
            (
                config.recipe or config.search.mesh or config.search.pin,
                "dropping the recipe, mesh or pins",
            ),
            (config.batch.seq_len and state < smallest.peak / 2, "a shorter batch.seq_len"),
            (config.train.precision == "fp32", 'train.precision = "bf16-mixed"'),
            (search.exhausted, "a higher search.effort, since the search was cut short"),
        )
        if applies
    ]
    return (
        f"No plan fits. The smallest found needs {format_bytes(smallest.peak)} per device, "
        f"{format_bytes(smallest.peak - limit)} over the limit of {format_bytes(limit)}.\n"
        f"At its peak it holds: {holders}.\nIt would fit with {', or with '.join(fixes)}."
        + (f"\nThese may help too: {'; '.join(untried)}." if untried else "")
    )
