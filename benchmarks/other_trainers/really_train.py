"""Do emitted settings train under FSDP2 and DeepSpeed, and is their peak the estimated one?

python benchmarks/other_trainers/really_train.py [CASE ...]
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from shardplan.api.planning import make_plan
from shardplan.cli.main import main
from shardplan.config import load_config
from shardplan.plan.model import Source

TRAIN = Path(__file__).with_name("train.py")
JOB = [
    "model.hf_type=llama",
    "model.args={hidden_size=256,intermediate_size=768,num_hidden_layers=6,"
    "num_attention_heads=8,vocab_size=2048}",
    "batch={global_size=8,seq_len=128,micro_batches=2}",
    "cluster={device='cpu',devices_per_node=2}",
    "recipe.dp_shard=2",
    "search.recompute=none",
]
BF16, FULL = "train.precision=bf16-mixed", "search.recompute=full"
CASES = {
    "fsdp": ["train.target=transformers"],
    "fsdp-no-reshard": ["train.target=transformers", "recipe.zero_stage=2"],
    "fsdp-bf16-full": ["train.target=transformers", BF16, FULL],
    "zero-1": ["train.target=deepspeed", "recipe.zero_stage=1"],
    "zero-2": ["train.target=deepspeed", "recipe.zero_stage=2"],
    "zero-3": ["train.target=deepspeed"],
    "zero-1-bf16-full": ["train.target=deepspeed", "recipe.zero_stage=1", BF16, FULL],
    "zero-2-bf16-full": ["train.target=deepspeed", "recipe.zero_stage=2", BF16, FULL],
    "zero-3-bf16-full": ["train.target=deepspeed", BF16, FULL],
}


def run(command, folder, **variables):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PATH": path, **variables}
    done = subprocess.run(
        [*command, TRAIN, folder], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{folder.name} failed:\n{done.stderr[-5000:]}")
    return [json.loads(file.read_text()) for file in sorted(folder.glob("result*.json"))]


def one_process_losses(plan_file, folder):
    folder.mkdir()
    shutil.copy(plan_file, folder)
    arguments = {"per_device_train_batch_size": 8, "use_cpu": True}
    (folder / "training_arguments.json").write_text(json.dumps(arguments))
    return run([sys.executable], folder)[0]["losses"]


def compare(scratch, names):
    expected, passed = None, True
    print("| case | sharded | loss error | estimated MiB | measured MiB | ratio |")
    print("|---|---|--:|--:|--:|--:|")
    for name in names:
        folder = scratch / name
        plan = make_plan(load_config(None, JOB + CASES[name]), Source(config="./"), lambda _: None)
        plan.save(folder / "plan.json")
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
            main(["emit", str(folder / "plan.json"), "-o", str(folder)])
        expected = expected or one_process_losses(folder / "plan.json", scratch / "alone")
        variables = {"DS_ACCELERATOR": "cpu"} if name.startswith("zero") else {}
        results = run([folder / "launch.sh"], folder, **variables)
        error = max(abs(a / b - 1) for a, b in zip(results[0]["losses"], expected, strict=True))
        estimated, peak = plan.estimate.peak_memory_bytes, max(each["peak"] for each in results)
        sharded = len(results) == 2 and all(each["sharded"] for each in results)
        figures = (
            f"{error:.0e} | {estimated / 2**20:.1f} | {peak / 2**20:.1f} | {estimated / peak:.2f}"
        )
        print(f"| {name} | {'yes' if sharded else 'NO'} | {figures} |", flush=True)
        passed &= sharded and error < (1e-2 if BF16 in CASES[name] else 1e-4)
        passed &= abs(peak / estimated - 1) <= 0.1
    return passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if compare(Path(scratch), sys.argv[1:] or CASES) else 1)
