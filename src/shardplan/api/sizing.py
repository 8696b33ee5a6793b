"""Plans one model for many clusters, from one trace."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardplan.api.planning import cached_trace
from shardplan.config import Config, LoadedConfig
from shardplan.plan import Plan
from shardplan.plan.model import Solver, Source
from shardplan.search.choice import Choice
from shardplan.search.planner import pins_of, write_down
from shardplan.search.problem import Problem
from shardplan.search.search import Progress
from shardplan.trace.cache import what_is_traced


@dataclass(frozen=True)
class Sized:
    config: Config
    plan: Plan | None
    """None if nothing fits."""
    peak: int | None
    """Of the plan, or else of the smallest that was found."""


def size_clusters(variants: Sequence[LoadedConfig], progress: Progress) -> Iterator[Sized]:
    """The variants differ only in their clusters. CPUs have a trace of their own."""
    alike: dict[str, list[LoadedConfig]] = {}
    for loaded in variants:
        alike.setdefault(what_is_traced(loaded.config), []).append(loaded)
    for group in alike.values():
        with cached_trace(group[0], progress) as entry:
            for config in (loaded.config for loaded in group):
                progress(f"Planning for {config.cluster.device}: {config.cluster.nodes} nodes")
                yield _sized(Problem(config, entry.trace, entry.aliases))


def _sized(problem: Problem) -> Sized:
    choice = Choice(problem, pins_of(problem), lambda _: None)
    choice.compare_with_recipes()
    recipes = [tuned.priced for tuned in choice.tuned.values()]
    state = [sum(each.simulation.peak.memory[k] for k in _always_held(problem)) for each in recipes]
    if "FSDP" in choice.tuned and min(state) > problem.config.cluster.memory_limit:
        return Sized(problem.config, None, min(each.peak for each in recipes))
    choice.search()
    if choice.best is None or not choice.best.fits:
        return Sized(problem.config, None, choice.best.peak if choice.best else None)
    unsaved = Source(config="."), Solver(status="effort_limit", gap=1)
    return Sized(problem.config, write_down(problem, choice.best, *unsaved), choice.best.peak)


def _always_held(problem: Problem) -> list[str]:
    """No plan holds less of these than FSDP does."""
    return ["parameters"] + ["optimizer"] * (not problem.config.search.offload_optimizer)
