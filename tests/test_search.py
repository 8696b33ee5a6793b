"""The search's short cuts, against the simulator and against trying everything."""

import math
from dataclasses import replace

import pytest
from harness import on_mesh, plan_for, problem_for, with_limit

from shardplan.search.baselines import best_of
from shardplan.search.bounds import Bounds
from shardplan.search.families import recipes_on
from shardplan.search.memory_bound import least_memory
from shardplan.search.policies import policy_fates
from shardplan.search.recipes import recipe_decisions
from shardplan.search.space import Space

MESH = (2, 2)
SLOW = {"device": "a100-40gb", "nodes": 2, "devices_per_node": 2, "inter_node_bandwidth": "1 MB/s"}
CONFIG = on_mesh("llama", MESH, 16, cluster=SLOW, model={"args": {"num_hidden_layers": 6}})


def every_variant(problem):
    for roles in recipes_on(MESH):
        for count in (1, 2, 4):
            cost_model = problem.cost_model(MESH, count)
            plain = recipe_decisions(problem.factorings.on(MESH), roles, count, cost_model)
            full = policy_fates(plain, cost_model, "full")
            partly = [full[:number] for number in range(len(full) + 1)]
            for blocks in [*partly, policy_fates(plain, cost_model, "selective")]:
                fates = {place: fate for block in blocks for place, fate in block.items()}
                yield problem.price(replace(plain, policies=fates))


@pytest.fixture(scope="module")
def variants():
    return list(every_variant(problem_for(CONFIG)))


def limits(variants):
    peaks = sorted({each.peak for each in variants})
    return peaks[:: len(peaks) // 4]


def test_no_recipe_beats_the_bound_or_the_memory_floor(variants):
    problem = problem_for(CONFIG)
    for count in (1, 2, 4):
        space = Space(problem.factorings.on(MESH), problem.cost_model(MESH, count), count, {})
        alike = [each for each in variants if each.decisions.micro_batches == count]
        assert 0 < least_memory(space) <= min(each.peak for each in alike)
        for limit in limits(alike):
            fastest = min(each.seconds for each in alike if each.peak <= limit)
            assert 0 < Bounds(space, math.inf, limit).seconds <= fastest


def test_a_tuned_baseline_is_no_slower_than_any_of_its_variants(variants):
    for limit in limits(variants):
        tuned = best_of(problem_for(with_limit(CONFIG, limit)), recipes_on(MESH))
        assert tuned.priced.fits
        assert tuned.priced.seconds <= min(each.seconds for each in variants if each.peak <= limit)


def test_no_effort_and_no_recipe_to_start_from_is_not_taken_for_nothing_fits():
    search = {"effort": 1e-9, "pin": {"lm_head.weight": [1, -1]}}
    plan = plan_for(on_mesh("llama", MESH, search=search))
    assert plan.parameters["lm_head.weight"].dims_mapping == [[1], []]
