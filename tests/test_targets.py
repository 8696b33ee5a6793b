"""Plans for other trainers: their limits, `emit`, and `--from`."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest
from harness import long, long_but
from training import refused

from shardplan import InputError
from shardplan.api.importing import their_job
from shardplan.api.planning import cached_trace, problem_of
from shardplan.cli.main import main
from shardplan.config import load_config
from shardplan.config.settings import as_overrides
from shardplan.config.targets import TARGETS
from shardplan.integrations.targets import files_for
from shardplan.plan import read_plan
from shardplan.plan.model import Source
from shardplan.search.driver import Driver
from shardplan.search.planner import solve
from shardplan.trace.cache import what_is_traced

DRAWS = int(os.environ.get("DRAWS", 1))
SETTINGS = Path(__file__).parent / "data" / "settings"
# These are the shapes of torchtitan's `llama3_debugmodel`.
JOB = [
    "model.hf_type=llama",
    "model.args={hidden_size=256,intermediate_size=768,num_hidden_layers=6,"
    "num_attention_heads=16,vocab_size=2048}",
    "batch.global_size=64",
    "batch.seq_len=256",
    "cluster.device=h100",
]
FLAGS = [word for override in JOB for word in ("--set", override)]
MAIN_FILE = {"transformers": "accelerate.yaml", "deepspeed": "ds_config.json"}


@pytest.fixture(autouse=True)
def no_baselines_beside_a_recipe(monkeypatch, request):
    """They take most of the time, and do not change a recipe's plan."""
    if "round_trip" in request.node.name or "public" in request.node.name:
        monkeypatch.setattr(Driver, "compare_with_recipes", lambda _: None)


TRACES = {}


def solved(loaded):
    if (key := what_is_traced(loaded.config)) not in TRACES:
        with cached_trace(loaded, lambda _: None) as entry:
            TRACES[key] = entry
    return solve(problem_of(loaded, TRACES[key]), Source(config="./", overrides=loaded.overrides))


def random_settings(name, chance):
    target, left, keys = TARGETS[name], 8, {"train.target": name}
    degrees = [each for each in target.degrees if each not in ("dp_shard", "ep")]
    for degree in chance.sample(degrees, len(degrees)):
        keys[f"recipe.{degree}"] = chance.choice([n for n in (1, 1, 2, 4, 8) if n <= left])
        left //= keys[f"recipe.{degree}"]
    keys |= {
        "recipe.dp_shard": left,
        "recipe.zero_stage": chance.choice(target.zero_stages),
        "recipe.sequence_parallel": chance.random() < 0.5,
        "recipe.cp_attention": chance.choice(target.cp_attention),
        "recipe.virtual_stages": chance.choice([1, 2]) if keys.get("recipe.pp", 1) > 1 else 1,
        "batch.micro_batches": chance.choice([1, 2, 4, 8]),
        "search.recompute": chance.choice(target.recompute),
        "train.precision": chance.choice(target.precisions),
        "train.optimizer": chance.choice(target.optimizers),
        "train.compile": target.fuses_kernels or chance.random() < 0.2,
    }
    for option in target.options:
        if chance.random() < 0.3:
            is_count = option in ("bucket_size", "live_parameters")
            keys[f"recipe.{option}"] = chance.randrange(1000, 10**6) if is_count else True
    if target.recomputes_some_blocks and chance.random() < 0.3:
        keys |= {"search.recompute": "full", "search.recompute_blocks": chance.choice([1, 2])}
    return as_overrides(keys)


def random_plans(name, count):
    """Draws that the target or the model rules out are passed over."""
    chance = random.Random(name)
    while count:
        try:
            plan = solved(load_config(None, JOB + random_settings(name, chance)))
        except InputError:
            continue
        count -= 1
        yield plan


def emitted(plan, folder):
    folder.mkdir(exist_ok=True)
    for name, text in files_for(plan, folder).items():
        (folder / name).write_text(text)
    return folder / MAIN_FILE.get(plan.config.train.target, "args.txt")


