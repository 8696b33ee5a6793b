"""Does `examples/finetune.py` follow the one-process run under a plan for two H100s?

It runs as users start it, with `shardplan apply`, on the emulated CUDA device.

    python benchmarks/finetune_cuda.py [--steps 20] [--precision fp32]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import emulated_cuda
from finetune_resume import EXAMPLES, plan, train

# The one-process run is in fp32, and bf16 rounds to 2**-8.
TOLERANCES = {"fp32": 1e-4, "bf16-mixed": 2e-2}


def losses_on_gpus(plan_path, arguments):
    command = [Path(sys.executable).with_name("shardplan"), "apply", plan_path, "--"]
    done = subprocess.run(
        [*command, EXAMPLES / "finetune.py", *map(str, arguments)],
        env=emulated_cuda.environment(),
        capture_output=True,
        text=True,
    )
    print(done.stdout, done.stderr)
    if done.returncode or "running on CPU" in done.stderr:
        sys.exit("finetune.py did not train on the device.")
    steps = [line.split() for line in done.stdout.splitlines() if line.startswith("step ")]
    return {int(words[1]): float(words[3]) for words in steps}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--precision", choices=TOLERANCES, default="fp32")
    args = parser.parse_args()
    overrides = ["cluster.device=h100", "cluster.devices_per_node=2"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        path = plan(folder / "plan.json", [*overrides, f"train.precision={args.precision}"])
        common = ["--steps", args.steps, "--save-every", args.steps, "--checkpoint"]
        sharded = losses_on_gpus(path, [*common, folder / "sharded"])
        alone = train("finetune_ddp.py", 1, [*common, folder / "alone.pt"])
    worst = max(abs(sharded[step] / loss - 1) for step, loss in alone.items())
    print(f"{len(alone)} steps in {args.precision}: worst relative error {worst:.1e}")
    sys.exit(worst >= TOLERANCES[args.precision])


if __name__ == "__main__":
    main()
