"""Nested checkpoints: the chain scheduler against Rotor, and real runs of what it schedules."""

import json
from pathlib import Path

import pytest
from harness import factory_config, least_memory, long, plan_for, problem_for, sharded, with_limit
from pool import on_ranks

from shardplan.errors import InputError
from shardplan.jobs.steps import Trainer
from shardplan.plan.model import Schedule
from shardplan.program.checkpoints import execution_order
from shardplan.report.sweep import sweep_table
from shardplan.search.checkpointing.chain import Chain, ChainSegment, Mode
from shardplan.search.sweep import sweep_memory

CASES = Path(__file__).parents[2] / "shared/data/rotor_cases.json"
SMALL = {
    "fwd_time": [4, 9, 2, 7, 5],
    "bwd_time": [8, 15, 5, 16, 9],
    "x": [3, 3, 5, 2, 4, 1],
    "xbar": [3, 9, 14, 8, 11, 6],
    "fwd_tmp": [1, 2, 1, 1, 2],
    "bwd_tmp": [4, 5, 6, 3, 5],
    "limits": [{"memory": memory} for memory in range(25, 60, 3)],
}


def rotor_cases():
    if not CASES.exists():
        pytest.skip("Rotor's cases are not beside the checkout")
    return json.loads(CASES.read_text())


def scheduled(case, memory, bandwidth=0):
    x, links = case["x"], []
    for i, seconds in enumerate(case["fwd_time"]):
        saved = case["xbar"][i + 1]
        peaks = saved + case["fwd_tmp"][i], saved + x[i + 1] + case["bwd_tmp"][i]
        modes = [
            Mode(case["bwd_time"][i], saved, *peaks),
            Mode(case["bwd_time"][i], x[i + 1], *peaks, offloaded=saved - x[i + 1]),
        ]
        links.append(ChainSegment(seconds, x[i], x[i + 1] + case["fwd_tmp"][i], x[i + 1], modes))
    return Chain(links, memory - x[0], bandwidth).route(memory - x[0])


def replayed(case, route, bandwidth=0):
    """Time and peak, tensor by tensor. A copy runs beside one operation, which waits for it."""
    x, count = case["x"], len(case["fwd_time"])
    steps = list(execution_order(range(count), route.checkpoints))
    live, on_host, leaving = {("x", 0): x[0]}, {}, None
    clock = peak = 0
    for position, (kind, i) in enumerate(steps):
        assert ("x", i) in live
        moved = live.get(leaving, 0)
        later_kind, later = steps[position + 1] if position + 1 < len(steps) else (None, None)
        if later_kind == "backward" and ("rest", later) in on_host:
            live["rest", later] = on_host.pop(("rest", later))
            moved += live["rest", later]
        if kind == "backward":
            live.setdefault("gradient", x[count])
            peak = max(peak, sum(live.values()) + case["bwd_tmp"][i])
            del live["rest", i], live["x", i + 1]
            live["gradient"] = x[i]
        else:
            live["x", i + 1] = x[i + 1]
            if kind == "forward":
                live["rest", i] = case["xbar"][i + 1] - x[i + 1]
            peak = max(peak, sum(live.values()) + case["fwd_tmp"][i])
        if (
            kind == "checkpointed_forward"
            and i
            and steps[position - 1] == ("checkpointed_forward", i - 1)
        ):
            next_use = next(step for step in steps[position + 1 :] if step[1] in (i - 1, i))
            if next_use[1] == i - 1:
                del live["x", i]
        if kind == "backward" and i and steps[position + 1] != ("backward", i - 1):
            del live["x", i]
        seconds = case["bwd_time" if kind == "backward" else "fwd_time"][i]
        clock += max(seconds, moved / bandwidth if moved else 0)
        if leaving in live:
            on_host[leaving] = live.pop(leaving)
        leaving = ("rest", i) if kind == "forward" and route.modes[i] == 1 else None
    return clock, peak


def test_it_is_feasible_wherever_rotor_is_and_never_slower():
    checked = 0
    for case in rotor_cases():
        for limit in case["limits"]:
            route = scheduled(case, limit["memory"])
            assert route or limit["time"] is None
            if route:
                seconds, peak = replayed(case, route)
                assert peak <= limit["memory"]
                assert seconds == route.seconds <= (limit["time"] or seconds)
                checked += 1
    assert checked > 50


