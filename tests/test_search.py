"""The search's short cuts, against the simulator and against trying everything."""

import math

import pytest
from harness import long, on_mesh, plan_for, problem_for, with_limit

from shardplan.config import Config
from shardplan.search.bounds.memory import least_memory
from shardplan.search.bounds.step_time import Bounds
from shardplan.search.checkpointing.policies import recomputed_by_block, with_recomputed
from shardplan.search.ilp.model import Model
from shardplan.search.ilp.solvers import relax, round_off
from shardplan.search.meshes import mirror_serves
from shardplan.search.recipes.baselines import allowed_candidates
from shardplan.search.recipes.tuning import best_of
from shardplan.search.space import Space

MESH = (2, 2)
SLOW = {"device": "a100-40gb", "nodes": 2, "devices_per_node": 2, "inter_node_bandwidth": "1 MB/s"}
CONFIG = on_mesh("llama", MESH, 16, cluster=SLOW, model={"args": {"num_hidden_layers": 6}})


def every_variant(problem):
    for candidate in allowed_candidates(problem, [1]):
        if candidate.micro_batches > 4:
            continue
        cost_model = problem.cost_model(MESH, candidate.micro_batches)
        plain = candidate.decisions(problem)
        full = list(recomputed_by_block(plain, cost_model, "full").values())
        partly = [full[:number] for number in range(len(full) + 1)]
        for blocks in [*partly, recomputed_by_block(plain, cost_model, "selective").values()]:
            yield problem.evaluate(with_recomputed(plain, blocks))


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
            free = Bounds(space, math.inf, limit)
            tight = free.with_activations(space.without_offload(), math.inf)
            assert 0 < free.seconds <= tight.seconds <= fastest


@long
def test_the_solver_counts_what_blocks_of_two_types_pass_to_each_other():
    args = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}
    args |= {"num_key_value_heads": 2, "vocab_size": 64, "num_hidden_layers": 24}
    model = {"hf_type": "gemma2", "args": args | {"sliding_window": 16}}
    sections = {"model": model, "batch": {"global_size": 64, "seq_len": 64}}
    sections |= {"cluster": {"device": "cpu"}, "train": {"precision": "bf16"}}
    sections |= {"search": {"offload": False}}
    problem = problem_for(Config.model_validate(sections))
    space = Space(problem.factorings.on((1,)), problem.cost_model((1,), 1), 1, {})
    assert sum(block.count > 1 for block in space.block_types) == 2
    bounds = Bounds(space, math.inf)
    solver = Model(space, bounds.prune(math.inf), bounds.seconds, 0)
    smallest = solver.ilp(None)
    outcome = solver.outcome(round_off(smallest, relax(smallest)).values)
    assert outcome.peak == pytest.approx(problem.evaluate(outcome.decisions).peak, rel=0.1)


def test_a_tuned_baseline_is_no_slower_than_any_of_its_variants(variants):
    for limit in limits(variants):
        problem = problem_for(with_limit(CONFIG, limit))
        tuned = best_of(problem, allowed_candidates(problem, [1]))
        assert tuned.evaluated.fits
        assert tuned.evaluated.seconds <= min(
            each.seconds for each in variants if each.peak <= limit
        )


@long
def test_no_effort_and_no_recipe_to_start_from_is_not_taken_for_nothing_fits():
    search = {"effort": 1e-9, "pin": {"lm_head.weight": [1, -1]}}
    plan = plan_for(on_mesh("llama", MESH, search=search))
    assert plan.parameters["lm_head.weight"].dims_mapping == [[1], []]


@pytest.mark.parametrize(("count", "searched"), [(1, (4, 2)), (4, (2, 4))])
def test_a_mesh_is_left_to_its_mirror_only_where_both_have_the_same_best_plan(count, searched):
    heads = {"args": {"num_attention_heads": 8, "num_key_value_heads": 8}}
    node = {"device": "a100-40gb", "nodes": 1, "devices_per_node": 8}
    problem = problem_for(on_mesh("llama", (4, 2), 8, cluster=node, model=heads))

    def least_s(mesh):
        space = Space(problem.factorings.on(mesh), problem.cost_model(mesh, count), count, {})
        return Bounds(space, math.inf).seconds

    assert mirror_serves(problem, searched[::-1], count)
    assert not mirror_serves(problem, searched, count)
    assert least_s(searched) == pytest.approx(least_s(searched[::-1]), rel=1e-3)
    # With one sample both axes may split its sequence, and then their order counts.
    assert not mirror_serves(problem, searched[::-1], 8)
    two_nodes = problem.config.cluster.model_copy(update={"nodes": 2, "devices_per_node": 4})
    assert not mirror_serves(problem.with_cluster(two_nodes), searched[::-1], count)
