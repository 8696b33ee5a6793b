"""Prints tables for docs/measurements.md: how long planning takes, and how good its plans are.

Name scenarios or timing groups to run only those; `plans` and `timings` stand for all of either.
Exits with 1 if a target is missed.
"""

import compileall
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from published_layouts import published_layouts
from scenarios import SCENARIOS, Scenario

import shardplan
from shardplan.api.planning import cached_trace
from shardplan.config import load_config
from shardplan.plan.model import Source
from shardplan.report.figures import best_recipe, throughput
from shardplan.report.layouts import degrees_words
from shardplan.search.best_first import Search
from shardplan.search.planner import solve
from shardplan.search.problem import Problem

FLOOR = Path(__file__).with_name("floor.py")
GIVEN_MESH = "search.mesh=[8,8]"
MOST_BYTES = 1.5e9
MISSED = []
PUBLISHED = {}


class Run(NamedTuple):
    seconds: float
    peak: int


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")


def judged(name, is_met):
    if not is_met:
        MISSED.append(name)
    return "yes" if is_met else "**no**"


def timed(*arguments, cache_name=None) -> Run:
    """A whole process, by the wall clock. Without `cache_name` its cache is empty."""
    folder = Path(os.environ["XDG_CACHE_HOME"], cache_name or f"cold-{time.time_ns()}")
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, "XDG_CACHE_HOME": str(folder)},
            stdout=log,
            stderr=log,
        )
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{arguments} failed:\n{log.read()}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(time.perf_counter() - started, peak)


@cache
def floor(model) -> Run:
    return timed(FLOOR, Scenario(model).config)


@cache
def planned(model, *overrides, cache_name=None) -> Run:
    output = Path(os.environ["XDG_CACHE_HOME"], "plan.json")
    command = ["-m", "shardplan.cli.main", "plan", Scenario(model).config, "-o", output, "--fresh"]
    return timed(*command, *(f"--set={each}" for each in overrides), cache_name=cache_name)


def timing(name, run, against, times, most_bytes=MOST_BYTES):
    ratio = run.seconds / against.seconds
    is_met = ratio <= times and run.peak < most_bytes
    figures = f"{run.seconds:.1f} s", f"{run.peak / 1e9:.2f} GB", f"{against.seconds:.1f} s"
    row(name, *figures, f"{ratio:.2f}×", f"{times:.2g}×", judged(name, is_met))


def cold_8b():
    return planned("llama3-8b", GIVEN_MESH, cache_name="8b")


def time_8b():
    timing("8B on 64, cold, mesh given", cold_8b(), floor("llama3-8b"), 1.3)
    timing("8B on 64, cold, full search", planned("llama3-8b"), floor("llama3-8b"), 2)
    warm = planned("llama3-8b", GIVEN_MESH, "cluster.device=a100-80gb", cache_name="8b")
    timing("8B on 64 A100s, warm, mesh given", warm, floor("llama3-8b"), 1 / 3)


def time_405b():
    timing("405B on 16,384, cold, full search", planned("llama3-405b"), floor("llama3-405b"), 2)
    staged = planned("llama3-405b", "search.pipeline_stages=auto")
    timing("the same, with pipeline stages searched", staged, floor("llama3-405b"), 3)


def time_one_line():
    config = Path(__file__).parents[1] / "configs/qwen3-32b-16k-8xh100.toml"
    spec, folder = tomllib.loads(config.read_text())["model"], Path(os.environ["XDG_CACHE_HOME"])
    (folder / "config.json").write_text(json.dumps({"model_type": spec["hf_type"], **spec["args"]}))
    flags = [
        "--cluster",
        "8xh100",
        "--batch",
        "32",
        "--seq-len",
        "16384",
        "--lora",
        "16",
        "--tokens",
        "1e9",
    ]
    command = ["-m", "shardplan.cli.main", "plan", "--model", folder / "config.json", *flags]
    # A shared machine's speed drifts by more than this row's margin, so the two take turns.
    pairs = [(timed(*command), timed(FLOOR, config)) for _ in range(3)]
    run, against = sorted(pairs, key=lambda pair: pair[0].seconds / pair[1].seconds)[1]
    timing("the README's one line, cold", run, against, 1)


def time_new_models():
    # A hybrid's own export unrolls its scans and takes minutes, so Llama's is the stricter floor.
    for model in ("qwen3.5-9b", "bamba-9b"):
        timing(f"{model} on 64, cold, against 8B's floor", planned(model), floor("llama3-8b"), 2)
    timing("gemma4-31b on 64, cold, full search", planned("gemma4-31b"), floor("gemma4-31b"), 2)


def time_frontier():
    for name, scenario in SCENARIOS.items():
        if scenario.published_as:
            # The cluster makes no difference to an export.
            against = floor(scenario.model.removesuffix("-gb200"))
            timing(f"{name}, cold, with stages searched", planned(scenario.model), against, 3, 2e9)


def time_depth():
    deep = planned("llama3-8b", GIVEN_MESH, "model.args.num_hidden_layers=320")
    timing("8B with 320 layers, against 32", deep, cold_8b(), 10)


def time_irregular():
    timing("2,000 ops and no repeats, against two minutes", planned("irregular"), Run(120, 0), 1)


