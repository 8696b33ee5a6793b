"""`plan` and `check` as a team uses them: in a git repository, beside `diff`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import long
from report_plans import runner
from test_diff_git import commit, git

from shardplan.plan.versions import COST_MODEL

MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(64, 256)
        self.mlp = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))

    def forward(self, x):
        return self.mlp(self.stem(x)).square().mean()

def inputs(batch_size):
    return {"x": torch.randn(batch_size, 64)}
"""
CONFIG = """
[model]
factory = "net.py:Net"
inputs = "net.py:inputs"
[batch]
global_size = 4096
[cluster]
device = "cpu"
devices_per_node = 4
"""
PLAN = Path("plans/net.json")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(MODEL)
    Path("net.toml").write_text(CONFIG)
    git("init", "--initial-branch=main")
    run = runner(capsys)
    assert run("plan", "net.toml", "-o", str(PLAN))[0] == 0
    commit()
    return run


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def test_a_wider_mlp_is_stale_then_fails_the_gate_until_it_is_waived(run):
    edit("net.py", "512", "2048")
    status, output, errors = run("check", str(PLAN))
    assert status == 4
    assert "mlp.0" in output
    assert f"`shardplan check --update {PLAN}`" in errors
    assert run("check", "--update", "plans")[0] == 0
    assert run("check", "plans")[0] == 0
    status, output, _ = run("diff", "--base", "main", "plans")
    assert status == 1
    assert "step-time" in output
    assert "mlp" in output
    assert run("diff", "--base", "main", "plans", "--waive", "step-time:net.json:wider")[0] == 0


def test_a_comment_changes_nothing(run):
    before = PLAN.read_bytes()
    edit("net.py", "class Net", "# A note.\n\nclass Net")
    assert run("check", "plans")[0] == run("diff", "--base", "main", "plans")[0] == 0
    assert run("plan", "net.toml", "-o", str(PLAN))[0] == 0
    assert PLAN.read_bytes() == before


def test_a_changed_key_or_op_or_estimate_is_named(run):
    edit("net.toml", "4096", "2048")
    assert "batch.global_size" in run("check", "plans")[1]
    git("checkout", ".")
    edit("net.py", "nn.GELU()", "nn.ReLU()")
    assert "'mlp.1'" in run("check", "plans")[1]
    git("checkout", ".")
    plan = json.loads(PLAN.read_text())
    plan["estimate"]["step_time_s"] /= 2
    PLAN.write_text(json.dumps(plan))
    status, output, _ = run("check", "plans", "--format", "json")
    assert status == 4
    assert "estimate.step_time_s" in json.loads(output)["plans"][0]["reasons"][0]


def test_an_estimate_of_an_older_cost_model_is_priced_again_and_not_stale(run):
    edit(PLAN, f'"cost_model": {COST_MODEL}', '"cost_model": 1')
    status, output, _ = run("check", "plans")
    assert status == 0
    assert "cost model 1" in output and "priced again" in output


def test_check_passes_over_other_json_in_a_folder(run):
    Path("plans/notes.json").write_text('{"owner": "us"}')
    Path("plans/checkpoint.json").write_text('{"format_version": 1, "shards": "a", "step": 3}')
    assert run("check", "plans")[:2] == (0, f"{PLAN}: current\n")


def test_earlier_decisions_stay_unless_new_ones_are_clearly_better(run):
    def replanned(change):
        git("checkout", ".")
        plan = json.loads(PLAN.read_text())
        change(plan)
        PLAN.write_text(json.dumps(plan))
        assert run("plan", "net.toml", "-o", str(PLAN))[0] == 0
        return json.loads(PLAN.read_text())

    # Backward never reads the last result, so offloading it costs nothing.
    harmless = replanned(lambda plan: plan["schedule"].update(offload=[":mean"]))
    assert harmless["schedule"]["offload"] == [":mean"]
    wasteful = replanned(lambda plan: plan["schedule"].update(recompute=["mlp.0:linear"]))
    assert wasteful["schedule"]["recompute"] == []


@pytest.mark.parametrize(
    ("setting", "status", "message"),
    [
        ("cluster.memory_limit=64 KiB", 3, "would fit"),
        ("batch.global_sise=8", 2, "global_size"),
        ("search.mesh=[3]", 2, "multiplies to 3"),
        ("search.pin.stem.wieght=[0,-1]", 2, "stem.weight"),
        (f"batch.global_size={2**40}", 2, "above the limit of 16,777,216"),
        ("batch.seq_len=1e8", 2, "above the limit of 16,777,216"),
        ("search.loss_chunks=1000000", 2, "above the limit of 4,096"),
    ],
)
def test_a_refusal_leaves_the_plan_as_it_was(run, setting, status, message):
    before = PLAN.read_bytes()
    result = run("plan", "net.toml", "-o", str(PLAN), "--set", setting)
    assert (result[0], PLAN.read_bytes()) == (status, before)
    assert message in result[2]
    assert "Traceback" not in result[2]


def test_it_says_when_a_surrogate_loss_was_priced(run):
    assert "surrogate" not in run("plan", "net.toml", "-o", str(PLAN))[1]
    edit("net.py", ".square().mean()", "")
    assert "surrogate" in run("plan", "net.toml", "-o", str(PLAN))[1]


def test_only_a_plan_is_overwritten_even_a_damaged_one(run):
    whole = PLAN.read_text()
    for other in (MODEL, '{"format_version": 1, "shards": "a"}', "[1]", "{ some notes"):
        PLAN.write_text(other)
        status, _, errors = run("plan", "net.toml", "-o", str(PLAN))
        assert (status, PLAN.read_text()) == (2, other) and "is not a plan" in errors
    for damaged in ("", whole[:9], f"<<<<<<< HEAD\n{whole}"):
        PLAN.write_text(damaged)
        assert run("plan", "net.toml", "-o", str(PLAN))[0] == 0
        assert PLAN.read_text() == whole


@long
def test_the_same_inputs_give_the_same_bytes_on_any_core_count_and_hash_seed(run):
    layers = "nn.Sequential(*(nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)) "
    layers += "for _ in range(4)))"
    Path("net.py").write_text(re.sub(r"nn.Sequential\(.*", layers, MODEL))
    settings = "cluster.memory_limit=24 MiB", "batch.micro_batches=1", "search.offload=false"
    tight = [*(word for each in settings for word in ("--set", each)), "--fresh"]
    assert run("plan", "net.toml", "-o", str(PLAN), *tight)[0] == 0
    expected = PLAN.read_bytes()
    assert json.loads(expected)["estimate"]["recomputed_flops"] > 0
    for seed, threads in (("1", "1"), ("2", "2")):
        command = [sys.executable, "-m", "shardplan.cli.main", "plan", "net.toml", "-o", PLAN]
        environment = {**os.environ, "PYTHONHASHSEED": seed, "OMP_NUM_THREADS": threads}
        subprocess.run([*command, *tight], env=environment, check=True, capture_output=True)
        assert PLAN.read_bytes() == expected
