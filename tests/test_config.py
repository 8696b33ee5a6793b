import json
import re
import subprocess
import sys

import pytest

from shardplan.config import Config, load_config
from shardplan.errors import InputError

BASE = """\
[model]
hf_type = "llama"

[batch]
global_size = 64
seq_len = 128

[cluster]
device = "h100-sxm"
nodes = 2
devices_per_node = 8
"""
WITHOUT_CLUSTER = BASE.partition("[cluster]")[0]
FACTORY = ["model.hf_type=", "model.factory=m.py:build", "model.inputs=m.py:inputs"]


@pytest.fixture
def load(tmp_path):
    def write_and_load(text=BASE, overrides=(), encoding="utf-8"):
        (tmp_path / "run.toml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "run.toml", overrides)

    return write_and_load


def refused(message):
    return pytest.raises(InputError, match=re.escape(message))


def test_defaults(load, tmp_path):
    loaded = load()
    config = loaded.config
    assert (config.train.precision, config.train.optimizer) == ("bf16-mixed", "adamw")
    assert (config.search.recompute, config.search.offload, config.recipe) == ("auto", True, None)
    assert config.cluster.devices == 16
    assert loaded.directory == tmp_path.resolve()
    assert any("inter_node_bandwidth" in note for note in loaded.notes)


def test_a_cpu_cluster_defaults_to_fp32_unless_told(load):
    cpu = ["cluster.device=cpu", "train.optimizer=sgd"]
    assert load(BASE, cpu).config.train.precision == "fp32"
    assert load(BASE, cpu[:1]).config.train.precision == "fp32"
    assert load(BASE, [*cpu, "train.precision=bf16-mixed"]).config.train.precision == "bf16-mixed"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_config_as_people_type_and_windows_saves_it(load, encoding):
    typed = BASE.replace("h100-sxm", "H100-SXM").replace("128", '"1,024"')
    typed += 'memory_limit = "60 gib"\n[train]\nprecision="BF16_Mixed"\noptimizer="SGD momentum"\n'
    config = load(typed.replace("\n", "\r\n"), encoding=encoding).config
    assert (config.batch.seq_len, config.cluster.memory_limit) == (1024, 60 * 2**30)
    assert (config.train.precision, config.train.optimizer) == ("bf16-mixed", "sgd-momentum")


@pytest.mark.parametrize(
    "overrides",
    [
        ["search.mesh=[2, 8]", "search.pin.a.*.b=[1, -1]", "cluster.memory_limit=500 B"],
        ["recipe.dp_shard=2", "recipe.tp=8", "model.args.rope={theta = 1e4, sizes = [1, 2]}"],
        ["cluster.device=cpu", *FACTORY],
    ],
)
def test_round_trips_through_json(load, overrides):
    config = load(BASE, overrides).config
    assert Config.model_validate(json.loads(json.dumps(config.model_dump(mode="json")))) == config


def test_pins_are_normalised_quoted_or_not(load):
    pins = '[search.pin]\n"a.*.w" = [1, -1]\nh.0.w = [[1, 0], []]\nh.1.w = [0]\n'
    config = load(BASE + pins, ["search.pin.h.1.w=[-1]", 'search.pin."b.w"=[2]']).config
    expected = {"a.*.w": [[1], []], "h.0.w": [[1, 0], []], "h.1.w": [[]], "b.w": [[2]]}
    assert config.search.pin == expected


def test_override_values_are_toml_or_else_strings(load):
    given = ["a=4", "b=1e-5", "c=False", "d=gelu new", 'e="4"', "f=[1, 2]", "g=x=y", "a=5"]
    config = load(BASE, [f"model.args.{text}" for text in given] + ["search.mesh=2x8"]).config
    expected = {"a": 5, "b": 1e-5, "c": False, "d": "gelu new", "e": "4", "f": [1, 2], "g": "x=y"}
    assert config.model.args == expected
    assert config.search.mesh == [2, 8]


def test_paths_become_relative_with_forward_slashes(load, tmp_path):
    loaded = load(
        BASE,
        [
            "model.hf_type=",
            f"model.hf={tmp_path}/models/tiny",
            f"model.loss={tmp_path.parent}/losses.py:loss",
            r"model.transform=code\lora.py:wrap",
            "model.inputs=package.module:inputs",
        ],
    )
    model = loaded.config.model
    assert (model.hf, model.loss) == ("./models/tiny", "../losses.py:loss")
    assert (model.transform, model.inputs) == ("code/lora.py:wrap", "package.module:inputs")
    assert str(tmp_path.parent) not in " ".join(loaded.overrides)
    assert load(BASE, loaded.overrides).config == loaded.config


@pytest.mark.parametrize("header", ["", "[cluster]\n"])
def test_keys_beside_a_cluster_file_override_it(load, tmp_path, header):
    (tmp_path / "ours.toml").write_text(
        f'{header}device = "a100-40gb"\nnodes = 4\ninter_node_bandwidth = "200 Gbit/s"\n'
    )
    loaded = load(WITHOUT_CLUSTER + '[cluster]\nfile = "ours.toml"\nnodes = 2\n')
    cluster = loaded.config.cluster
    assert (cluster.device, cluster.nodes, cluster.inter_node_bandwidth) == ("a100-40gb", 2, 25e9)
    assert not any("inter_node_bandwidth" in note for note in loaded.notes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[cluster]\ndevice = "cpu"\nnode = 2\n', "ours.toml: cluster.node: unknown key"),
        ('device = "cpu"\nmemory_limit = 8\n', "ours.toml: cluster.memory_limit: 8 needs"),
        ('nodes = 2\n[cluster]\ndevice = "cpu"\n', "nodes is outside [cluster]"),
        ('file = "ours.toml"\n', "cannot name another"),
    ],
)
def test_a_fault_in_a_cluster_file_names_that_file(load, tmp_path, text, message):
    (tmp_path / "ours.toml").write_text(text)
    with refused(message):
        load(WITHOUT_CLUSTER + '[cluster]\nfile = "ours.toml"\n')


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("global_size", "globalsize", "batch.globalsize: unknown key; did you mean batch."),
        ("[batch]", "[bacth]", "bacth: unknown key; did you mean batch?"),
        ("seq_len = 128", 'precision = "bf16"', "it belongs at train.precision"),
        ("seq_len = 128", 'optimiser = "sgd"', "did you mean train.optimizer?"),
        ("seq_len", "qqq", "the keys here are global_size, seq_len"),
        ("global_size = 64", "", "batch.global_size: missing"),
        ('hf_type = "llama"', "", "give one of hf, hf_type or factory"),
        ("hf_type", "factory", 'model.factory: expected "file.py:function"'),
        ('hf_type = "llama"', 'factory = "m.py:f"', "model.inputs: a factory needs"),
        ('"llama"', "\u201cllama\u201d", "curly quotes"),
        ('"llama"', "llama", "put the value in quotes"),
        ('"llama"', "7", "model.hf_type: expected a string in quotes, got 7"),
        ("128", "1,024", "line 6: not valid TOML"),
        ("seq_len = 128", "global_size = 8", "given twice"),
        ("nodes = 2", 'inter_node_bandwidth = "400 gb/s"', "cluster.inter_node_bandw"),
        ("nodes = 2", "memory_limit = 80", 'needs a unit, such as "80 GiB"'),
        ("nodes = 2", "nodes = 1000000", "the limit is 1,048,576"),
        ("nodes = 2", 'file = "gone.toml"', "cluster.file: there is no"),
        ("[batch]", "args.when = 2024-01-01\n[batch]", "model.args.when: a plan cannot hold"),
        ("[batch]", "args.eps = [1.0, nan]\n[batch]", "model.args.eps[1]: a plan cannot hold nan"),
        ("[batch]", '[search.pin]\na.b = [0]\n"a.b" = [1]\n[batch]', "a.b is pinned twice"),
    ],
)
def test_a_fault_in_the_file_is_named(load, old, new, message):
    with refused(message) as caught:
        load(BASE.replace(old, new))
    assert "run.toml" in str(caught.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["nodes"], "--set nodes: expected key=value"),
        (["nodes=4"], "--set nodes=4: nodes: unknown key; it belongs at cluster.nodes"),
        (["batch.size.x=4"], "--set batch.size.x=4: batch.size: unknown key"),
        (["batch.seq_len.x=4"], "batch.seq_len is a value"),
        (["batch.masking="], "the config has no batch.masking"),
        (["model.hf=gpt2"], "--set model.hf=gpt2: model: hf and hf_type are set together"),
        ([*FACTORY, "model.task=causal-lm"], "Hugging Face models only"),
        (["batch.micro_batches=5"], "5 does not divide global_size = 64"),
        (["train.optimizer=adamww"], 'did you mean "adamw"?'),
        (["search.effort=0"], "search.effort: expected greater than 0"),
        (["search.mesh=[2, 8"], "not a valid TOML value"),
        (["search.mesh=[3, 5]"], "[3, 5] multiplies to 15, but the cluster has 16 devices"),
        (["search.mesh=[2, 2, 2, 2]"], "1 to 3 axes"),
        (["search.pin.a.w=[0, 0]"], 'search.pin["a.w"]: mesh axis 0 is used twice'),
        (["search.pin.w=[1]", "search.mesh=[16]"], "the mesh has no axis 1"),
        (["search.pin.w=[-2]"], "one entry per tensor dim"),
        (["search.pin.w=[true]"], "one entry per tensor dim"),
        (["recipe.tp=8"], "dp_shard = 1 x tp = 8 x cp = 1 x pp = 1 multiply to 8"),
        (["recipe.tp=16", "recipe.zero_stage=4"], "expected 1, 2 or 3"),
        (["recipe.tp=16", "search.mesh=[2, 8]"], "contradicts the recipe, whose mesh is [16]"),
        (["recipe.tp=16", "search.pin.w=[0]"], "a recipe fixes every layout"),
        (["recipe.dp_shard=16", "batch.micro_batches=8"], "use a multiple of 128"),
    ],
)
def test_a_fault_in_an_override_is_named(load, overrides, message):
    with refused(message):
        load(BASE, overrides)


def test_a_mesh_may_repeat_the_recipe(load):
    config = load(BASE, ["recipe.dp_shard=2", "recipe.tp=8", "search.mesh=[1, 2, 8]"]).config
    assert config.recipe.mesh_shape == [2, 8]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("x = " + "[" * 40 + "]" * 40, "nested more than 32"),
        ("x = " + "[" * 100_000 + "]" * 100_000, "nested more than 32"),
        ("x" + ".x" * 300_000 + " = 1", "nested more than 32"),
        ("x = 0x" + "f" * 5000, "more than 1,000 digits"),
        ("#" * 2**20, "too large"),
    ],
    ids=["deep", "past-the-stack", "dotted", "digits", "large"],
)
def test_limits(load, extra, message):
    with refused(message):
        load(BASE + extra)


def test_configs_and_plans_load_without_heavy_libraries():
    code = "import sys, shardplan.plan; print({'torch', 'ortools'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
