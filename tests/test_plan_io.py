import json
import re
from pathlib import Path

import jsonschema
import pytest

from shardplan.errors import InputError
from shardplan.plan import Plan, dumps, loads, read_plan, write_plan
from shardplan.plan.schema import json_schema

SCHEMA = Path(__file__).parents[1] / "docs" / "plan.schema.json"

CONFIG = {
    "model": {"hf_type": "gpt2", "args": {"eps": 1.23456789e-5, "dropout": 0.0}},
    "batch": {"global_size": 8, "seq_len": 16},
    "cluster": {"device": "cpu", "devices_per_node": 4},
}
PARAMETERS = {
    "wte.weight": {
        "shape": [64, 32],
        "dims_mapping": [[1], []],
        "stored_dims_mapping": [[1, 0], []],
        "residency": "per_use",
    },
    "h.*.qkv.bias": {
        "shape": [96],
        "dims_mapping": [[1]],
        "stored_dims_mapping": [[0]],
        "residency": "held",
        "factors": {"0": [{"size": 3, "axes": []}, {"size": 32, "axes": [1]}]},
        "trainable": False,
    },
}
ESTIMATE = {
    "cost_model": 1,
    "step_time_s": 0.123456789,
    "peak_memory_bytes": 123456789,
    "flops": 10**20 + 1,
    "recomputed_flops": 0,
    "offloaded_bytes": 0,
    "host_memory_bytes": 0,
    "network_bytes": 64,
    "time": {"compute_s": 0.123456789},
    "memory": {"parameters": 123456789},
    "collectives": [{"kind": "all_reduce", "axes": [1], "count": 2, "bytes": 64, "time_s": 0.01}],
    "modules": {},
    "timeline": [],
}


@pytest.fixture
def plan():
    return Plan(
        format_version=1,
        source={"config": "../configs/tiny.toml"},
        config=CONFIG,
        graph={"digest": "ab", "modules": {"": "cd", "h.*": "ef"}},
        mesh={"shape": [2, 2], "data_axes": [0]},
        micro_batches=2,
        pipeline_stages=1,
        parameters=PARAMETERS,
        ops={"h.*.qkv:linear": {"out[0]": [0], "out[2.1]": [1]}},
        schedule={"recompute": ["h.{0..3}.mlp:gelu", "h.{0..3}:add<1"]},
        ops_without_rule=[],
        estimate=ESTIMATE,
        solver={"status": "optimal", "gap": 0.0},
        baselines=[],
    )


def test_writing_what_was_read_gives_the_same_bytes(plan, tmp_path):
    write_plan(plan, tmp_path / "plans" / "a.json")
    read = read_plan(tmp_path / "plans" / "a.json")
    assert dumps(read) == dumps(plan)
    assert (read.config, read.parameters) == (plan.config, plan.parameters)


def test_only_floats_outside_the_config_are_rounded(plan):
    read = loads(dumps(plan))
    assert read.estimate.step_time_s == read.estimate.time.compute_s == 0.123457
    assert read.estimate.flops == 10**20 + 1
    assert read.config.model.args["eps"] == 1.23456789e-5
    assert type(read.config.model.args["dropout"]) is float


