"""A scheduler's signals reach the script, which gets time to save."""

import os
import signal
import socket
import subprocess
import sys

import pytest
from harness import long
from job_plans import saved, usual_plan
from zoo import DIRECTORY

import shardplan
from shardplan.jobs.launch import _defaults
from shardplan.jobs.outcome import Outcomes
from shardplan.jobs.rank import _failure
from shardplan.jobs.signals import grace_seconds
from shardplan.jobs.topology import Topology

LISTENS = """
import os, signal, sys, time

def say(*words):
    sys.stdout.write(" ".join(map(str, words)) + "\\n")

got = []
for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
    signal.signal(number, lambda n, _: (got.append(n), say(signal.Signals(n).name)))
say(os.getpid())
while signal.SIGTERM not in got:
    time.sleep(0.01)
"""


def ranks_of(launcher, count=2):
    """Their process ids, once they listen."""
    return [int(launcher.stdout.readline()) for _ in range(count)]


@pytest.fixture
def start(tmp_path):
    launchers = []

    def launch(script, *flags, **variables):
        (tmp_path / "train.py").write_text(script)
        command = [sys.executable, "-m", "shardplan.cli.main", "apply"]
        command += [saved(usual_plan(), tmp_path), *flags, "--", tmp_path / "train.py"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        launchers.append(subprocess.Popen(command, env=os.environ | variables, **pipes))
        return launchers[-1]

    yield launch
    for launcher in launchers:
        launcher.kill()


def test_each_signal_reaches_each_rank_once_and_the_ranks_end_in_their_own_time(start):
    ending = (
        # This child holds the pipes open, so they close only if it is ended too.
        "import subprocess; subprocess.Popen(['sleep', '600'])\n"
        "if os.environ['RANK'] == '1':\n    sys.exit(143)\ntime.sleep(1)\nsay('saved')"
    )
    launcher = start(LISTENS + ending, TORCH_ELASTIC_SHUTDOWN_TIMEOUT="0", SHARDPLAN_GRACE="99")
    ranks = ranks_of(launcher)
    for number in signal.SIGUSR1, signal.SIGUSR2:
        launcher.send_signal(number)
        assert [launcher.stdout.readline() for _ in ranks] == [f"{number.name}\n"] * 2
    for process in (*ranks, launcher.pid):  # As Slurm ends a job.
        os.kill(process, signal.SIGTERM)
    stdout, stderr = launcher.communicate(timeout=120)
    assert stdout.split() == ["SIGTERM", "SIGTERM", "saved"]
    assert launcher.returncode == 143 and stderr.endswith("Stopped by SIGTERM.\n")


def test_a_script_that_outlasts_its_grace_time_is_killed(start):
    launcher = start(LISTENS + "time.sleep(600)", SHARDPLAN_GRACE="0.5")
    ranks_of(launcher)
    launcher.terminate()
    stdout, stderr = launcher.communicate(timeout=120)
    assert (launcher.returncode, stdout.split()) == (143, ["SIGTERM"] * 2)
    assert "still running after 0.5 seconds" in " ".join(stderr.split())


@long
def test_a_save_in_the_background_is_finished_after_the_script_has_ended(start, tmp_path):
    script = (
        f"import sys; sys.path.insert(0, {str(DIRECTORY)!r})\n"
        "import job_models, shardplan, torch.distributed as dist\n"
        "model = shardplan.apply(job_models.Tagger())\n"
        f"{LISTENS}"
        f"shardplan.save({str(tmp_path / 'saved')!r}, model, background=True)\n"
        "dist.destroy_process_group()\n"
        "sys.exit(143)\n"
    )
    launcher = start(script)
    ranks_of(launcher)
    launcher.terminate()
    assert launcher.communicate(timeout=300)[1].endswith("Stopped by SIGTERM.\n")
    assert shardplan.export(tmp_path / "saved", tmp_path / "model")


@long
@pytest.mark.parametrize("signalled", [[0, 1], [1]])
def test_each_node_gets_its_grace_time_when_another_has_stopped(start, signalled):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = LISTENS + "time.sleep(12 * (os.environ['RANK'] == os.environ['SLOW']))\nsay('saved')"
    flags = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {port} --node-rank".split()
    slow = "1" if 0 in signalled else "0"
    nodes = [start(script, *flags, str(node), SLOW=slow) for node in range(2)]
    for launcher in nodes:
        ranks_of(launcher, 1)
    for node in signalled:
        nodes[node].terminate()
    for launcher in nodes:
        assert launcher.communicate(timeout=120)[0].split() == ["SIGTERM", "saved"]
        assert launcher.returncode == 143


def test_the_grace_time_comes_from_the_environment():
    assert grace_seconds({}) == 300
    assert grace_seconds({"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "7"}) == 7
    for text in ("soon", "-1", "nan"):
        with pytest.raises(shardplan.InputError, match="number of seconds"):
            grace_seconds({"SHARDPLAN_GRACE": text})


def test_a_save_that_lost_a_rank_yields_to_that_ranks_end(tmp_path):
    error = shardplan.InputError("Cannot save: a rank was lost.")
    error.__cause__ = RuntimeError("Connection closed by peer")
    outcomes = Outcomes(tmp_path)
    outcomes.record(0, _failure(error, 0, is_users=True))
    assert outcomes.root_cause({0: 2, 1: -signal.SIGKILL}).status == 137


def test_ranks_get_expandable_segments_unless_the_user_has_set_the_allocator(monkeypatch):
    topology = Topology(1, 2, "static", "127.0.0.1:1")
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    assert _defaults(topology)["PYTORCH_ALLOC_CONF"] == "expandable_segments:True"
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:512")
    assert "PYTORCH_ALLOC_CONF" not in _defaults(topology)
