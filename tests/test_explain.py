import json
from pathlib import Path

import pytest
from report_plans import DOWN, GIB, NORM, UP, cost, make_plan, phase, runner, words

from shardplan.plan import write_plan
from shardplan.report.explain.bottleneck import bottleneck
from shardplan.report.explain.modules import find_modules, modules_of
from shardplan.report.explain.timeline import perfetto_trace

COMMITTED_PLANS = sorted((Path(__file__).parents[1] / "plans").glob("*.json"))


@pytest.fixture
def explain(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")

    def run(*flags, edits=None):
        write_plan(make_plan(edits), "a.json")
        return runner(capsys)("explain", "a.json", *flags)

    return run


def test_the_first_screen_is_the_answer(explain):
    stdout = explain()[1]
    labels = [line.split("  ")[0] for line in stdout.splitlines()]
    assert labels[:4] == ["Degrees", "Memory", "Step time", "Bottleneck"]
    assert "FSDP + TP 1.25 s +25% 55 GiB yes" in words(stdout)
    assert len(labels) <= 40 and "all_gather" not in stdout


@pytest.mark.parametrize("path", COMMITTED_PLANS, ids=lambda path: path.stem)
def test_tables_fit_100_columns_with_nothing_cut(explain, capsys, path):
    stdout = runner(capsys)("explain", str(path), "--modules")[1]
    assert max(map(len, stdout.splitlines())) <= 100
    assert "…" not in stdout


def test_why_uses_the_fields_words(explain, capsys):
    path = next(path for path in COMMITTED_PLANS if path.stem == "llama3-8b-64xh100")
    stdout = runner(capsys)("explain", str(path), "--why", "mlp.up_proj")[1]
    assert "column-parallel" in stdout and "out[" not in stdout


def test_each_module_has_its_layout_schedule_and_cost_beside_the_recipes(explain):
    status, stdout, _ = explain("--modules")
    assert status == 0
    for fact in [
        f"{UP} ×4 400 ms 100 ms 1 GiB 0 column-parallel over 8, fully sharded over 2",
        "recomputes: linear (3 of 4)",
        "ZeRO-2 over 2; all_reduce[1] x32",
        "replicated offloads 2 GiB a step: mul",
        "all_gather 2 (axis 0), across nodes 64 2 GiB 100 ms",
        "FSDP + TP 1.25 s +25% 55 GiB yes",
        "DDP 900 ms -10% 200 GiB no",
        "Bottleneck network",
    ]:
        assert fact in words(stdout)


def test_why_prices_the_next_best_splits(explain):
    stdout = words(explain("--why", "layers.2.mlp.up")[1])
    assert "+250 ms -1 GiB 25% slower" in stdout
    assert "-10 ms +11 GiB 1 GiB over the limit" in stdout
    assert DOWN not in stdout
    assert "prices no other split" in explain("--why", "norm")[1]


def test_json(explain):
    report = json.loads(explain("--format", "json", "--why", "up")[1])
    assert (report["best_recipe"], report["estimated_speedup"]) == ("FSDP + TP", 1.25)
    assert list(report["modules"]) == [UP]
    assert report["modules"][UP]["recomputed"] == {"linear": 3}
    assert report["modules"][UP]["ops"][f"{UP}:linear"]["alternatives"][0]["extra_time_s"] == 0.25


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (UP, [UP]),
        ("layers.3.mlp.up.weight", [UP]),
        ("layers.3.mlp.up:linear", [UP]),
        ("layers.0.mlp", [UP, DOWN, "layers.*.mlp.gate"]),
        ("*rm", [NORM]),
    ],
)
def test_modules_are_found_as_people_name_them(query, expected):
    assert [module.name for module in find_modules(make_plan(), query)] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--why", "mlp.dwn", "--html", "a.html"], "did you mean mlp.down?"),
        (["--html", "./a.json"], "must be different files"),
        (["--trace", "."], "this is a folder"),
    ],
)
def test_bad_arguments_write_nothing(explain, flags, message):
    status, stdout, stderr = explain(*flags)
    assert (status, stdout) == (2, "") and message in stderr
    assert [path.name for path in Path().iterdir()] == ["a.json"]


def test_a_range_of_blocks_is_shared_among_modules_that_are_listed_singly():
    costs = {f"layers.{n}.mlp.up": cost(0.1, repeats=1) for n in (2, 3)}
    modules = {m.name: m.recomputed for m in modules_of(make_plan({"estimate/modules": costs}))}
    assert (modules["layers.2.mlp.up"], modules["layers.3.mlp.up"]) == ({"linear": 1}, {})


@pytest.mark.parametrize(
    ("time", "kind", "culprit"),
    [
        ({"compute_s": 0.95, "network_s": 0.05}, "compute", UP),
        ({"compute_s": 0.7, "network_s": 0.3}, "network", "all_reduce over 8"),
        ({"network_s": 0.3, "recompute_s": 0.2, "offload_s": 0.2}, "memory", "40% of the step"),
        ({"compute_s": 0.5, "optimizer_s": 0.5}, "optimizer", "50% of the step"),
    ],
)
def test_the_bottleneck(time, kind, culprit):
    found = bottleneck(make_plan({"estimate/time": time}))
    assert found.kind == kind and culprit in found.words


def test_the_trace_holds_every_micro_batch_and_lasts_one_step(explain):
    assert explain("--trace", "t.json")[:2] == (0, "")
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    tracks = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    slices = {
        name: [e for e in events if e["ph"] == "X" and e["tid"] == track]
        for name, track in tracks.items()
    }
    batches = [(e["name"], e["ts"]) for e in slices["step"] if e["name"].startswith("micro")]
    assert batches == [(f"micro-batch {n + 1}", n * 240_000) for n in range(4)]
    assert max(e["ts"] + e["dur"] for e in slices["step"]) == 1_000_000
    busy = {
        name: sum(e["dur"] for e in slices[name]) for name in ("compute", "network", "host link")
    }
    assert busy == {"compute": 900_000, "network": 500_000, "host link": 96_000}
    assert max(sum(e["args"].values()) for e in events if e["ph"] == "C") == 50 * GIB


def test_a_transfer_that_outlasts_its_phase_runs_on_in_the_next():
    timeline = [phase("backward", "last", 0.5, 1, 1) | {"network_s": busy} for busy in (0.75, 0.1)]
    trace = perfetto_trace(make_plan({"micro_batches": 1, "estimate/timeline": timeline}))
    network = [
        (e["ts"], e["dur"]) for e in trace["traceEvents"] if e["ph"] == "X" and e["tid"] == 3
    ]
    assert network == [(0, 500_000), (500_000, 350_000)]


def test_the_trace_of_very_many_micro_batches_stays_small():
    plan = make_plan({"config/batch/global_size": 2**31, "micro_batches": 2**30})
    assert len(perfetto_trace(plan)["traceEvents"]) < 100


def test_a_plan_with_no_breakdown_is_still_explained(explain):
    empty = {"estimate/modules": {}, "estimate/timeline": [], "estimate/collectives": []}
    edits = empty | {"baselines": [], "estimate/step_time_s": 0, "estimate/peak_memory_bytes": 0}
    assert "row-parallel over 8" in explain("--modules", edits=edits)[1]
    assert explain("--html", "a.html", "--trace", "t.json", edits=edits)[0] == 0
