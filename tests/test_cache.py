"""The trace cache: what it outlives, what ends it, and `shardplan size` on top of it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from report_plans import runner

from shardplan.trace import cache, dependencies

MODEL = """
import json, os, pathlib, runpy
import torch
from torch import nn

HERE = pathlib.Path(__file__).parent

def build():
    import cached_helper
    widths = (
        cached_helper.WIDTH,
        runpy.run_path(str(HERE / "script.txt"))["WIDTH"],
        json.loads((HERE / "width.json").read_text()),
        len(os.listdir(HERE / "classes")),
        int(os.environ.get("NET_WIDTH", 8)),
    )
    return nn.Linear(1024, 64 * sum(widths))

def inputs(batch_size):
    return {"input": torch.randn(batch_size, 1024)}
"""
CONFIG = """
[model]
factory = "net.py:build"
inputs = "net.py:inputs"
[batch]
global_size = 4
[cluster]
device = "a100-40gb"
devices_per_node = 1
"""
PLAN = "plan", "net.toml", "-o", "plan.json", "--fresh"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Each call is as from a new process, in which the files were written before it began."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "FROM_USERS", {})
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    files = {"net.py": MODEL, "net.toml": CONFIG, "width.json": "8"}
    for name, text in (
        files | dict.fromkeys(["cached_helper.py", "script.txt"], "WIDTH=8")
    ).items():
        Path(name).write_text(text)
    Path("classes").mkdir()
    main = runner(capsys)

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", list(sys.path))
            patch.setattr(dependencies, "_STARTED_NS", time.time_ns())
            for name in ("net", "cached_helper"):
                sys.modules.pop(name, None)
            return main(*arguments)

    assert not is_warm(run)
    yield run
    for name in ("net", "cached_helper"):
        sys.modules.pop(name, None)


def is_warm(run, *options):
    status, _, log = run(*PLAN, *options)
    assert status == 0
    return "Tracing" not in log


def width():
    return json.loads(Path("plan.json").read_text())["parameters"]["weight"]["shape"][0]


def edit_unseen(name, old, new):
    """The file keeps its size and its time."""
    before = os.stat(name)
    Path(name).write_text(Path(name).read_text().replace(old, new))
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_it_outlives_a_change_of_cluster_and_gives_the_same_plan(run):
    cold = Path("plan.json").read_bytes()
    assert is_warm(run, "--set=cluster.device=h200", "--set=cluster.memory_limit=1 GiB")
    assert is_warm(run)
    assert Path("plan.json").read_bytes() == cold
    assert not is_warm(run, "--set=train.precision=fp32")


def test_a_change_of_anything_that_the_model_reads_ends_it(run, monkeypatch):
    for change in (
        lambda: edit_unseen("net.py", "64", "96"),
        lambda: edit_unseen("cached_helper.py", "8", "9"),
        lambda: edit_unseen("script.txt", "8", "9"),
        lambda: edit_unseen("width.json", "8", "9"),
        Path("classes/cat").mkdir,
        lambda: monkeypatch.setenv("NET_WIDTH", "9"),
    ):
        before = width()
        assert is_warm(run)
        change()
        assert not is_warm(run)
        assert width() > before
    Path("library-2.0.dist-info").mkdir()
    assert not is_warm(run)


def test_damage_is_rebuilt_and_an_unusable_folder_is_no_error(run, monkeypatch):
    (entry,) = Path("cache/shardplan").iterdir()
    good = entry.read_bytes()
    for damaged in (b"", good[:-9], good[:-99] + bytes([good[-99] ^ 1]) + good[-98:]):
        entry.write_bytes(damaged)
        assert not is_warm(run)
        assert is_warm(run)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("net.py").resolve()))
    assert not is_warm(run)


def test_check_is_not_fooled_by_a_stale_entry_and_replaces_it(run, monkeypatch):
    monkeypatch.setattr(cache, "are_unchanged", lambda _: True)
    edit_unseen("net.py", "64", "96")
    before = width()
    assert run("check", "plan.json")[0] == 4
    assert is_warm(run)
    assert width() > before


def test_a_warm_plan_loads_no_torch(run):
    code = "import sys; from shardplan.cli.main import main; main(); print('torch' in sys.modules)"
    for expected in ("True", "False"):
        done = subprocess.run([sys.executable, "-c", code, *PLAN], capture_output=True, text=True)
        assert done.stdout.split()[-1] == expected


def test_size_finds_the_fewest_nodes_and_agrees_with_plan(run):
    limit = "--set=cluster.memory_limit=30 MiB"
    asked = "size", "net.toml", limit, "--nodes=1..2,4", "--device=a100-40gb,h200"
    status, output, log = run(*asked, "--price=1,3", "--format=json")
    assert status == 0
    assert "Tracing" not in log
    found = json.loads(output)
    assert found["fewest_nodes"] == {"a100-40gb": 2, "h200": 2}
    assert [row["fits"] for row in found["clusters"]] == [False, True, True] * 2
    assert is_warm(run, limit, "--set=cluster.device=h200", "--set=cluster.nodes=4")
    seconds = json.loads(Path("plan.json").read_text())["estimate"]["step_time_s"]
    assert found["clusters"][-1]["step_time_s"] == pytest.approx(seconds, rel=1e-5)
    cost = 1000 * seconds / 3600 * 4 * 3
    assert found["clusters"][-1]["cost_per_1000_steps"] == pytest.approx(cost, rel=1e-5)
    status, output, _ = run("size", "net.toml", limit)
    assert status == 3
    assert "does not fit" in output
    for bad in ("--nodes=4..2", "--nodes=0", "--nodes=a", "--device=x", "--price=1,2"):
        assert run("size", "net.toml", bad)[0] == 2
