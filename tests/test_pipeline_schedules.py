"""Pipeline schedules as data: their order, their bubbles, deadlocks, and adding one."""

from collections import defaultdict
from unittest import mock

import pytest
from harness import long, plan_for, problem_for, sharded
from pool import gpus, on_ranks
from test_pipelines import staged

from shardplan.cost.pipeline import finishing_times
from shardplan.jobs.compare import (
    TOLERANCE,
    differences,
    reference_batches,
    sharded_step,
    unsharded_step,
)
from shardplan.jobs.steps import Trainer
from shardplan.program.pipeline import SCHEDULES, Pass, Pipeline, most_in_flight
from shardplan.program.schedule import DeadlockError, Message, events, schedules


def written(pipeline, stage, micro_batches):
    passes = pipeline.passes(stage, micro_batches)
    return " ".join(f"{each.direction[0].upper()}{each.virtual_stage}.{each[1]}" for each in passes)


def test_the_orders_are_megatrons():
    assert written(Pipeline.usual(2, 2), 0, 3) == "F0.0 F0.1 B0.0 F0.2 B0.1 B0.2"
    assert written(Pipeline.usual(2, 2), 1, 3) == "F1.0 B1.0 F1.1 B1.1 F1.2 B1.2"
    assert written(Pipeline.usual(2, 4), 1, 2) == "F1.0 F1.1 F3.0 B3.0 F3.1 B3.1 B1.0 B1.1"


class Seconds(dict):
    def __missing__(self, activity):
        return 0 if activity.is_transfer else {"forward": 1, "backward": 2}[activity.direction]


@pytest.mark.parametrize(
    ("stages", "virtual_stages", "count"), [(4, 4, 4), (4, 4, 103), (4, 8, 8), (2, 8, 64)]
)
def test_even_stages_have_the_textbook_bubble(stages, virtual_stages, count):
    ends = finishing_times(Pipeline.usual(stages, virtual_stages), count, Seconds())
    assert max(ends) == pytest.approx(3 * (count * virtual_stages / stages + stages - 1))


@pytest.mark.parametrize("stages", [1, 2, 3, 4, 7])
def test_no_schedule_deadlocks_even_on_a_short_batch(stages):
    for virtual_stages in {stages, 3 * stages} if stages > 1 else {1}:
        for count in range(1, 3 * stages + 2):
            usual = Pipeline.usual(stages, virtual_stages)
            for pipeline, ways in ((usual, 2), (usual._replace(schedule="forward-only"), 1)):
                passes = [each for each in events(schedules(pipeline, count)) if not each[1]]
                assert len(passes) == ways * count * virtual_stages


def test_messages_that_neighbours_post_in_different_orders_are_a_deadlock():
    first, second = (list(each) for each in schedules(Pipeline.usual(2, 2), 2))
    receives = defaultdict(list)
    for position, item in enumerate(second):
        if isinstance(item, Message):
            receives[item.kind].append(position)
    a, b = receives["receive"]
    second[a], second[b] = second[b], second[a]
    with pytest.raises(DeadlockError, match="wait for one another"):
        events([first, second])
    with pytest.raises(DeadlockError, match="but not both"):
        events([first, second[:a] + second[a + 1 :]])


def gpipe(pipeline, stage, micro_batches):
    for direction in ("forward", "backward"):
        for number in range(micro_batches):
            yield Pass(stage, number, direction)


def backward_first(pipeline, stage, micro_batches):
    """The first stage asks for a gradient before it has sent what the second waits for."""
    return SCHEDULES["1f1b"](pipeline._replace(stages=1 + 2 * stage), stage, micro_batches)


def with_schedule(plan, name):
    return plan.model_copy(update={"pipeline": plan.pipeline.model_copy(update={"schedule": name})})


def run_gpipe(plan):
    with mock.patch.dict(SCHEDULES, gpipe=gpipe):
        model, reference, source = sharded(with_schedule(plan, "gpipe"))
        batch = source.make_batch(plan.config.batch.global_size, plan.config.batch.seq_len)
        expected = unsharded_step(reference, reference_batches(model, batch), source.loss)
        error = max(each.error for each in differences(sharded_step(model, batch), expected))
        if not plan.config.cluster.is_cpu:
            return error, None
        trainer = Trainer(model, 1e-4)
        trainer.step(batch)
        return error, trainer.metered_step(batch)


def test_a_new_schedule_is_checked_simulated_and_run():
    config = staged("llama", 2, global_size=96, micro_batches=12, recipe={"pp": 2})
    plan = plan_for(config)
    with mock.patch.dict(SCHEDULES, gpipe=gpipe, broken=backward_first):
        assert most_in_flight(Pipeline(2, 2, "gpipe"), 1, 12) == 12
        assert events(schedules(Pipeline(2, 2, "gpipe"), 12))
        with pytest.raises(DeadlockError):
            schedules(Pipeline(2, 2, "broken"), 12)
        usual, new = (
            problem_for(config).repriced(with_schedule(plan, s)) for s in ("1f1b", "gpipe")
        )
    assert new.peak > 2 * usual.peak
    errors, peaks = zip(*on_ranks(2, run_gpipe, plan), strict=True)
    assert max(errors) < TOLERANCE
    assert peaks == pytest.approx([stage.peak.peak for stage in new.simulation.stages], rel=0.05)


@long
def test_a_new_schedule_keeps_nccls_order():
    config = staged("llama", 2, recipe={"pp": 2}, train={"precision": "fp32"})
    cluster = type(config.cluster).model_validate({"device": "h100", "devices_per_node": 2})
    plan = plan_for(config.model_copy(update={"cluster": cluster}))
    with gpus():
        assert max(error for error, _ in on_ranks(2, run_gpipe, plan)) < TOLERANCE