def test_one_decision_takes_one_line(plan):
    lines = {line.strip().removesuffix(",") for line in dumps(plan).splitlines()}
    assert lines >= {
        '"wte.weight": {"shape": [64, 32], "dims_mapping": [[1], []], '
        '"stored_dims_mapping": [[1, 0], []], "residency": "per_use", "role": "other"}',
        '"h.*.qkv:linear": {"out[0]": [0], "out[2.1]": [1]}',
        '"h.{0..3}.mlp:gelu"',
        '"h.*": "ef"',
        '"global_size": 8',
        '"dropout": 0.0',
        '{"kind": "all_reduce", "axes": [1], "count": 2, "bytes": 64, "time_s": 0.01}',
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_a_plan_that_another_tool_saved(plan, tmp_path, encoding):
    text = json.dumps(json.loads(dumps(plan)), indent="\t", sort_keys=True)
    (tmp_path / "a.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_plan(tmp_path / "a.json") == loads(dumps(plan))


def test_reads_typed_dims_mappings(plan):
    typed = dumps(plan).replace("[[1], []]", "[1, -1]").replace("[[1, 0], []]", "[[1, 0], -1]")
    assert typed != dumps(plan)
    assert loads(typed).parameters == plan.parameters


def test_every_truncation_is_called_one(plan):
    text = dumps(plan).rstrip()
    for length in range(1, len(text)):
        with pytest.raises(InputError, match="truncated"):
            loads(text[:length])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"residency": "held"', '"residence": "held"', 'mean parameters["h.*.qkv.bias"].residency'),
        ('"residency": "held"', '"residency": "kept"', "expected 'per_use', 'held' or"),
        ('"count": 2, ', "", "estimate.collectives[0].count: missing"),
        ('"seq_len"', '"seqlen"', "did you mean config.batch.seq_len?"),
        ('"gap": 0', '"gap": NaN', "solver.gap: expected a finite number"),
        ('"network_bytes": 64', '"network_bytes": ' + "9" * 50, "estimate.network_bytes"),
        ('"h.*": "ef"', '"": "ef"', '"" is given twice'),
        ('"shape": [2, 2]', '"shape": [2, 4]', "multiplies to 8, but the cluster has 4"),
        ('"shape": [2, 2]', '"shape": [2 2]', "not valid JSON"),
        ('"data_axes": [0]', '"data_axes": [2]', "mesh.data_axes: the mesh has no axis 2"),
        ('"micro_batches": 2', '"micro_batches": 3', "3 does not divide the 4 samples"),
        ("[[1], []]", "[[1]]", 'parameters["wte.weight"].dims_mapping: needs one entry per dim'),
        ("[[1], []]", "[-2, 1]", "dims_mapping[0]: expected a list, got -2"),
        ("[[1, 0], []]", "[[1, 0], [1]]", "stored_dims_mapping: mesh axis 1 is used twice"),
        ('{"0": [', '{"1": [', "has no dim '1'"),
        ('"out[0]": [0]', '"out[0]": [1]', 'ops["h.*.qkv:linear"]: mesh axis 1 is used twice'),
        ('  "mesh": {', '<<<<<<< HEAD\n  "mesh": {', "merge-conflict marker"),
    ],
)
def test_a_broken_edit_is_named(plan, old, new, message):
    text = dumps(plan)
    with pytest.raises(InputError, match=rf"^a\.json\b.*{re.escape(message)}"):
        loads(text.replace(old, new, 1), "a.json")


def test_an_absurd_range_is_refused(plan):
    with pytest.raises(InputError, match=r"schedule\.recompute: .*limit"):
        loads(dumps(plan).replace("{0..3}", "{0..999999999999}"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ('[model]\nhf = "gpt2"\n', "not a plan"),
        ('{"model_type": "gpt2"}', "not a plan"),
        ("[1]", "not a plan"),
        ('{"format_version": 2, "new_field": 1}', "newer.*upgrade shardplan"),
        ('{"format_version": true}', "expected 1, got True"),
        pytest.param("[" * 150 + "]" * 150, "nested more than 100", id="deep"),
        pytest.param("[" * 100_000, "nested more than 100", id="past-the-stack"),
    ],
)
def test_what_is_no_plan_of_this_format(text, message):
    with pytest.raises(InputError, match=message):
        loads(text)


def test_the_published_schema_is_current():
    assert json.loads(SCHEMA.read_text()) == json_schema(), "run `make schema`"


def test_the_published_schema_accepts_a_plan_and_refuses_a_broken_one(plan):
    schema, document = json.loads(SCHEMA.read_text()), json.loads(dumps(plan))
    jsonschema.validate(document, schema)
    document["parameters"]["wte.weight"]["dims_mapping"] = [[-1], []]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, schema)
