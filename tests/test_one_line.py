"""Planning with no config: the flags, `init`, `make_plan`, and a baseline's `set`."""

import json
import re
import tomllib

import pytest
import torch
from harness import long
from pool import on_ranks
from training import refused

import shardplan
from shardplan.cli.main import main
from shardplan.config import load_config
from shardplan.config.model import Train
from shardplan.config.shorthand import cluster_keys
from shardplan.plan import read_plan

SHAPES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 256}
SHAPES |= {"num_attention_heads": 4}
FLAGS = ["--model", "tiny", "--cluster", "2xcpu", "--batch", "8", "--seq-len", "64"]


@pytest.fixture(autouse=True)
def beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/config.json").write_text(json.dumps({"model_type": "llama", **SHAPES}))


def test_the_flags_answer_as_the_config_that_init_writes(capsys, tmp_path, monkeypatch):
    flags = [*FLAGS, "--lora", "4", "--tokens", "1B", "--masking", "padded"]
    flags += ["--set", "cluster.price_per_device_hour=2"]
    assert main(["plan", *flags, "-o", "plans/a.json"]) == 0
    plan, shown = read_plan("plans/a.json"), capsys.readouterr().out
    hours = 1e9 / (8 * 64) * plan.estimate.step_time_s / 3600
    cost = re.search(r"hours for 1,000,000,000 tokens, at a cost of ([\d.]+)", shown)[1]
    assert float(cost) == pytest.approx(4 * hours, rel=1e-3)
    assert main(["init", *flags]) == 0 and main(["init", *flags]) == 2
    assert load_config("shardplan.toml").config == plan.config
    assert tomllib.loads((tmp_path / "shardplan.toml").read_text())["model"]["lora"] == {"rank": 4}
    monkeypatch.chdir("plans")
    assert main(["check", "a.json"]) == 0


def test_what_is_missing_is_named_by_its_flag(capsys):
    assert main(["plan", "--model", "tiny"]) == 2
    assert "give --cluster and --batch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8xh100", ("h100-sxm", 1, 8)),
        ("64 X H200", ("h200", 8, 8)),
        ("2×rtx-4090", ("rtx-4090", 1, 2)),
        ("mi300x", ("mi300x", 1, 1)),
        ("12xcpu", ("cpu", 1, 12)),
    ],
)
def test_a_cluster_is_cut_into_nodes(text, expected):
    assert tuple(cluster_keys(text).values()) == expected


@pytest.mark.parametrize("text", ["12xh100", "0xh100", "8x", "8xa100", ""])
def test_a_cluster_that_is_unclear_is_refused(text):
    with refused("--cluster"):
        cluster_keys(text)


def test_a_cluster_file_in_place_of_a_preset_is_told_its_key():
    with refused("--set cluster.file=ours.toml"):
        cluster_keys("ours.toml")


@long
def test_pasting_a_baselines_set_gives_that_baseline(capsys):
    flags = [*FLAGS, "--set", "cluster.memory_limit=3.3 MB", "--set", "search.pipeline_stages=auto"]
    flags += ["--set", "batch.micro_batches=2"]
    assert main(["plan", *flags, "-o", "plan.json"]) == 0
    baselines = read_plan("plan.json").baselines
    assert any("recompute_blocks" in "".join(each.set) for each in baselines)
    assert {each.fits for each in baselines} == {True, False}
    for baseline in baselines:
        pasted = [word for override in baseline.set for word in ("--set", override)]
        status = main(["plan", *flags, *pasted, "-o", "plan.json"])
        assert status == (0 if baseline.fits else 3)
        if baseline.fits:
            estimate = read_plan("plan.json").estimate
            assert estimate.step_time_s == baseline.step_time_s
            assert estimate.peak_memory_bytes == baseline.peak_memory_bytes
    assert "The nearest hand recipes" in capsys.readouterr().err


def test_size_shows_the_whole_run_and_stops_where_nodes_do_not_help(capsys):
    flags = ["--model", "tiny", "--cluster", "8xh100", "--batch", "16", "--seq-len", "64"]
    flags += ["--tokens", "1e9", "--price", "2", "--target", "deepspeed", "--nodes", "1,2,4,8,16"]
    assert main(["size", *flags, "--format", "json"]) == 0
    rows = json.loads(capsys.readouterr().out)["clusters"]
    assert [row["fits"] for row in rows] == [True, True, False]
    assert rows[0]["cost"] == pytest.approx(16 * rows[0]["hours"])


def _model_and_batch():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    tokens, mask = torch.randint(256, (8, 16)), torch.ones(8, 16, dtype=torch.long)
    mask[0, 9:] = 0
    batch = {
        "input_ids": tokens,
        "attention_mask": mask,
        "labels": tokens.masked_fill(mask == 0, -100),
    }
    return LlamaForCausalLM(LlamaConfig(**SHAPES)).eval(), batch


def _loss(plan):
    model, batch = _model_and_batch()
    model = shardplan.apply(model.train(), plan)
    shard = model.data_shard
    return model.forward_backward(
        **{k: v[shard.rank :: shard.num_replicas, :12] for k, v in batch.items()}
    )


def test_make_plan_plans_a_model_in_hand(tmp_path):
    model, batch = _model_and_batch()
    plan = shardplan.make_plan(model, batch, cluster="2xcpu")
    assert not model.training
    assert (plan.config.batch.masking, plan.config.batch.seq_len) == ("padded", 16)
    plan.save("saved/plan.json")
    expected = model(**{name: tensor[:, :12] for name, tensor in batch.items()}).loss.item()
    for given in (plan, tmp_path / "saved/plan.json"):
        assert on_ranks(2, _loss, given)[0].item() == pytest.approx(expected, rel=1e-5)
    assert main(["check", "saved/plan.json"]) == 2


@pytest.mark.parametrize(
    ("typed", "tokens"),
    [("1B", 1e9), ("1.4 T", 1.4e12), ("2,500,000", 2.5e6), ("300_000", 3e5), ("1.5e9", 1.5e9)],
)
def test_a_number_of_tokens_is_read_as_people_write_it(typed, tokens):
    assert Train(tokens=typed).tokens == tokens


@pytest.mark.parametrize("typed", ["1,5B", "1G", "1_", "many"])
def test_an_unclear_number_of_tokens_is_refused(typed):
    with pytest.raises(ValueError, match="such as 1e9 or 1B"):
        Train(tokens=typed)
