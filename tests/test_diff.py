import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from report_plans import DOWN, GIB, NORM, UP, cost, make_plan, runner, weight, words

from shardplan.plan import dumps, write_plan
from shardplan.report.diff.changes import decision_changes, input_changes
from shardplan.report.diff.costs import causes

WIDER = {
    "config/model/args/intermediate_size": 128,
    f"parameters/{UP}.weight/shape": [128, 64],
    f"graph/modules/{UP}": "other",
    "estimate/step_time_s": 1.1,
    f"estimate/modules/{UP}/compute_s": 0.4,
}
PEAK = "estimate/peak_memory_bytes"
TWICE_THE_NODES = {
    "config/cluster/nodes": 4,
    "mesh/shape": [4, 8],
    "estimate/network_bytes": 4 * GIB,
}
UPGRADED = {
    "estimate/cost_model": 2,
    "graph/trace_version": 2,
    f"graph/modules/{UP}": "other",
    "estimate/step_time_s": 1.1,
}


@pytest.fixture
def diff(tmp_path, monkeypatch, capsys):
    """Compares the usual plan with an edited one."""
    monkeypatch.chdir(tmp_path)

    def run(edits, *flags, old=None, rename=None):
        write_plan(make_plan(old, rename), "old.json")
        write_plan(make_plan(edits, rename), "plans/new.json")
        return runner(capsys)("diff", "old.json", "plans/new.json", *flags)

    return run


@pytest.fixture
def findings(diff):
    def run(edits, *flags, **options):
        status, stdout, _ = diff(edits, "--format", "json", *flags, **options)
        report = json.loads(stdout)
        found = {f["rule"]: f["level"] for f in report["plans"][0]["findings"]}
        assert (status, report["passed"]) == (
            (1, False) if "error" in found.values() else (0, True)
        )
        return found

    return run


def test_a_wider_mlp_fails_naming_the_input_the_rule_and_the_cause(diff):
    status, stdout, _ = diff(WIDER)
    assert status == 1
    for fact in [
        "model.args.intermediate_size config: 64 → 128",
        f"{UP}.weight shape: [64, 64] → [128, 64]",
        f"{UP} ops: changed",
        "step time 1 s 1.1 s +100 ms (+10%)",
        "error step-time in plans/new.json time per sample rose 10.00%",
        f"cause: {UP} +100 ms",
    ]:
        assert fact in words(stdout)
    assert DOWN not in stdout


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({"estimate/step_time_s": 1.02}, {}),
        ({"estimate/step_time_s": 1.0201}, {"step-time": "error"}),
        ({"estimate/step_time_s": 0.5}, {}),
        (
            {
                "config/batch/global_size": 128,
                "estimate/step_time_s": 2,
                "estimate/network_bytes": 16 * GIB,
            },
            {},
        ),
        (
            {"config/batch/global_size": 32, "estimate/step_time_s": 0.6},
            {"step-time": "error", "network-traffic": "warning"},
        ),
        ({PEAK: 53 * GIB}, {"peak-memory": "warning"}),
        ({PEAK: 60 * GIB}, {"peak-memory": "warning", "headroom": "warning"}),
        ({"config/cluster/memory_limit": 49 * GIB}, {"fits": "error", "headroom": "warning"}),
        ({"estimate/network_bytes": 9 * GIB}, {"network-traffic": "warning"}),
        ({"ops_without_rule": ["aten.sort.default"]}, {"op-without-rule": "warning"}),
        ({f"parameters/{NORM}.weight/stored_dims_mapping": [[0]]}, {"stored-layout": "warning"}),
        ({"mesh/shape": [4, 4]}, {"stored-layout": "warning"}),
        ({"config/batch/seq_len": 256, "estimate/network_bytes": GIB}, {"step-time": "error"}),
        ({"config/batch/seq_len": 2048, "estimate/step_time_s": 2}, {}),
        (TWICE_THE_NODES | {"estimate/step_time_s": 0.5}, {"stored-layout": "warning"}),
        (TWICE_THE_NODES, {"step-time": "error", "stored-layout": "warning"}),
        (WIDER | {"estimate/cost_model": 2}, {"step-time": "error"}),
        (UPGRADED, {"step-time": "flagged"}),
        (UPGRADED | {"config/cluster/price_per_device_hour": 3}, {"step-time": "flagged"}),
        (UPGRADED | {"graph/trace_version": 1}, {"step-time": "error"}),
        (
            UPGRADED | {PEAK: 61 * GIB},
            {"step-time": "flagged", "fits": "error"}
            | {"peak-memory": "flagged", "headroom": "flagged"},
        ),
        (
            {"config/cluster/memory_limit": 800 * GIB, PEAK: 100 * GIB},
            {"fits": "error", "peak-memory": "warning"},
        ),
        (
            {"config/cluster/memory_limit": 800 * GIB, "estimate/communicator_bytes": 30 * GIB},
            {"fits": "error"},
        ),
    ],
)
def test_the_default_gate(findings, edits, expected):
    assert findings(edits) == expected


