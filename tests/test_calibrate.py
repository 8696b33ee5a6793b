import json
import os
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
from harness import long, on_mesh, plan_for, problem_for
from job_plans import saved

from shardplan.cli.main import main
from shardplan.config import load_config
from shardplan.config.cluster import Cluster
from shardplan.config.units import TYPED_BY_HAND
from shardplan.cost.parts import without_network
from shardplan.jobs.calibration.from_log import learn
from shardplan.jobs.step_log import StepLog, read_log

RANK = """
import sys
import torch.distributed as dist
from shardplan.errors import InputError
from shardplan.jobs.calibration.measure import calibrate

store, rank, ranks = sys.argv[1:]
dist.init_process_group("gloo", init_method=store, rank=int(rank), world_size=int(ranks))
try:
    print(calibrate() or "", end="")
except InputError as error:
    print(error)
dist.destroy_process_group()
"""


def run_ranks(folder: Path, ranks: int, per_node: int) -> list[str]:
    environment = os.environ | {"LOCAL_WORLD_SIZE": str(per_node), "OMP_NUM_THREADS": "1"}
    store = (folder / "store").as_uri()
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, store, str(rank), str(ranks)],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * ranks
    return outputs


@long
@pytest.mark.parametrize(("nodes", "per_node"), [(1, 1), pytest.param(2, 2, marks=long)])
def test_rank_zero_describes_the_links_that_exist(
    tmp_path: Path, nodes: int, per_node: int
) -> None:
    text, *others = run_ranks(tmp_path, nodes * per_node, per_node)
    figures = tomllib.loads(text)
    cluster = Cluster.model_validate(figures, context=TYPED_BY_HAND)
    assert not any(others)
    assert (cluster.device, cluster.nodes, cluster.devices_per_node) == ("cpu", nodes, per_node)
    assert {"fp32_flops", "bf16_flops", "memory_bandwidth", "host_bandwidth"} <= figures.keys()
    assert ("intra_node_latency" in figures) == (per_node > 1)
    assert ("inter_node_bandwidth" in figures) == (nodes > 1)


@long
def test_ranks_that_do_not_fill_their_nodes_are_refused(tmp_path: Path) -> None:
    assert "same number of ranks on every node" in run_ranks(tmp_path, 1, per_node=2)[0]


def plan_and_log(folder, parts_s, slowdown, **cluster):
    """The log of a run whose steps took `slowdown` times the estimate."""
    recipe = {"recipe": {"dp_shard": 2}, "cluster": cluster}
    plan = plan_for(on_mesh("llama", (2,), **recipe))
    path, log = saved(plan, folder), folder / "log.jsonl"
    seconds = slowdown * plan.estimate.step_time_s
    records = [{"step": step, "loss": 1.0, "time_s": seconds} for step in range(1, 7)]
    if parts_s is not None:
        records[2] |= {"plan": str(path), "one_rank": False, "parts_s": parts_s(seconds)}
    log.write_text("\n".join(map(json.dumps, records)))
    return plan, path, log


def learned(plan, output):
    """The cluster in the file, and the plan's step on it."""
    cluster = Cluster.model_validate(tomllib.loads(output.read_text()), context=TYPED_BY_HAND)
    return cluster, problem_for(plan.config).with_cluster(cluster).repriced(plan).seconds


def test_a_log_names_the_part_that_was_off_and_only_its_rate_changes(tmp_path, capsys):
    plan, _, log = plan_and_log(tmp_path, lambda seconds: {"matmuls": seconds / 2}, 2)
    assert main(["calibrate", "--log", str(log), "-o", str(tmp_path / "c.toml")]) == 0
    assert "Furthest off: matmuls" in capsys.readouterr().out
    (cluster, seconds), before = learned(plan, tmp_path / "c.toml"), plan.config.cluster
    assert seconds == pytest.approx(2 * plan.estimate.step_time_s, rel=0.02)
    assert cluster.fp32_matmul_efficiency < 0.1 * before.fp32_matmul_efficiency
    assert cluster.intra_node_latency == before.intra_node_latency
    assert cluster.attention_efficiency == before.attention_efficiency


@pytest.mark.parametrize("slowdown", [0.8, 3])
def test_a_log_of_times_alone_needs_its_plan_and_corrects_the_step(tmp_path, capsys, slowdown):
    plan, path, log = plan_and_log(tmp_path, None, slowdown, memory_limit="1 GiB")
    command = ["calibrate", "--log", str(log), "-o", str(tmp_path / "c.toml")]
    assert main(command) == 2 and "--plan" in capsys.readouterr().err
    assert main([*command, "--plan", str(path)]) == 0
    cluster, seconds = learned(plan, tmp_path / "c.toml")
    assert seconds == pytest.approx(slowdown * plan.estimate.step_time_s, rel=0.02)
    assert cluster.memory_limit == 2**30


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("loss 4.3", "is not a log"),
        ('{"step": 5, "time_s": NaN}', "is not a log"),
        ('{"step": 1, "time_s": 1}', "at least 4 steps"),
    ],
)
def test_a_log_that_says_too_little_is_refused(tmp_path, capsys, text, message):
    (tmp_path / "log").write_text(text)
    assert main(["calibrate", "--log", str(tmp_path / "log"), "-o", str(tmp_path / "c")]) == 2
    assert message in capsys.readouterr().err


