"""Do the trainer examples follow their stock versions, on pretrained GPT-2 and real text?

Each job runs once as the stock script in one process. Then it runs on two ranks, as a relay: each
third of the steps is under another plan, resumes from the last one's checkpoint, and evaluates.

    python benchmarks/trainers.py [trainer trainer-lora sft sft-lora dpo dpo-lora lightning]
"""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
JOBS = ("trainer", "trainer-lora", "sft", "sft-lora", "dpo", "dpo-lora", "lightning")
RECIPES = {
    "data": ["recipe.dp_shard=2"],
    "pipeline": ["recipe.pp=2", "batch.micro_batches=2"],
    "tensor": ["recipe.tp=2"],
}
STEPS_UNDER_A_PLAN, ROWS, TOLERANCE = 7, 8, 1e-3
COMPARED = ("loss", "grad_norm", "eval_loss")
# On a CPU, the rounding of torch's fp32 cross-entropy over GPT-2's vocabulary alone moves the stock
# Trainer's full fine-tune by more than the tolerance. So that one reference computes it in float64.
EXACT_LOSS = """
import torch.nn.functional as F

in_fp32 = F.cross_entropy
F.cross_entropy = lambda logits, *args, **kwargs: in_fp32(logits.double(), *args, **kwargs).float()
"""


def run(*command):
    quiet = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(EXAMPLES), "HF_HUB_DISABLE_TELEMETRY": "1"}
    arguments = [sys.executable, *map(str, command)]
    done = subprocess.run(arguments, env=os.environ | quiet, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stderr[-6000:]}")


def without_dropout(folder):
    """Dropout draws other numbers under each plan, so runs with it cannot be compared."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, off = "openai-community/gpt2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    AutoModelForCausalLM.from_pretrained(name, **off).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def stock_version(script, folder, preamble):
    text = preamble + script.read_text().replace("import shardplan\n", "")
    text = re.sub(r"shardplan\.trainer\((.*?)\)", r"\1", text)
    (folder / "stock.py").write_text(text.replace("shardplan.LightningStrategy()", '"ddp"'))
    return folder / "stock.py"


def plan(job, model, settings, path):
    from shardplan.cli.main import main

    config = EXAMPLES / ("gpt2-lora.toml" if job.endswith("lora") else "gpt2.toml")
    options = [word for each in (f"model.hf={model}", *settings) for word in ("--set", each)]
    if main(["plan", str(config), "-o", str(path), *options]):
        sys.exit("Planning failed.")
    return path


def flags(job, ranks, output, first, last):
    """For the thirds of the run from `first` up to `last`."""
    if job == "lightning":
        resume = ["--resume", max(output.rglob("*.ckpt"))] if first else []
        return ["--batch-size", ROWS // ranks, "--epochs", last, "--output", output, *resume]
    rows = ROWS // ranks // (2 if job.startswith("dpo") else 1)
    options = {
        "output_dir": output,
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "max_steps": last * STEPS_UNDER_A_PLAN,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": STEPS_UNDER_A_PLAN,
        "save_steps": STEPS_UNDER_A_PLAN * (last - first),
    }
    if first:
        options["resume_from_checkpoint"] = output / f"checkpoint-{first * STEPS_UNDER_A_PLAN}"
    words = [word for name, value in options.items() for word in (f"--{name}", value)]
    return [*words, "--use_cpu", *(["--lora"] if job.endswith("lora") else [])]


def logged(job, output):
    if job == "lightning":
        tables = [path.read_text().splitlines() for path in output.rglob("metrics.csv")]
        entries = [row for table in tables for row in csv.DictReader(table)]
    else:
        state = output / f"checkpoint-{len(RECIPES) * STEPS_UNDER_A_PLAN}/trainer_state.json"
        entries = json.loads(state.read_text())["log_history"]
    return {(k, int(e["step"])): float(e[k]) for e in entries for k in COMPARED if e.get(k)}


def worst_errors(job, model, folder):
    script = EXAMPLES / f"with_{job.removesuffix('-lora')}.py"
    stock, sharded = folder / "stock", folder / "sharded"
    reference = stock_version(script, folder, EXACT_LOSS if job == "trainer" else "")
    run(reference, "--model", model, *flags(job, 1, stock, 0, len(RECIPES)))
    for third, settings in enumerate(RECIPES.values()):
        if job == "dpo":
            frozen = plan(job, model, [*settings, "train.forward_only=true"], folder / "ref.json")
            settings = [*settings, f'cluster.shared_with=["{frozen}"]']
        path = plan(job, model, settings, folder / "plan.json")
        launch = ["-m", "shardplan.cli.main", "apply", path, "--", script, "--model", model]
        run(*launch, *flags(job, 2, sharded, third, third + 1))
    found, worst = logged(job, sharded), {}
    for (name, step), expected in logged(job, stock).items():
        worst[name] = max(worst.get(name, 0), abs(found[name, step] / expected - 1))
    return worst


def main():
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        model = without_dropout(Path(scratch) / "gpt2")
        for job in sys.argv[1:] or JOBS:
            folder = Path(scratch) / job
            folder.mkdir()
            worst = worst_errors(job, model, folder)
            errors = ", ".join(f"{name} {error:.1e}" for name, error in worst.items())
            print(f"{job}: worst relative error in {errors}", flush=True)
            passed &= max(worst.values()) < TOLERANCE
            shutil.rmtree(folder)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
