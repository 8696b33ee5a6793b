from pathlib import Path

import pytest
from report_plans import GIB, cost, make_plan, recipe, screen, weight, words

from shardplan.plan import read_plan
from shardplan.plan.model import Parameter
from shardplan.report.layouts import crosses_nodes, parameter_words
from shardplan.report.summary import plan_summary

COMMITTED_PLANS = sorted((Path(__file__).parents[1] / "plans").glob("*.json"))


def summary(edits=None, **options):
    return words(screen(plan_summary(make_plan(edits, **options))))


@pytest.mark.parametrize(
    "fact",
    [
        "16 × h100-sxm in 2 nodes of 8",
        "2 × 8 (axis 0: data, across nodes; axis 1: model, inside a node)",
        "2 data ranks × 4 micro-batches of 8",
        "column-parallel over 8, layers.*.mlp.{gate,up} fully sharded over 2",
        "Recompute in layers.{0..2}.mlp.up, for 10% more FLOPs",
        "Offload 2 GiB a step (layers.*.norm 2 GiB)",
        "50 GiB of 60 GiB, 10 GiB free",
        "exposed network 160 ms 16%",
        # 6.4e15 FLOPs in 1 s on 16 devices of 1e15; 16 devices at 2.25 for 1000/3600 hours.
        "64 samples/s, 65,536 tokens/s, 40% MFU, 1,000 steps cost 10.00",
        "gap 1.2%",
        "estimated 1.25× the speed of the best hand recipe that fits, FSDP + TP",
    ],
)
def test_the_summary_says(fact):
    assert fact in summary()


@pytest.mark.parametrize(
    ("edits", "fact"),
    [
        ({"baselines": [recipe("DDP", 0.5, 90, False)]}, "no hand recipe fits; the leanest, DDP"),
        ({"baselines": [recipe("DDP", 1.001, 9, True)]}, "estimated as fast as the best"),
        ({"estimate/peak_memory_bytes": 61 * GIB}, "1 GiB OVER"),
        ({"estimate/step_time_s": 0}, "0 samples/s"),
        ({"mesh/data_axes": []}, "axis 0: mostly data, across nodes; axis 1: model"),
        ({"solver/status": "random"}, "drawn at random"),
        (
            {"ops_without_rule": ["aten.sort.default"]},
            "aten.sort.default runs replicated in layers.*.norm (50 ms and 2 GiB",
        ),
    ],
)
def test_unusual_plans(edits, fact):
    assert fact in summary(edits)


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        (weight("replicated", [[]], [[0, 1]]), "fully sharded over 16"),
        (weight("replicated", [[]], [[1]], "accumulated"), "ZeRO-1 over 8"),
        (
            weight("row-parallel", [[], [1]], [[0], [1]], "held"),
            "row-parallel over 8, ZeRO-2 over 2",
        ),
        (weight("other", [[1]], [[]]), "split over 8, stored whole"),
        (weight("replicated", [[]], [[]]) | {"trainable": False}, "replicated, frozen"),
    ],
)
def test_layouts_in_the_fields_words(parameter, expected):
    assert parameter_words(make_plan(), Parameter(**parameter)) == expected


def test_an_axis_crosses_nodes_when_any_of_its_groups_does():
    plan = make_plan(
        {"config/cluster/nodes": 4, "config/cluster/devices_per_node": 6, "mesh/shape": [2, 4, 3]}
    )
    assert [crosses_nodes(plan, axis) for axis in range(3)] == [True, True, False]


def test_a_model_with_no_repeats_still_fits_one_screen():
    names = [f"tower_{n}.projection" for n in range(300)]
    roles = {
        f"{name}.weight": weight(f"role-{n % 9}", [[1]], [[0, 1]]) for n, name in enumerate(names)
    }
    plan = make_plan(
        {
            "parameters": roles,
            "estimate/modules": dict.fromkeys(names, cost(0.001)),
            "schedule/recompute": [f"{name}:linear" for name in names],
            "ops_without_rule": [f"aten.op{n}.default" for n in range(20)],
        }
    )
    text = screen(plan_summary(plan), width=80)
    assert len(text.splitlines()) <= 48
    for count in ("and 32 more", "2 more layouts 66 modules", "299 more", "17 more op kinds"):
        assert count in words(text)


def test_a_module_stands_for_its_parameters_where_they_are_alike():
    sharded, whole = weight("replicated", [[]], [[0]]), weight("replicated", [[]], [[]])
    alike = dict.fromkeys(["body.0.a.weight", "body.1.b.scale", "head.0.weight"], sharded)
    assert "fully sharded over 2 every parameter" in summary({"parameters": alike})
    mixed = summary({"parameters": alike | {"head.1.weight": whole}})
    assert "fully sharded over 2 body head.0 replicated head.1 " in mixed


def test_names_stay_text():
    assert r"[red]x[/y]:zap:\x1b[2J\n" in summary(rename={"embed": "[red]x[/y]:zap:\x1b[2J\n"})


def test_each_committed_plan_fits_one_screen():
    heights = {
        path.name: len(screen(plan_summary(read_plan(path)), width=80).splitlines())
        for path in COMMITTED_PLANS
    }
    if not heights:
        pytest.skip("plans/ is empty")
    assert max(heights.values()) <= 50, heights
