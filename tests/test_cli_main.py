import os
import subprocess
import sys
import types
from importlib.metadata import version

import pytest
from report_plans import make_plan, runner, screen
from rich.table import Table
from rich.text import Text

from shardplan.cli.main import COMMANDS
from shardplan.errors import InputError, NoPlanFitsError, StalePlanError
from shardplan.plan import write_plan


@pytest.fixture
def fail_with(monkeypatch, capsys):
    def run(error):
        def command() -> None:
            raise error

        monkeypatch.setitem(sys.modules, "failing", types.SimpleNamespace(command=command))
        monkeypatch.setitem(COMMANDS, "fail", "failing")
        return runner(capsys)("fail")

    return run


@pytest.mark.parametrize(
    ("kind", "status"), [(InputError, 2), (NoPlanFitsError, 3), (StalePlanError, 4)]
)
def test_a_users_error_is_one_unwrapped_message(fail_with, kind, status):
    message = "[red]a[/b] :smile: " + "long " * 40 + "\nsecond line"
    assert fail_with(kind(message + "\x1b[2J")) == (status, "", f"error: {message}\\x1b[2J\n")


@pytest.mark.parametrize("error", [KeyError("oops"), EOFError("oops"), OSError("oops")])
def test_a_bug_is_a_traceback_and_70(fail_with, error):
    status, _, stderr = fail_with(error)
    assert status == 70
    assert "Traceback" in stderr and "oops" in stderr and "bug in shardplan" in stderr


def test_an_interrupt_is_130(fail_with):
    assert fail_with(KeyboardInterrupt()) == (130, "", "")


@pytest.mark.parametrize(
    "arguments", [["dif"], ["diff"], ["--nope"], ["explain", "a.json", "--format", "xml"]]
)
def test_bad_usage_is_2(capsys, arguments):
    status, stdout, stderr = runner(capsys)(*arguments)
    assert (status, stdout) == (2, "")
    assert "Usage:" in stderr and "Traceback" not in stderr


def test_version(capsys):
    assert runner(capsys)("--version") == (0, f"shardplan {version('shardplan')}\n", "")


@pytest.mark.parametrize("output_format", ["text", "json"])
def test_a_closed_pipe_ends_quietly(tmp_path, output_format):
    write_plan(make_plan(), tmp_path / "a.json")
    reader, writer = os.pipe()
    os.close(reader)
    command = ["-m", "shardplan.cli.main", "explain", "a.json", "--format", output_format]
    result = subprocess.run(
        [sys.executable, *command], cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_help_diff_and_explain_load_no_heavy_library_and_no_model_code(tmp_path):
    (tmp_path / "stranger.py").write_text("raise SystemExit('imported')")
    model = {"factory": "stranger:build", "inputs": "stranger.py:inputs"}
    write_plan(make_plan({"config/model": model}), tmp_path / "a.json")
    script = """
import sys
from shardplan.cli.main import main
for line in ["--help", "diff a.json a.json", "explain a.json --why up --html a --trace b"]:
    assert main(line.split()) == 0
assert not (heavy := {"torch", "ortools", "transformers", "numpy"} & set(sys.modules)), heavy
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr


def test_the_console_leaves_text_as_text():
    table = Table(box=None, show_header=False)
    table.add_row("[bold]a[/x] :smile:\r")
    assert screen(table).strip() == r"[bold]a[/x] :smile:\r"
    assert screen(Text("b\x1b[2J\u202e")).strip() == r"b\x1b[2J\u202e"
