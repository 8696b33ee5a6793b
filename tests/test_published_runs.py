"""A few of the published runs. `benchmarks/published_runs.py` compares them all."""

import pytest
from harness import long
from published_configs import config_of, read_runs
from published_runs import priced, trace_of

from shardplan.config.devices import GIB
from shardplan.plan.model import Source
from shardplan.search.planner import solve
from shardplan.search.problem import Problem

RUNS = {run["id"]: run for run in read_runs()}


def test_every_run_is_a_valid_config():
    assert all(config_of(run).cluster.devices == int(run["gpus"]) for run in RUNS.values())


@long
@pytest.mark.parametrize(
    "name",
    [
        "mpt-a100-40gb-125m-s2048-g16-b26",
        "simumax-405b-l4-tp4-pp1-dp2-mbc8",
        "simumax-405b-l4-tp1-pp2-dp4-mbc8",
    ],
)
def test_a_plan_of_the_recipe_gives_the_benchmarks_figures_and_is_near_the_run(name):
    run, config = RUNS[name], config_of(RUNS[name])
    problem = Problem(config, trace_of(config))
    found, estimate = priced(problem), solve(problem, Source(config="config.toml")).estimate
    assert (estimate.step_time_s, estimate.peak_memory_bytes) == (found.seconds, found.peak)
    assert found.seconds == pytest.approx(float(run["step_time_s"]), rel=0.1)
    if run["peak_mem_kind"] == "allocated":
        assert found.peak / GIB == pytest.approx(float(run["peak_mem_gib"]), rel=0.1)