@pytest.mark.parametrize("name", TARGETS)
def test_round_trip_gives_the_same_settings_and_estimate(tmp_path, name):
    for plan in random_plans(name, DRAWS):
        again = solved(their_job(emitted(plan, tmp_path), None, JOB).as_set)
        assert again.trainer.settings == plan.trainer.settings, plan.source.overrides
        assert again.estimate == plan.estimate, plan.source.overrides


def test_megatrons_flags_for_the_model_are_assumed_to_be_the_configs(tmp_path):
    (tmp_path / "run.sh").write_text("--micro-batch-size 1 --swiglu --norm-epsilon 1e-5 --seed 3")
    job = their_job(tmp_path / "run.sh", None, JOB)
    assert job.not_modelled == {tmp_path / "run.sh": ["--seed"]}
    assert any("norms" in line for line in job.assumed)


# These are the shapes of torchtitan's `qwen3_moe_debug`.
EXPERTS = [
    *JOB,
    "model.hf_type=qwen3_moe",
    "model.args={hidden_size=256,moe_intermediate_size=768,num_hidden_layers=8,head_dim=128,"
    "num_attention_heads=16,num_key_value_heads=8,num_experts=64,num_experts_per_tok=8,"
    "vocab_size=2048}",
    "batch.seq_len=4096",
]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("megatron", ["--tp-comm-overlap", "--overlap-moe-expert-parallel-comm", "backend deepep"]),
        ("torchtitan", ["--compile.enable_async_tensor_parallel", "--config planned_deepep"]),
    ],
)
def test_overlap_is_priced_and_makes_a_round_trip(tmp_path, name, flags):
    job = [*EXPERTS, "cluster.nodes=2", "cluster.op_overhead=0", "cluster.collective_overhead=0"]
    keys = [f"train.target={name}", "train.compile=true", "search.recompute=none"]
    keys += ["recipe={dp_shard=8,tp=2,ep=16,sequence_parallel=true}", "batch.micro_batches=8"]
    plans = [solved(load_config(None, job + keys))]
    for option in TARGETS[name].options:
        keys.append(f"recipe.{option}=true")
        plans.append(solved(load_config(None, job + keys)))
        assert plans[-1].estimate.step_time_s < plans[-2].estimate.step_time_s, option
    file = emitted(plans[-1], tmp_path)
    assert all(flag in file.read_text() for flag in flags)
    again = solved(their_job(file, None, job).as_set)
    assert (again.trainer.settings, again.estimate) == (
        plans[-1].trainer.settings,
        plans[-1].estimate,
    )


@pytest.mark.parametrize("matmul", long_but(["fp8"], ["fp8", "mxfp8"]))
def test_fp8_makes_a_round_trip_through_torchtitans_config(tmp_path, monkeypatch, matmul):
    monkeypatch.setattr("shardplan.trace.fp8.LEAST_WIDTH_ON_A_GPU", 0)
    job = [*JOB, "cluster.device=b200"]
    keys = ["train.target=torchtitan", f"train.matmul={matmul}", "search.recompute=none"]
    plan = solved(load_config(None, [*job, *keys, "recipe={dp_shard=8}", "batch.micro_batches=1"]))
    file = emitted(plan, tmp_path)
    converter = {"fp8": "Float8", "mxfp8": "MXFP8"}[matmul] + "LinearConverter"
    assert converter in (file.parent / "planned_config.py").read_text()
    again = solved(their_job(file, None, job).as_set)
    assert (again.config.train.matmul, again.estimate) == (matmul, plan.estimate)


