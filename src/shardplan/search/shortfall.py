"""What to say when no plan fits."""

from shardplan.config.units import format_bytes
from shardplan.cost.communicators import limit_that_holds
from shardplan.search.cuts import UncuttableError
from shardplan.search.driver import Driver
from shardplan.search.problem import Problem, divisors
from shardplan.search.recipes.baselines import allowed_candidates
from shardplan.search.recipes.candidates import stage_counts
from shardplan.search.recipes.tuning import ranked_pipelines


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
    untried = [
        advice
        for applies, advice in (
            (config.search.recompute != "auto", 'search.recompute = "auto"'),
            (not config.search.offload, "search.offload = true"),
            (
                memory["optimizer"] and not config.search.offload_optimizer,
                "search.offload_optimizer = true",
            ),
            (config.batch.micro_batches, "leaving batch.micro_batches to the search"),
            (
                config.recipe or config.search.mesh or config.search.pin,
                "dropping the recipe, mesh or pins",
            ),
            (config.batch.seq_len and state < smallest.peak / 2, "a shorter batch.seq_len"),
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
    )


def _stages_that_fit(problem: Problem) -> int | None:
    config = problem.config
    if config.recipe or config.search.mesh or config.search.pin or stage_counts(problem) != [1]:
        return None
    try:
        options = allowed_candidates(problem, divisors(config.cluster.devices)[1:])
    except UncuttableError:
        return None
    ranked = ranked_pipelines(problem, options)
    return next((each.candidate.recipe.pp for each in ranked if each.evaluated.fits), None)
