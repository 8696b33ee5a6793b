"""Degrees: their words, their meshes, and reading them back from a plan's decisions."""

import json
import math

import pytest
from harness import assert_match, long, on_mesh, plan_for, problem_for
from zoo import DIRECTORY

from shardplan.config.model import Degrees
from shardplan.jobs.dry_run import dry_run
from shardplan.plan import dumps, loads
from shardplan.program.degrees import degrees_of, lay_out
from shardplan.report.diff.changes import decision_changes

MIXED = {"dp_replicate": 2, "dp_shard": 2, "cp": 2, "tp": 2, "pp": 2, "ep": 4}


def planned(name, degrees, **recipe):
    ranks = math.prod(size for key, size in degrees.items() if key != "ep")
    config = on_mesh(name, [ranks], 16, recipe=degrees | recipe, batch={"micro_batches": 2})
    return plan_for(config)


@pytest.mark.parametrize(
    ("degrees", "words"),
    [
        ({}, "DP 1"),
        ({"dp_shard": 4, "tp": 8, "pp": 2}, "DP 4 × TP 8 × PP 2"),
        (MIXED, "DP 4 × CP 2 × TP 2 × PP 2, EP 4"),
    ],
)
def test_degrees_as_people_say_them(degrees, words):
    assert Degrees(**degrees).describe() == words


def test_degrees_take_axes_from_the_inside_and_may_span_several():
    axes = lay_out(Degrees(**MIXED), (2, 2, 2, 2))
    assert axes == ((0, 1), (1, 2), (2,), 3, (2, 3))
    assert lay_out(Degrees(dp_shard=8, tp=2), (2, 1, 4, 2)) == ((0, 2), (0, 2), (), 3, ())


@pytest.mark.parametrize(
    "degrees",
    [{"dp_replicate": 2, "dp_shard": 2, "ep": 2}, pytest.param(MIXED, marks=long)],
)
def test_a_recipes_decisions_are_read_back_as_its_degrees(degrees):
    plan = planned("mixtral", degrees)
    decisions = problem_for(plan.config).repriced(plan).decisions
    assert degrees_of(decisions) == plan.degrees == Degrees(**degrees)


def test_ops_that_use_an_axis_in_unlike_ways_have_no_degrees():
    pins = {"*.mlp.*_proj.weight": [1, -1], "*.self_attn.*_proj.weight": [-1, -1]}
    plan = plan_for(on_mesh("llama", (2, 2), search={"pin": pins}), random=0)
    assert plan.degrees is None


def test_a_plan_from_before_degrees_opens_unchanged():
    plan = planned("llama", {"dp_shard": 2})
    document = json.loads(dumps(plan))
    assert document.pop("degrees")["dp_shard"] == 2
    older = loads(json.dumps(document))
    assert older.degrees is None
    assert not list(decision_changes(older, plan))


@pytest.mark.parametrize(
    "degrees",
    [
        {"dp_shard": 2, "cp": 2, "ep": 4},
        pytest.param({"dp_replicate": 2, "dp_shard": 2, "cp": 2, "ep": 4}, marks=long),
        pytest.param({"dp_shard": 2, "tp": 2, "pp": 2, "ep": 4}, marks=long),
        pytest.param({"cp": 2, "tp": 2, "pp": 2, "ep": 2}, marks=long),
    ],
)
def test_degrees_together_train_the_unsharded_model(degrees):
    assert_match(planned("mixtral", degrees, sequence_parallel="tp" in degrees))


def test_all_six_degrees_together_run_the_planned_collectives():
    plan = planned("mixtral", MIXED)
    assert plan.mesh.shape == [2, 2, 2, 2]
    report = dry_run(plan, DIRECTORY / "plan.json", lambda _: None)
    assert report["collectives_match"], report["collectives"]