@pytest.mark.parametrize("name", long_but(["megatron"], TARGETS))
def test_a_searched_plan_is_emitted_checked_and_not_applied(tmp_path, capsys, name):
    path, folder = str(tmp_path / "plan.json"), tmp_path / "it's $(here)"
    limit = ["--set", "cluster.memory_limit=90 MB", "--set", "cluster.devices_per_node=4"]
    assert main(["plan", *FLAGS, *limit, "--target", name, "-o", path]) == 0
    assert "Gives up" in capsys.readouterr().out
    plan = read_plan(path)
    assert plan.estimate.peak_memory_bytes <= 90e6 and not plan.schedule.offload
    assert plan.estimate.step_time_s == min(b.step_time_s for b in plan.baselines if b.fits)
    assert main(["check", path]) == main(["diff", path, path]) == 0
    assert main(["apply", path]) == 2 and "shardplan emit" in capsys.readouterr().err

    assert main(["emit", path, "-o", str(folder)]) == main(["emit", path, "-o", str(folder)]) == 0
    for launcher in ("torchrun", "accelerate"):
        (tmp_path / launcher).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        (tmp_path / launcher).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    words = subprocess.check_output([folder / "launch.sh", "a b.py"], env=environment, text=True)
    assert "a b.py" in words.splitlines()
    if name not in MAIN_FILE:
        planned = (folder / "args.txt").read_text().split()
        assert words.splitlines()[-len(planned) :] == planned

    (folder / "launch.sh").write_text("my own")
    assert main(["emit", path, "-o", str(folder)]) == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.target=transformers", "recipe={dp_shard=8,zero_stage=1}"], "set it to 2 or 3"),
        (["train.target=deepspeed", "recipe={dp_shard=4,tp=2}"], "dp_shard only"),
        (["train.target=megatron", "model.lora.rank=4"], "megatron has no setting"),
        (["recipe={dp_shard=8,bucket_size=5}"], 'is for train.target = "deepspeed"'),
        (["recipe={dp_shard=4,tp=2,tp_overlap=true}"], '"torchtitan" or "megatron"; remove it'),
        (["train.target=torchtitan", "recipe={dp_shard=8,ep_overlap=true}"], '= "megatron"; rem'),
        (["train.target=megatron", "recipe={dp_shard=4,tp=2,tp_overlap=true}"], "sequence_para"),
        (["train.target=megatron", "recipe={dp_shard=8,deepep=true}"], "needs ep above 1"),
        (["train.target=megatron", "recipe={dp_shard=8,ep=2,ep_overlap=true}"], 'ute = "none"'),
        (["train.target=deepspeed", "train.matmul=fp8"], "deepspeed has no setting"),
        (["train.target=torchtitan", "model.args.num_hidden_layers=2"], "registers no model"),
        (
            ["train.target=megatron", "model.hf_type=granite", "model.args.logits_scaling=8.0"],
            "logits_scaling",
        ),
    ],
)
def test_what_a_target_cannot_run_is_refused(overrides, message):
    with refused(message):
        solved(load_config(None, JOB + overrides))


PUBLIC = json.loads((SETTINGS / "expected.json").read_text())


@pytest.mark.parametrize("name", PUBLIC)
def test_public_settings_are_priced_or_refused_with_the_cause(name):
    expected = PUBLIC[name]
    if "refused" in expected:
        with refused(expected["refused"]):
            their_job(SETTINGS / name, None, JOB)
        return
    job = their_job(SETTINGS / name, None, JOB)
    assert set(expected["keys"]) <= set(job.as_set.overrides)
    assert expected["not_modelled"] in job.not_modelled[SETTINGS / name]
    if "other_model" in expected:
        return  # Its own model would take long to trace.
    assert solved(job.as_set).estimate.step_time_s > 0


