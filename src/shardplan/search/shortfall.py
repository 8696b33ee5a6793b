"""What to say when no plan fits."""

from dataclasses import replace

from shardplan.config.units import format_bytes, format_seconds
from shardplan.cost.communicators import limit_that_holds
from shardplan.search.cuts import UncuttableError
from shardplan.search.driver import Driver
from shardplan.search.problem import Evaluated, Problem, divisors
from shardplan.search.recipes.baselines import allowed_candidates
from shardplan.search.recipes.candidates import stage_counts
from shardplan.search.recipes.tuning import best_of, ranked_pipelines

_OFFLOAD = "search.offload_optimizer = true"
_MOST_RECIPES = 3


def shortfall(problem: Problem, driver: Driver) -> str:
    config, smallest = problem.config, driver.best.plan
    if smallest is None:
        return (
            "The search ran out of effort before it found any plan, so it is not known whether "
            "one fits. Raise search.effort."
        )
    limit = smallest.limit
    memory = smallest.simulation.peak.memory
    holders = ", ".join(
        f"{kind} {format_bytes(size)}"
        for kind, size in sorted(memory.items(), key=lambda p: -p[1])
        if size
    )
    state = sum(memory[kind] for kind in ("parameters", "gradients", "optimizer"))
    enough = limit_that_holds(config.cluster, smallest.peak, smallest.communicators)
    fixes = [f"a memory_limit of {enough:,} bytes ({format_bytes(enough)})"]
    lowered = ""
    if limit < config.cluster.memory_limit:
        lowered = f" that {format_bytes(smallest.communicators)} of NCCL communicators leave"
    if (room := limit - (smallest.peak - state)) > 0:
        nodes = -(-config.cluster.nodes * state // room)
        fixes.append(f"about {nodes} nodes, with the batch grown to match")
    if stages := _stages_that_fit(problem):
        fixes.append(f'{stages} pipeline stages, which search.pipeline_stages = "auto" allows')
    target = config.train.other_trainer
    can_offload = not target or "offload_optimizer" in target.options
    if not target:
        fixes += _optimizer_settings_that_fit(problem, smallest)
    untried = [
        advice
        for applies, advice in (
            (config.search.recompute != "auto", 'search.recompute = "auto"'),
            (not config.search.offload and not target, "search.offload = true"),
            (target, "--target shardplan, which has more ways to save memory"),
            (
                memory["optimizer"]
                and can_offload
                and not config.search.offload_optimizer
                and _OFFLOAD not in fixes,
                _OFFLOAD,
            ),
            (config.batch.micro_batches, "leaving batch.micro_batches to the search"),
            (
                config.recipe or config.search.mesh or config.search.pin,
                "dropping the recipe, mesh or pins",
            ),
            (config.batch.seq_len and state < smallest.peak / 2, "a shorter batch.seq_len"),
            (
                config.model.lora and not target and config.train.frozen_precision != "nf4",
                'train.frozen_precision = "nf4"',
            ),
            (config.train.precision == "fp32", 'train.precision = "bf16-mixed"'),
            (driver.exhausted, "a higher search.effort, since the search was cut short"),
        )
        if applies
    ]
    verdict = "No plan fits."
    if driver.exhausted:
        verdict = "The search ran out of effort, so it is not known whether a plan fits."
    return (
        f"{verdict} The smallest found needs {format_bytes(smallest.peak)} per device, "
        f"{format_bytes(smallest.peak - limit)} over the limit of {format_bytes(limit)}"
        f"{lowered}.\n"
        f"At its peak it holds: {holders}.\nIt would fit with {', or with '.join(fixes)}."
        + (f"\nThese may help too: {'; '.join(untried)}." if untried else "")
        + _nearest_recipes(driver)
    )


def _nearest_recipes(driver: Driver) -> str:
    nearest = sorted(driver.baselines.items(), key=lambda pair: pair[1].evaluated.sort_key)
    lines = [
        f"\n  {name}: {format_bytes(each.evaluated.peak)}, "
        f"{format_seconds(each.evaluated.seconds)} a step ({each.describe()})"
        for name, each in nearest[:_MOST_RECIPES]
    ]
    return "\nThe nearest hand recipes:" + "".join(lines) if lines else ""


def _optimizer_settings_that_fit(problem: Problem, smallest: Evaluated) -> list[str]:
    """The first of these that changes the training least, if one is enough."""
    config, decisions = problem.config, smallest.decisions
    if not smallest.simulation.peak.memory["optimizer"]:
        return []

    def fits(optimizer: str, offloaded: frozenset[str]) -> bool:
        other = problem.with_sections(
            train=config.train.model_copy(update={"optimizer": optimizer})
        )
        if other.evaluate(replace(decisions, offloaded_state=offloaded)).fits:
            return True
        # The smallest plan has no reason to save activations while the optimizer is its peak.
        recipes = None if config.search.pin else best_of(other, allowed_candidates(other, [1]))
        return bool(recipes and recipes.evaluated.fits)

    optimizer, offloaded = config.train.optimizer, decisions.offloaded_state
    if optimizer in ("adam", "adamw") and fits("adamw-fused", offloaded):
        return ['train.optimizer = "adamw-fused"']
    everything = replace(decisions, offloaded_state=frozenset(decisions.parameters))
    if not config.search.offload_optimizer and problem.evaluate(everything).fits:
        return [_OFFLOAD]
    if optimizer.startswith("adam") and fits("muon", offloaded):
        return ['train.optimizer = "muon"']
    return []


def _stages_that_fit(problem: Problem) -> int | None:
    config = problem.config
    if config.recipe or config.search.mesh or config.search.pin or stage_counts(problem) != [1]:
        return None
    if config.train.other_trainer:
        return None
    try:
        options = allowed_candidates(problem, divisors(config.cluster.devices)[1:])
    except UncuttableError:
        return None
    ranked = ranked_pipelines(problem, options)
    return next((each.candidate.recipe.pp for each in ranked if each.evaluated.fits), None)
