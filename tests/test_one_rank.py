"""`apply --one-rank`."""

import json

import pytest
from harness import long, plan_for
from job_plans import saved
from pool import Pool
from test_cuda_path import for_gpus
from test_pipelines import staged

from shardplan.cli.main import main
from shardplan.errors import InputError
from shardplan.jobs.machine import Machine, check_one_rank


def plan_on_16(name="llama", gpus=False, **recipe):
    config = staged(name, 16, 4, 256, 4, recipe=recipe)
    return plan_for(for_gpus(config) if gpus else config)


@long
@pytest.mark.parametrize(
    "recipe",
    [{"dp_shard": 8, "tp": 2}, {"dp_shard": 4, "pp": 4}, {"dp_shard": 4, "cp": 2, "pp": 2}],
    ids=str,
)
def test_the_peak_of_one_of_16_cpu_ranks_is_within_5_percent(recipe, tmp_path, capsys):
    plan = plan_on_16(**recipe)
    assert main(["apply", str(saved(plan, tmp_path)), "--one-rank", "--format", "json"]) == 0
    report = json.loads(capsys.readouterr().out)
    measured, estimated = report["measured"], report["estimated"]
    assert estimated["peak_memory_bytes"] == plan.estimate.peak_memory_bytes
    assert measured["peak_memory_bytes"] == pytest.approx(estimated["peak_memory_bytes"], rel=0.05)
    assert 0 < estimated["step_time_s"] < plan.estimate.step_time_s
    assert measured["step_time_s"] > 0
    assert report["notes"] == []


@long
def test_an_edited_plan_with_experts_runs_and_is_priced_again(tmp_path, capsys):
    edited = plan_on_16("mixtral", dp_shard=16, ep=2).model_copy(update={"micro_batches": 2})
    path = saved(edited, tmp_path)
    assert main(["apply", str(path), "--one-rank", "--steps", "1"]) == 0
    screen = capsys.readouterr().out
    assert "Rank 0 of 16, by itself on cpu" in screen
    assert "Run `shardplan check`" in screen


def report_on_a_gpu(path):
    import torch.distributed as dist

    from shardplan.jobs.one_rank import one_rank
    from shardplan.plan import read_plan

    dist.destroy_process_group()
    return one_rank(read_plan(path), path, 1, lambda _: None)


@long
def test_a_plan_for_gpus_runs_on_one_or_says_what_is_missing(tmp_path):
    plan = plan_on_16(gpus=True, dp_shard=4, tp=2, pp=2)
    path, pool = saved(plan, tmp_path), Pool(1, on_gpus=True)
    (report,) = pool.run(report_on_a_gpu, [path], {})
    pool.close()
    assert all(report["measured"][key] > 0 for key in ("reserved_memory_bytes", "device_time_s"))
    assert report["measured"]["allocator_retries"] == 0
    with pytest.raises(InputError, match="torch finds no GPU"):
        check_one_rank(plan, path, Machine(2, 2**34))
    with pytest.raises(InputError, match="GPU 0 has 1 KiB"):
        check_one_rank(plan, path, Machine(2, 2**34, (1024,)))