@long
def test_from_shows_the_changes_and_writes_the_settings_as_they_are(tmp_path, capsys):
    (tmp_path / "ds.json").write_text(
        '{"zero_optimization": {"stage": 3, "reduce_bucket_size": 1e6,}, // ours\n'
        '"train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": "auto"},'
        '"steps_per_print": 5}'
    )
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "bf16": True}
    arguments["gradient_checkpointing"] = True
    (tmp_path / "training_arguments.json").write_text(json.dumps(arguments))
    path = str(tmp_path / "plan.json")
    assert main(["plan", *FLAGS, "--from", str(tmp_path / "ds.json"), "-o", path]) == 0
    shown = capsys.readouterr().out
    assert "recompute: full → none" in shown and "ds.json: steps_per_print" in shown
    plan = read_plan(path)
    assert (plan.config.recipe.zero_stage, plan.micro_batches) == (3, 8)
    assert main(["check", path]) == 0


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("--micro-batch-size 1 --tensor-model-parallel-size $TP", r"shell's \$TP has no one value"),
        ("if x; then\nTP=2\nelse\nTP=4\nfi\n--tensor-model-parallel-size ${TP}", "TP"),
        ("--micro-batch-size 1 --tensor-model-parallel-size 3", "tp 3 does not divide"),
        ("TP=1\ncase $1 in\n70B) TP=2 ;;\nesac\n--tensor-model-parallel-size $TP", "TP"),
        ("TP=1; [ -n x ] && TP=2\n--tensor-model-parallel-size $TP", "TP"),
        ("--micro-batch-size $((2 * $RANKS))", "RANKS"),
        ("--micro-batch-size 1 --deepspeed", "--deepspeed: only"),
        ("./run_train.sh --job.config_file a.toml", "has no TOML"),
        ("lr = 3", "is not a DeepSpeed JSON"),
    ],
)
def test_a_script_that_does_not_settle_a_value_is_refused(tmp_path, script, message):
    (tmp_path / "run.sh").write_text(script)
    with refused(message):
        their_job(tmp_path / "run.sh", None, JOB)


def test_a_script_is_read_as_people_write_it(tmp_path):
    (tmp_path / "run.sh").write_bytes(
        b"# it's a comment --context-parallel-size 8\r\nexport PP=1 TP=${TP:-2}; HALF=4\r\n"
        b'ARGS="--tensor-model-parallel-size $TP \\\r\n  --micro-batch-size=$((HALF / 2))"\r\n'
        b"MORE=(--global-batch-size 32 --pipeline-model-parallel-layout 'E(t|)*3ttt,L')\r\n"
        b"torchrun pretrain_gpt.py $ARGS --pipeline_model_parallel_size 2 ${MORE[@]} 2>&1\r\n"
    )
    config = their_job(tmp_path / "run.sh", None, JOB).as_set.config
    assert (config.recipe.tp, config.recipe.cp, config.recipe.stage_blocks) == (2, 1, [1, 1, 1, 3])
    assert (config.batch.global_size, config.batch.micro_batches) == (32, 8)


def test_a_trainers_script_leads_to_the_file_that_it_names_and_a_set_wins(tmp_path):
    (tmp_path / "big").mkdir()
    for name, stage in (("ds.json", 1), ("big/ds.json", 3)):
        (tmp_path / name).write_text(json.dumps({"zero_optimization": {"stage": stage}}))
    script = tmp_path / "run.sh"
    script.write_text(
        "deepspeed a.py --deepspeed big/ds.json --per_device_train_batch_size 2 --bf16"
    )
    config = their_job(script, None, JOB).as_set.config
    assert (config.recipe.zero_stage, config.batch.global_size) == (3, 16)
    assert (
        their_job(script, None, [*JOB, "recipe.zero_stage=2"]).as_set.config.recipe.zero_stage == 2
    )
    with refused("is for deepspeed"):
        their_job(script, None, [*JOB, "train.target=shardplan"])


def test_torchtitans_config_may_come_from_the_environment(tmp_path):
    (tmp_path / "go.sh").write_text(
        "CONFIG=llama3_debugmodel ./run_train.sh --compile.enable | tee"
    )
    config = their_job(tmp_path / "go.sh", None, JOB).as_set.config
    assert (config.batch.seq_len, config.train.compile) == (2048, True)
