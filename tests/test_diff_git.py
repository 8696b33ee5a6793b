import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from report_plans import GIB, make_plan, runner, words

from shardplan.plan import write_plan

EXAMPLES = Path(__file__).parents[1] / "examples" / "ci"
SLOWER = {"estimate/step_time_s": 1.1}
LOOSE = '[tool.shardplan.rules]\nstep-time = "50%"\n'
WAIVER = '[[tool.shardplan.waivers]]\nrule = "step-time"\nplan = "plans/a.json"\nreason = "wider"\n'


def git(*arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def commit():
    git("add", ".")
    git("commit", "-m", "Change")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs in a repository whose `main` has two plans."""
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    (tmp_path / "repo").mkdir()
    monkeypatch.chdir(tmp_path / "repo")
    git("init", "--initial-branch=main")
    write_plan(make_plan(), "plans/a.json")
    write_plan(make_plan(), "plans/größer b/b.json")
    commit()
    git("switch", "-c", "change")
    return runner(capsys)


@pytest.mark.parametrize(
    ("folder", "arguments"),
    [
        (".", "main:plans/a.json plans/a.json"),
        (".", "main:plans/ HEAD:plans"),
        (".", "--base HEAD~1 plans"),
        (".", "--base main ."),
        ("plans", "main:./a.json a.json"),
        ("plans", "main:plans/a.json a.json"),
        ("..", "--base main repo/plans/a.json"),
    ],
)
def test_each_way_to_name_a_revision(run, monkeypatch, folder, arguments):
    write_plan(make_plan(SLOWER), "plans/a.json")
    commit()
    monkeypatch.chdir(folder)
    status, stdout, _ = run("diff", *arguments.split())
    assert status == 1 and "error step-time" in stdout


def test_a_folder_pairs_plans_by_name_and_passes_over_other_files(run):
    Path("plans/a.json").unlink()
    other = {"source/config": "c.toml", "config/model/hf_type": "gpt2"}
    too_large = make_plan(other | {"estimate/peak_memory_bytes": 61 * GIB}, {"layers": "h"})
    write_plan(too_large, "plans/c.json")
    Path("plans/notes.json").write_text('{"owner": "us"}')
    status, stdout, _ = run("diff", "--base", "main", "plans", "--format", "json")
    plans = [
        (plan["new"] or plan["old"], plan["status"], [f["rule"] for f in plan["findings"]])
        for plan in json.loads(stdout)["plans"]
    ]
    assert status == 1
    assert plans == [
        ("main:plans/a.json", "removed", ["removed-plan"]),
        ("plans/c.json", "added", ["fits", "headroom"]),
        ("plans/größer b/b.json", "unchanged", []),
    ]


@pytest.mark.parametrize("config", ["../configs/a.toml", "../configs/renamed.toml"])
def test_a_renamed_plan_is_compared_with_what_it_was(run, config):
    Path("plans/a.json").unlink()
    wider = {"source/config": config, "parameters/embed.weight/shape": [64, 128]}
    write_plan(make_plan(SLOWER | wider), "plans/c.json")
    status, stdout, _ = run("diff", "--base", "main", "plans")
    assert status == 1 and "main:plans/a.json → plans/c.json" in stdout
    assert "removed" not in stdout
    assert run("diff", "--base", "main", "plans", "--waive", "step-time:a.json:wider")[0] == 0


@pytest.mark.parametrize("output_format", ["text", "markdown"])
def test_a_folder_may_be_new_or_gone(run, output_format):
    Path("plans").rename("moved")
    for folder, outcome in {"moved": "2 plans added", "plans": "2 plans removed"}.items():
        status, stdout, _ = run("diff", "--base", "main", folder, "--format", output_format)
        assert status == 0 and outcome in stdout


@pytest.mark.parametrize("file", ["pyproject.toml", "plans/pyproject.toml"])
def test_a_change_cannot_loosen_its_own_gate(run, file):
    Path(file).write_text(LOOSE)
    commit()
    write_plan(make_plan(SLOWER), "plans/a.json")
    status, stdout, _ = run("diff", "--base", "main", "plans")
    assert status == 1 and "The rules of main apply" in stdout
    assert run("diff", "--base", "HEAD", "plans")[0] == 0


def test_a_waiver_comes_with_its_change_and_is_called_out_once_spent(run):
    Path("pyproject.toml").write_text(WAIVER)
    write_plan(make_plan(SLOWER), "plans/a.json")
    status, stdout, _ = run("diff", "--base", "main", "plans")
    assert status == 0 and "waived step-time" in stdout and "reason: wider" in stdout
    commit()
    assert "waives nothing" in words(run("diff", "--base", "HEAD", "plans")[1])
    write_plan(make_plan(SLOWER), "plans/größer b/b.json")
    assert run("diff", "--base", "main", "plans")[0] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nope:plans plans", "has no revision 'nope'"),
        ("--base=--all plans", "has no revision '--all'"),
        ("main:plans/z.json plans/a.json", "main:plans/z.json: the revision has no such file"),
        ("main:../a.json plans/a.json", "outside the repository"),
        ("main:plans plans/a.json", "only one is a folder"),
        ("plans/a.json plans/z.json", "plans/z.json: no such plan"),
        ("--base main plnas", "plnas: no such plan file or folder, here or in main"),
        ("--base main .git/refs", "cannot read the revision 'main'"),
        (".git/refs .git/refs", "there are no plans"),
    ],
)
def test_what_cannot_be_found_is_named(run, arguments, message):
    status, stdout, stderr = run("diff", *arguments.split())
    assert (status, stdout) == (2, "")
    assert message in stderr


def test_a_broken_plan_in_a_folder_is_named_on_either_side(run):
    Path("plans/a.json").write_text("{\n<<<<<<< HEAD\n")
    assert "plans/a.json, line 2: a merge-conflict" in run("diff", "--base", "main", "plans")[2]
    Path("plans/a.json").write_text('{"format_ver')
    commit()
    write_plan(make_plan(), "plans/a.json")
    assert (
        "HEAD:plans/a.json, line 1: the plan is truncated"
        in run("diff", "--base", "HEAD", "plans")[2]
    )


def test_explain_reads_a_revision(run):
    write_plan(make_plan(SLOWER), "plans/a.json")
    assert (
        json.loads(run("explain", "main:plans/a.json", "--format", "json")[1])["estimate"][
            "step_time_s"
        ]
        == 1
    )


def test_the_example_hook_gates_in_a_linked_worktree(run, tmp_path, monkeypatch):
    (entry,) = re.findall(
        "entry: (shardplan diff.*)", (EXAMPLES / "pre-commit-config.yaml").read_text()
    )
    git("worktree", "add", tmp_path / "linked", "main")
    monkeypatch.chdir(tmp_path / "linked")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "repo/.git/worktrees/linked"))
    write_plan(make_plan(SLOWER), "plans/a.json")
    status, stdout, _ = run(*shlex.split(entry)[1:])
    assert status == 1 and "1 plan changed, 1 plan unchanged" in stdout


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_the_example_workflow_passes_actionlint():
    result = subprocess.run(["actionlint", EXAMPLES / "github-workflow.yml"], capture_output=True)
    assert result.returncode == 0, result.stdout