def test_time_that_belongs_to_no_module_still_has_a_cause(diff):
    stdout = diff({"estimate/step_time_s": 1.1, "estimate/time/optimizer_s": 0.14})[1]
    assert "cause: optimizer +100 ms" in stdout


def test_a_change_is_not_blamed_for_what_was_already_so(findings):
    was = {PEAK: 61 * GIB, "ops_without_rule": ["aten.sort.default"]}
    assert findings(was | {"estimate/step_time_s": 0.9}, old=was) == {}


def test_the_finding_names_device_time_per_token_where_the_work_is_shared_out_otherwise(diff):
    assert "device time per token rose 100.00%" in words(diff(TWICE_THE_NODES)[1])


def test_a_change_may_not_bring_an_estimate_that_check_cannot_confirm(findings):
    current = {"estimate/cost_model": 2}
    assert findings(WIDER | {"estimate/step_time_s": 0.5}, old=current) == {"step-time": "error"}
    assert findings({}, old=current) == {}


def test_another_cost_model_leaves_the_rules_on_decisions_in_force(findings):
    edits = {"estimate/cost_model": 2, "ops_without_rule": ["aten.sort.default"]}
    assert findings(edits, "--severity", "op-without-rule=error") == {"op-without-rule": "error"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--threshold", "step-time=15%"], {}),
        (["--severity", "step_time=off", "--threshold", "headroom=11GiB"], {"headroom": "error"}),
        (
            ["--severity", "step-time=warn", "--threshold", "peak-memory=2 GiB"],
            {"step-time": "warning"},
        ),
        (["--waive", "step-time:new.json:wider: on purpose"], {"step-time": "waived"}),
        (["--waive", "step-time:plans/*.json:why"], {"step-time": "waived"}),
        (["--waive", "step-time:w.json:why"], {"step-time": "error"}),
        (["--waive", "fits:new.json:why"], {"step-time": "error"}),
    ],
)
def test_flags(findings, flags, expected):
    assert findings(WIDER | {PEAK: 51 * GIB}, *flags) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_pyproject_sets_the_rules_and_flags_override_it(findings, encoding):
    text = (
        '[tool.shardplan.rules]\r\nstep-time = "20 %"\r\n'
        'peak-memory = { threshold = "1%", severity = "warning" }\r\n'
    )
    Path("pyproject.toml").write_bytes(text.encode(encoding))
    assert findings(WIDER | {PEAK: 51 * GIB}) == {"peak-memory": "warning"}
    assert findings(WIDER, "--threshold", "step-time=5%") == {"step-time": "error"}
    Path("strict.toml").write_text('[tool.shardplan.rules]\nstep-time = "0%"')
    assert findings({"estimate/step_time_s": 1.001}, "--policy", "strict.toml") == {
        "step-time": "error"
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'rules.step-tim = "5%"',
            "tool.shardplan.rules.step-tim: unknown rule 'step-tim'; did",
        ),
        ("rules.step-time = 0.05", 'expected a share such as "5%", got 0.05'),
        ('rules.step-time = "2 GiB"', "expected a share"),
        ('rules.headroom = "2 G"', "ambiguous"),
        ('rules.fits = "2%"', "takes no threshold"),
        ('rules.fits = "fatal"', "unknown severity 'fatal'"),
        ("rules.fits = { severty = 'off' }", "did you mean severity?"),
        ("rules = 3", "expected a table"),
        ("waiver = []", "did you mean waivers?"),
        ("waivers = {}", "expected a list"),
        ('waivers = [{ rule = "fits", plan = "a.json", reason = " " }]', "has no reason"),
        ("rules = = 3", "line 2: not valid TOML"),
    ],
)
def test_a_bad_policy_is_named(diff, text, message):
    Path("pyproject.toml").write_text(f"[tool.shardplan]\n{text}\n")
    status, stdout, stderr = diff({})
    assert (status, stdout) == (2, "")
    assert "pyproject.toml" in stderr and message in stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--threshold", "5%"], "expected RULE=VALUE"),
        (["--threshold", "step-time=-5%"], "expected a share"),
        (["--waive", "fits:a.json"], "has no reason"),
        (["--policy", "absent.toml"], "absent.toml: no such"),
        (["--base", "main"], "or one with --base"),
    ],
)
def test_a_bad_flag_is_named(diff, flags, message):
    status, _, stderr = diff({}, *flags)
    assert status == 2 and message in stderr


def test_a_plan_that_another_tool_saved_is_unchanged(diff, capsys):
    text = json.dumps(json.loads(dumps(make_plan())), indent="\t", sort_keys=True)
    diff({})
    Path("saved.json").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert runner(capsys)("diff", "old.json", "saved.json") == (
        0,
        "Gate passed: 1 plan unchanged\n",
        "",
    )


