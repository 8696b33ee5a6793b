"""Planning pipeline stages: the schedules, the bubbles, the cuts and the refusals."""

import pytest
import torch
from harness import factory_config, plan_for, problem_for, with_limit
from torch.distributed.pipelining import ScheduleInterleaved1F1B
from zoo import DIRECTORY

from shardplan.compat.torch_private import ScheduledStage
from shardplan.cost.bubbles import VirtualStageTimes, finishing_times
from shardplan.errors import InputError
from shardplan.jobs.dry_run import dry_run
from shardplan.program.pipeline import passes
from shardplan.search.baselines import best_of
from shardplan.search.choice import Choice
from shardplan.search.recipes import Roles
from shardplan.search.shortfall import shortfall


@pytest.mark.parametrize(("ranks", "legs", "count"), [(2, 4, 2), (2, 8, 6), (4, 8, 12)])
def test_the_simulated_order_is_torchs(ranks, legs, count):
    stages = [ScheduledStage(n, legs, 0, ranks, torch.device("cpu")) for n in range(0, legs, ranks)]
    for rank, actions in ScheduleInterleaved1F1B(stages, count).pipeline_order.items():
        theirs = [
            (a.stage_index, a.microbatch_index, a.computation_type.value == "F")
            for a in actions
            if a
        ]
        assert list(passes(rank, ranks, legs, count)) == theirs


@pytest.mark.parametrize(
    ("ranks", "legs", "count"), [(4, 4, 4), (4, 4, 103), (4, 8, 8), (2, 8, 64)]
)
def test_even_stages_have_the_textbook_bubble(ranks, legs, count):
    seconds = {
        (turn, way): 2 - way for turn in ("first", "middle", "last") for way in (True, False)
    }
    ends = finishing_times([VirtualStageTimes(seconds, {True: 0, False: 0})] * legs, ranks, count)
    assert max(ends) == pytest.approx(3 * (count * legs / ranks + ranks - 1))


def wide_chain(widths=(4096,) * 25, rows=8192, network="100 Gbit/s", **sections):
    cluster = {
        "device": "a100-40gb",
        "nodes": 4,
        "devices_per_node": 1,
        "inter_node_bandwidth": network,
    }
    sections["search"] = {"mesh": None, **sections.get("search", {})}
    return factory_config(
        "Chain", "wide", (1,), rows, {"widths": list(widths)}, cluster=cluster, **sections
    )


def test_stages_are_chosen_on_a_slow_network_and_only_on_request():
    staged = plan_for(config := wide_chain(search={"pipeline_stages": "auto"}))
    plain = plan_for(wide_chain())
    assert plain.pipeline_stages == 1 < staged.pipeline_stages
    assert staged.estimate.step_time_s < 0.8 * plain.estimate.step_time_s
    assert staged.estimate.step_time_s <= min(b.step_time_s for b in staged.baselines if b.fits)
    assert sum(dict(staged.estimate.time).values()) == pytest.approx(
        staged.estimate.step_time_s, rel=1e-4
    )
    assert problem_for(config).repriced(staged).seconds == pytest.approx(
        staged.estimate.step_time_s, rel=1e-4
    )


def test_cuts_count_a_heavy_last_layer():
    sections = {"recipe": {"pp": 2, "dp_shard": 2}, "batch": {"micro_batches": 2}}
    plan = plan_for(wide_chain([4096] * 9 + [4 * 4096], **sections))
    assert plan.pipeline.cuts in (["layers.6.0.weight"], ["layers.7.0.weight"])


@pytest.mark.parametrize(("limit", "fits_in_stages"), [(3 * 2**30, True), (2**30, False)])
def test_a_shortfall_names_stages_where_they_would_fit(limit, fits_in_stages):
    problem = problem_for(with_limit(wide_chain(), limit))
    choice = Choice(problem, {}, print)
    choice.offer(best_of(problem, [Roles((4,))]).priced)
    assert not choice.best.fits
    assert ("pipeline stages" in shortfall(problem, choice)) == fits_in_stages


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"recipe": {"pp": 4}, "batch": {"micro_batches": 2}}, "at least 4 micro-batches"),
        ({"recipe": {"pp": 4, "virtual_stages": 8}}, "cannot be cut into 32"),
    ],
)
def test_degrees_that_do_not_suit_are_refused(sections, message):
    with pytest.raises(InputError, match=message):
        plan_for(wide_chain(**sections))


@pytest.mark.parametrize("seed", range(3))
def test_dry_runs_and_repricing_agree_with_stages_and_offloaded_state(seed):
    search = {"mesh": None, "pipeline_stages": 2, "offload_optimizer": True}
    widths = {"widths": [32, 96, *[64] * 6, 48]}
    config = factory_config("Chain", "narrow", (4,), 64, widths, search=search)
    plan = plan_for(config, seed)
    report = dry_run(plan, DIRECTORY / "plan.json", print)
    assert report["collectives_match"]
    measured, estimated = report["peak_memory_bytes"].values()
    assert measured <= 1.02 * estimated
    assert problem_for(config).repriced(plan).peak == estimated
