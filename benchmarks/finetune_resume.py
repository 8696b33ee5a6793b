"""Does `examples/finetune.py` follow the one-process run, through a kill and another plan?

It starts on 4 ranks, is killed just after its first checkpoint, and resumes on 2. Its export then
generates text beside the one-process model.

    python benchmarks/finetune_resume.py [--steps 50]
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
MODEL = "openai-community/gpt2"
PROMPTS = ("A class definition", "The statement", "When an exception is raised")
FIRST_PLAN = ("recipe.dp_shard=2", "recipe.tp=2", "recipe.zero_stage=1")
SECOND_PLAN = ("cluster.devices_per_node=2", "recipe.tp=2", "batch.micro_batches=1")


def plan(path, overrides):
    from shardplan.cli.main import main

    settings = [word for override in overrides for word in ("--set", override)]
    if main(["plan", str(EXAMPLES / "finetune.toml"), "-o", str(path), *settings]):
        sys.exit("Planning failed.")
    return path


def train(script, ranks, arguments, plan_path="", kill_after=None):
    """Each step's loss. The ranks are started here, so that all can be killed at once."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"SHARDPLAN_PLAN": str(plan_path), "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, EXAMPLES / script, *map(str, arguments)],
            env={**os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdout=subprocess.PIPE if rank == 0 else None,
            text=True,
        )
        for rank in range(ranks)
    ]
    losses = {}
    try:
        for line in processes[0].stdout:
            print(f"{script} on {ranks}: {line}", end="", flush=True)
            if line.startswith("step "):
                losses[int(line.split()[1])] = float(line.split()[3])
            if kill_after in losses:
                return losses
        if any(process.wait() for process in processes):
            sys.exit(f"{script} failed.")
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return losses


def compare_texts(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import shardplan

    shardplan.export(folder / "sharded", folder / "export")
    exported = AutoModelForCausalLM.from_pretrained(folder / "export")
    alone = AutoModelForCausalLM.from_pretrained(MODEL)
    weights = torch.load(folder / "alone.pt", mmap=True)[0]
    alone.load_state_dict({name.removeprefix("module."): w for name, w in weights.items()})
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    all_same = True
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        found, expected = (
            tokenizer.decode(model.generate(**inputs, max_new_tokens=20, do_sample=False)[0])
            for model in (exported, alone)
        )
        all_same &= found == expected
        print(f"same: {found!r}" if found == expected else f"DIFFERS: {found!r}, {expected!r}")
    return all_same


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        plans = plan(folder / "four.json", FIRST_PLAN), plan(folder / "two.json", SECOND_PLAN)
        common = ["--steps", steps, "--save-every", steps // 2, "--checkpoint"]
        sharded = [*common, folder / "sharded"]
        before = train("finetune.py", 4, sharded, plans[0], kill_after=steps // 2 + 1)
        after = train("finetune.py", 2, sharded, plans[1])
        alone = train("finetune_ddp.py", 1, [*common, folder / "alone.pt"])
        worst = 0.0
        for name, losses in (("4 ranks", before), ("resumed on 2", after)):
            error = max(abs(loss / alone[step] - 1) for step, loss in losses.items())
            print(f"{name}, steps {min(losses)} to {max(losses)}: worst relative error {error:.1e}")
            worst = max(worst, error)
        sys.exit(0 if compare_texts(folder) and worst < 1e-4 else 1)


if __name__ == "__main__":
    main()