def test_blocks_are_compared_though_only_one_plan_lists_them_singly():
    layouts = {n: weight("replicated", [[]], [[0] * (n > 1)], "accumulated") for n in range(4)}
    edits = {f"parameters/layers.{n}.norm.weight": layout for n, layout in layouts.items()}
    new = make_plan({f"parameters/{NORM}.weight": None, **edits})
    assert input_changes(make_plan(), new) == []
    assert decision_changes(make_plan(), new) == [
        ("layers.{2..3}.norm.weight", "layout", "replicated", "ZeRO-1 over 2")
    ]


@pytest.mark.parametrize(
    ("edits", "change"),
    [
        ({"micro_batches": 8}, ("micro_batches", "plan", "4", "8")),
        (
            {"schedule/recompute": ["layers.{1..3}.mlp.up:linear"]},
            (f"{UP}:linear", "recompute", "in 3 blocks (0..2)", "in 3 blocks (1..3)"),
        ),
        ({"schedule/offload": []}, (f"{NORM}:mul", "offload", "in 4 blocks (0..3)", "no")),
        ({f"ops/{NORM}:sort": None}, (f"{NORM}:sort", "split", "replicated", "follows its input")),
        (
            {f"ops/{NORM}:sort": None, "ops/layers.0.norm:sort": {}},
            (f"{NORM}:sort", "split", "replicated", "follows its input in some blocks"),
        ),
        (
            {f"parameters/{NORM}.weight/residency": "held"},
            (
                f"{NORM}.weight",
                "layout",
                "computed [[]], stored [[]], accumulated",
                "computed [[]], stored [[]], held",
            ),
        ),
    ],
)
def test_each_kind_of_decision(edits, change):
    assert decision_changes(make_plan(), make_plan(edits)) == [change]


@pytest.mark.parametrize(
    ("edits", "change"),
    [
        (
            {"config/cluster/memory_limit": 70 * GIB},
            ("cluster.memory_limit", "config", "60 GiB", "70 GiB"),
        ),
        (
            {"config/cluster/memory_limit": 60 * GIB + 1},
            ("cluster.memory_limit", "config", str(60 * GIB), str(60 * GIB + 1)),
        ),
        ({f"estimate/modules/{UP}/repeats": 6}, (UP, "repeats", "4", "6")),
        ({"graph/inputs": {"x": {"shape": [2]}}}, ("x.shape", "input", "none", "[2]")),
        ({"graph/digest": "z"}, ("(model)", "connections", "a", "z")),
    ],
)
def test_each_kind_of_input(edits, change):
    assert input_changes(make_plan(), make_plan(edits)) == [change]


def test_causes_are_at_the_same_batch_size_and_largest_first():
    old = make_plan({"estimate/modules": {"a": cost(1), "b": cost(1), "c": cost(1)}})
    modules = {"a": cost(2), "b": cost(2.5), "c": cost(1)}
    new = make_plan({"estimate/modules": modules, "config/batch/global_size": 128})
    assert [(c.module, c.time_s, c.memory_bytes) for c in causes(old, new)] == [
        ("c", -1, 0),
        ("b", 0.5, 0),
    ]


def test_names_and_reasons_stay_text_in_markdown(diff):
    name = "<img src=x>|`a``*b*[c](d) @team\n# e"
    flags = ["--format", "markdown", "--waive", "step-time:new.json:see www.example.com <b>"]
    status, stdout, _ = diff(WIDER, *flags, rename={"layers": name})
    page = MarkdownIt("commonmark").enable("table").render(stdout)
    escaped = r"&lt;img src=x&gt;|`a``*b*[c](d) @team\n# e.*.mlp.up"
    assert status == 0
    assert f"<td><code>{escaped}</code></td>" in page
    assert f"cause: <code>{escaped} +100 ms</code>" in page
    assert "<code>see www.example.com &lt;b&gt;</code>" in page
    assert not any(tag in page for tag in ("<img", "<a ", "<em>", "<h1>", "<b>"))


def test_a_comment_on_many_plans_stays_within_githubs_limit_with_failures_first(tmp_path, capsys):
    before, faster = dumps(make_plan()), dumps(make_plan(WIDER | {"estimate/step_time_s": 0.9}))
    for folder, text in {"old": before, "new": faster}.items():
        (tmp_path / folder).mkdir()
        for number in range(80):
            (tmp_path / folder / f"{number:02}.json").write_text(text)
    write_plan(make_plan(WIDER), tmp_path / "new" / "79.json")
    status, stdout, _ = runner(capsys)(
        "diff", tmp_path / "old", tmp_path / "new", "--format", "markdown"
    )
    assert status == 1 and len(stdout) < 65_536
    assert "**error** `step-time`" in stdout and "did not fit here" in stdout
