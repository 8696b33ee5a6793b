"""`apply`, `verify` and `calibrate` as a user runs them."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import long
from job_plans import saved, usual_plan, with_width
from report_plans import runner
from zoo import DIRECTORY

from shardplan.config import load_config
from shardplan.jobs.data import synthetic_batches
from shardplan.models import ModelSource

COMMAND = [sys.executable, "-m", "shardplan.cli.main"]
PRELUDE = "import os, signal, sys, time, shardplan\nrank = int(os.environ['RANK'])\n"


@pytest.fixture
def run(capfd):
    return runner(capfd)


@pytest.fixture
def plan(tmp_path):
    return saved(usual_plan(), tmp_path)


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "train.py").write_text(PRELUDE + body)
        return tmp_path / "train.py"

    return write


def on_two_nodes(plan, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def node(number):
        flags = f"--nnodes 2 --node-rank {number} --master-addr 127.0.0.1 --master-port {port}"
        command = [*COMMAND, "apply", plan, *flags.split(), *arguments]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        return subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(node, [0, 1]))


@long
def test_two_nodes_follow_the_unsharded_loss_curve(plan, tmp_path):
    log = tmp_path / "log.jsonl"
    first, second = on_two_nodes(plan, "--steps", "4", "--lr", "0.01", "--seed", "3", "--log", log)
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr
    assert "step 4/4" in first.stdout and "peak memory" in first.stdout

    source = ModelSource(usual_plan().config, DIRECTORY)
    model, batches, expected = source.build_random(3), synthetic_batches(source, 3), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(4):
        loss = model(**batches(step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    losses = [json.loads(line)["loss"] for line in log.read_text().splitlines()]
    assert losses == pytest.approx(expected, rel=1e-4)


@long
def test_a_failure_on_one_node_ends_the_other(plan, script):
    ends = on_two_nodes(plan, "--", script("sys.exit(9) if rank else time.sleep(600)"))
    assert [end.returncode for end in ends] == [9, 9]
    assert all("Rank 1 exited with status 9" in end.stderr for end in ends)


@long
def test_verify_passes_and_reports_json(run, plan):
    status, stdout, stderr = run("verify", plan, "--format", "json")
    assert status == 0, stderr
    report = json.loads(stdout)
    kinds = [check["kind"] for check in report["checks"] if check["passed"]]
    assert kinds == ["loss", "gradients", "buffers", "weights", "replicas"]
    assert report["peak_memory_bytes"]["measured"] > 0


@long
def test_a_stale_plan_is_one_message_and_4(run, tmp_path):
    status, _, stderr = run("apply", saved(with_width(usual_plan(), 8), tmp_path))
    assert status == 4
    assert stderr.count("not the planned one") == 1 and "Traceback" not in stderr


def test_a_script_gets_the_plan_its_arguments_and_its_neighbours(run, plan, script, monkeypatch):
    monkeypatch.chdir(plan.parent)
    plan.with_name("neighbour.py").touch()
    body = (
        "import neighbour\n"
        "facts = rank, __name__, os.environ['SHARDPLAN_PLAN'], sys.argv[1:]\n"
        "sys.stdout.write(f'{facts}\\n')"
    )
    status, stdout, _ = run("apply", plan.name, "--", script(body), "--steps", "a b")
    lines = [str((rank, "__main__", str(plan), ["--steps", "a b"])) for rank in (0, 1)]
    assert (status, sorted(stdout.splitlines())) == (0, lines)


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("sys.exit(7)", 7, "Rank 1 exited with status 7"),
        ("os._exit(5)", 5, "Rank 1 exited with status 5"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "Rank 1 was killed by SIGKILL"),
        ("raise shardplan.StalePlanError('another model')", 4, "error: another model"),
        ("1 / 0", 1, "ZeroDivisionError"),
    ],
)
def test_one_ranks_end_is_the_jobs(run, plan, script, ending, status, message):
    found, _, stderr = run("apply", plan, "--", script(f"time.sleep(600 * (not rank))\n{ending}"))
    assert (found, stderr.count(message), stderr.count("error:")) == (status, 1, 1)
    assert ("Traceback" in stderr) == (ending == "1 / 0")
    assert "runpy" not in stderr


@long
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_stopping_the_launcher_leaves_no_rank(plan, script, stop, status):
    waits = script("sys.stdout.write(f'{os.getpid()}\\n')\ntime.sleep(600)")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"TMPDIR": str(plan.parent)}
    launcher = subprocess.Popen([*COMMAND, "apply", plan, "--", waits], env=environment, **pipes)
    ranks = [launcher.stdout.readline().strip() for _ in range(2)]
    assert all(os.getpgid(int(pid)) for pid in ranks)
    launcher.send_signal(stop)
    # The ranks share the pipes, so these close only when all of them have ended.
    _, stderr = launcher.communicate(timeout=120)
    assert launcher.returncode == status and "Traceback" not in stderr


def test_under_torchrun_it_is_a_rank(run, plan, script, monkeypatch):
    for name, value in {"RANK": 1, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "SHARDPLAN_PLAN": ""}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(sys, "argv", [*sys.argv])
    monkeypatch.setattr(sys, "path", [*sys.path])
    body = "print(os.getpid(), os.environ['SHARDPLAN_PLAN']); sys.exit(6)"
    assert run("apply", plan, "--", script(body)) == (6, f"{os.getpid()} {plan}\n", "")


def test_a_port_in_use_is_explained(run, plan, script):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, stderr = run("apply", plan, "--master-port", port, "--", script(""))
    assert status == 2 and f"127.0.0.1:{port}" in stderr and "Traceback" not in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nproc-per-node 3", "for 2 devices"),
        ("--nnodes 2 --node-rank 1", "--master-addr"),
        ("--nnodes 2 --master-addr 127.0.0.1", "--node-rank"),
        ("--steps 2 -- train.py", "after its name"),
        ("-- missing.py", "no script missing.py"),
        ("--data missing.txt", "no such file"),
        ("--log PLAN", "overwrite"),
        ("--lr inf", "learning rate"),
        ("--format json", "--dry-run"),
        ("--dry-run --nnodes 2", "no launch flags"),
    ],
)
def test_bad_usage_starts_nothing(run, plan, arguments, message):
    status, _, stderr = run("apply", plan, *arguments.replace("PLAN", str(plan)).split())
    assert status == 2 and message in stderr and "Starting" not in stderr


@long
def test_calibrate_writes_a_file_that_a_config_can_name(run, tmp_path):
    status, _, stderr = run("calibrate", "-o", tmp_path / "ours.toml", "--nproc-per-node", 1)
    assert status == 0, stderr
    config = '[model]\nhf_type = "llama"\n[batch]\nglobal_size = 2\n[cluster]\nfile = "ours.toml"'
    (tmp_path / "config.toml").write_text(config)
    assert load_config(tmp_path / "config.toml", []).config.cluster.devices == 1