@pytest.mark.parametrize("cases", [rotor_cases, lambda: [SMALL]], ids=["rotor", "small"])
def test_a_host_link_never_slows_a_chain_and_speeds_some_up(cases):
    faster = 0
    for case in cases():
        for memory in (limit["memory"] for limit in case["limits"]):
            for bandwidth in (0.2, 2) if (alone := scheduled(case, memory)) else ():
                seconds, peak = replayed(case, scheduled(case, memory, bandwidth), bandwidth)
                assert peak <= memory
                assert seconds <= alone.seconds + 1e-9
                faster += seconds < alone.seconds - 1e-9
    assert faster


def activation_peak(plan):
    model, _, source = sharded(plan)
    trainer, batch = (
        Trainer(model, 0.01),
        source.make_batch(plan.config.batch.global_size, None),
    )
    trainer.step(batch)
    state = 2 * sum(parameter.numel() * 4 for parameter in model.parameters())
    return trainer.metered_step(batch), state


def deep_chain(blocks, **search):
    sections = {"batch": {"micro_batches": 1}, "train": {"optimizer": "sgd"}}
    search = {"offload": False, **search}
    return factory_config(
        "Chain", "narrow", (1,), 2048, {"widths": [32] * (blocks + 1)}, search=search, **sections
    )


@long
def test_a_deep_chain_trains_in_a_quarter_of_the_memory_of_full_recomputation():
    full_peak, state = on_ranks(1, activation_peak, plan_for(deep_chain(64, recompute="full")))[0]
    limit = state + (full_peak - state) // 4
    plan = plan_for(with_limit(deep_chain(64), limit))
    assert plan.schedule.checkpoints
    peak, _ = on_ranks(1, activation_peak, plan)[0]
    assert 0.95 * plan.estimate.peak_memory_bytes <= peak <= limit


def test_the_least_memory_of_a_chain_does_not_grow_with_its_depth():
    activation = 2048 * 32 * 4
    assert least_memory(deep_chain(24)) < least_memory(deep_chain(8)) + activation


def test_nesting_never_loses_to_a_data_parallel_recipe_that_nests():
    def config(**sections):
        sections |= {"batch": {"micro_batches": 1}, "search": {"offload": False, "mesh": None}}
        return factory_config("Chain", "narrow", (2,), 4096, {"widths": [32] * 25}, **sections)

    limit = 12 * 2048 * 32 * 4
    searched = plan_for(with_limit(config(), limit))
    recipe = plan_for(with_limit(config(recipe={"dp_replicate": 2}), limit))
    assert searched.estimate.step_time_s <= 1.01 * recipe.estimate.step_time_s


def test_a_sweep_runs_from_the_least_memory_to_the_least_time():
    config = deep_chain(6)
    plans = sweep_memory(problem_for(config), lambda _: None)
    limits = [plan.config.cluster.memory_limit for plan in plans]
    times = [plan.estimate.step_time_s for plan in plans]
    assert limits == sorted(set(limits)) and limits[0] == least_memory(config)
    assert all(plan.estimate.peak_memory_bytes <= n for plan, n in zip(plans, limits, strict=True))
    assert times == sorted(times, reverse=True) and times[0] > 1.2 * times[-1]
    assert times[-1] == pytest.approx(plan_for(config).estimate.step_time_s, rel=0.005)
    assert sweep_table(plans).row_count == len(plans)


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([("layers.1.0:linear", "layers.2.0:linear")], "not a run of whole segments"),
        (
            [("layers.1.0:linear", "layers.3.1:tanh"), ("layers.2.0:linear", "layers.4.1:tanh")],
            "starts inside another",
        ),
    ],
)
def test_a_hand_edit_that_breaks_the_nesting_is_refused(runs, message):
    plan = plan_for(config := deep_chain(8))
    with pytest.raises(InputError, match=message):
        problem_for(config).repriced(
            plan.model_copy(update={"schedule": Schedule(checkpoints=runs)})
        )