TIMINGS = {
    "time-8b": time_8b,
    "time-405b": time_405b,
    "time-one-line": time_one_line,
    "time-new-models": time_new_models,
    "time-frontier": time_frontier,
    "time-depth": time_depth,
    "time-irregular": time_irregular,
}


def sharding_first(problem: Problem, plan) -> Iterator[float]:
    """Layouts, storage and micro-batches are chosen under a fixed policy, on the joint plan's
    mesh. What to recompute and offload is then searched for them."""
    declared, problem = problem, problem.at_half_rate("host_link")
    problem = (plan.loss_chunks > 1 and problem.with_chunks(plan.loss_chunks)) or problem
    for policy in ("none", "full"):
        fixed = problem.config.search.model_copy(update={"recompute": policy, "offload": False})
        config = problem.config.model_copy(update={"search": fixed})
        first = Search(Problem(config, problem.trace), {}, lambda _: None)
        first.over_meshes([tuple(plan.mesh.shape)])
        if found := first.best.plan:
            second = Search(problem, {}, lambda _: None)
            second.best.offer(problem.evaluate(found.decisions))
            second.over_policies([replace(found.decisions, policies={})])
            if second.best.fits:
                yield declared.price(second.best.plan.decisions).seconds


def plan_scenario(name, scenario):
    """Prints its row, and returns its gain over the best baseline."""
    loaded = load_config(scenario.config, scenario.overrides)
    with cached_trace(loaded, lambda _: None) as entry:
        problem, started = Problem(loaded.config, entry.trace, entry.aliases), time.process_time()
        plan = solve(problem, Source(config=scenario.config.name))
        spent = time.process_time() - started
        if scenario.published_as:
            PUBLISHED[name] = plan, list(published_layouts(problem, scenario.published_as))
        is_flat = plan.pipeline_stages == 1
        in_turn = min(sharding_first(problem, plan), default=None) if is_flat else None
    seconds, rival, cluster = plan.estimate.step_time_s, best_recipe(plan), loaded.config.cluster
    gain = rival and rival.step_time_s / seconds
    own = plan.estimate.half_rate_step_time_s
    theirs = rival.half_rate_step_time_s if rival else own
    slow_network, slow_host = theirs.network / own.network, theirs.host_link / own.host_link
    is_met = plan.solver.gap <= scenario.most_gap and slow_host >= 1 and slow_network >= 1 / 1.02
    stages = f", {plan.pipeline_stages} stages" if plan.pipeline else ""
    row(
        name + " \\*" * scenario.is_hard,
        f"{cluster.devices:,} × {cluster.device}",
        "×".join(map(str, plan.mesh.shape)) + stages,
        f"{seconds:.2f} s",
        f"{throughput(plan).mfu:.0%}",
        f"{plan.solver.gap:.1%}",
        rival.name if rival else "none fits",
        *(f"{each:.2f}×" if rival else "" for each in (gain, slow_network, slow_host)),
        f"{in_turn / seconds:.2f}×" if in_turn else "",
        f"{spent:.0f} s",
        judged(name, is_met),
    )
    return gain


def print_published():
    header("scenario", "plan", "step", "published layouts", "that fit", "the fastest", "met")
    for name, (plan, layouts) in PUBLISHED.items():
        seconds, fitting = plan.estimate.step_time_s, [each for each in layouts if each.fits]
        fastest = min((each.seconds for each in fitting), default=math.inf)
        cells = len(layouts), len(fitting), f"{fastest:.2f} s" if fitting else ""
        met = judged(f"{name} against published layouts", seconds <= fastest)
        row(name, degrees_words(plan), f"{seconds:.2f} s", *cells, met)


def main(names):
    groups = {"timings": list(TIMINGS), "plans": list(SCENARIOS)}
    names = [each for name in names or groups for each in groups.get(name, [name])]
    if unknown := [name for name in names if name not in TIMINGS | SCENARIOS]:
        sys.exit(f"No {unknown[0]}. Choose from: {' '.join(groups | TIMINGS | SCENARIOS)}")
    # A child's peak memory starts from its parent's, so these come before torch is loaded here.
    if timings := [TIMINGS[name] for name in names if name in TIMINGS]:
        # pip has compiled the floor's libraries, and compiles ours too unless it is editable.
        compileall.compile_dir(Path(shardplan.__file__).parent, quiet=1)
        header("`plan`", "time", "peak memory", "floor", "ratio", "target", "met")
        for each in timings:
            each()
    if scenarios := {name: SCENARIOS[name] for name in names if name in SCENARIOS}:
        gains_over = (
            "best baseline",
            "gain",
            "half network",
            "half host link",
            "over sharding first",
        )
        header("scenario", "cluster", "mesh", "step", "MFU", "gap", *gains_over, "search", "met")
        gains = [(each, plan_scenario(name, each)) for name, each in scenarios.items()]
        if hard := [gain for each, gain in gains if each.is_hard and gain]:
            mean = math.prod(hard) ** (1 / len(hard))
            print(f"\n\\* Tight memory or a slow network. Geometric mean gain: {mean:.2f}×.")
    if PUBLISHED:
        print_published()
    if MISSED:
        sys.exit(f"Missed: {'; '.join(MISSED)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        main(sys.argv[1:])