def test_a_log_is_refused_for_another_plan_and_read_if_its_last_line_is_cut(tmp_path, capsys):
    plan, path, log = plan_and_log(tmp_path, None, 2)
    with closing(StepLog(log, path, is_alone=False)) as lines:
        for step in range(1, 7):
            lines.write(step, 1.0, 2 * plan.estimate.step_time_s, {} if step == 3 else None)
    log.write_text(log.read_text()[:-9])
    command = ["calibrate", "--log", str(log), "-o", str(tmp_path / "c.toml")]
    assert main(command) == 0
    plan_for(on_mesh("llama", (2,), recipe={"dp_replicate": 2})).save(path)
    assert main(command) == 2 and "another plan" in capsys.readouterr().err


def test_parts_of_a_slow_profiled_step_are_scaled_to_the_usual_step(tmp_path):
    plan, _, log = plan_and_log(tmp_path, lambda seconds: {"matmuls": 2 * seconds}, 2)
    records = [json.loads(line) for line in log.read_text().splitlines()]
    records[2]["time_s"] *= 4
    log.write_text("\n".join(map(json.dumps, records)))
    lesson = learn(plan, problem_for(plan.config), read_log(log))
    matmuls, host = lesson.findings
    assert matmuls.measured_s == pytest.approx(lesson.step.measured_s / 2)
    assert host.measured_s > 0 and not lesson.unexplained_s


def test_only_a_cluster_file_is_overwritten(tmp_path, capsys):
    _, path, log = plan_and_log(tmp_path, lambda seconds: {"matmuls": seconds / 2}, 2)
    config, cluster = tmp_path / "job.toml", tmp_path / "c.toml"
    config.write_text('[model]\nhf_type = "gpt2"\n[cluster]\ndevice = "cpu"')
    for output in (config, path, log):
        before = output.read_bytes()
        assert main(["calibrate", "--log", str(log), "-o", str(output)]) == 2
        assert "not a cluster file" in capsys.readouterr().err and output.read_bytes() == before
    assert main(["calibrate", "-o", str(config)]) == 2
    cluster.write_text('[cluster]\ndevice = "cpu"')
    assert main(["calibrate", "--log", str(log), "-o", str(cluster)]) == 0
    assert "op_overhead" in cluster.read_text()


def test_a_measured_figure_that_the_config_overrides_is_pointed_out(tmp_path):
    (tmp_path / "c.toml").write_text('device = "h100"\nnodes = 1\nhost_bandwidth = "9 GB/s"')
    job = ["model.hf_type=gpt2", "batch.global_size=8", "batch.seq_len=8", "cluster.file=c.toml"]
    assert load_config(None, [*job, "cluster.nodes=1"], tmp_path).notes == []
    (note,) = load_config(None, [*job, "cluster.host_bandwidth=20 GB/s"], tmp_path).notes
    assert "cluster.host_bandwidth overrides" in note


def test_a_cluster_file_of_another_device_is_pointed_out(tmp_path):
    (tmp_path / "c.toml").write_text('device = "h100"')
    job = ["model.hf_type=gpt2", "batch.global_size=8", "batch.seq_len=8", "cluster.file=c.toml"]
    assert load_config(None, [*job, "cluster.device=h100-sxm"], tmp_path).notes == []
    assert "is for h100" in load_config(None, [*job, "cluster.device=h200"], tmp_path).notes[0]


@long
def test_one_rank_writes_a_log_under_whose_cluster_its_estimate_is_right(tmp_path, capsys):
    plan = plan_for(on_mesh("llama", (2,), recipe={"dp_shard": 2}))
    log, output = tmp_path / "log.jsonl", tmp_path / "c.toml"
    assert main(["apply", str(saved(plan, tmp_path)), "--one-rank", "--log", str(log)]) == 0
    assert main(["calibrate", "--log", str(log), "-o", str(output)]) == 0
    assert "memory-bound kernels" in capsys.readouterr().out
    cluster, _ = learned(plan, output)
    alone = problem_for(plan.config).with_cluster(without_network(cluster)).repriced(plan)
    assert alone.seconds == pytest.approx(read_log(log).step_s, rel=0.02)
    assert cluster.intra_node_latency == plan.config.cluster.intra_node_latency
