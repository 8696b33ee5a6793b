"""How much does a rank's memory grow while it loads a 1.1B-parameter Llama from safetensors?

The bound is 1.3 times its shards, plus the largest tensor. Linux only; needs 7 GB of memory.

    python benchmarks/load_memory.py
"""

import multiprocessing
import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import shardplan
from shardplan.cli.main import main as command
from shardplan.config import load_config
from shardplan.models import ModelSource

RANKS = 4
CONFIG = f"""
[model]
hf_type = "llama"
[model.args]
hidden_size = 2048
intermediate_size = 5632
num_hidden_layers = 22
num_attention_heads = 32
num_key_value_heads = 4
vocab_size = 32000
[batch]
global_size = 4
seq_len = 32
[train]
precision = "fp32"
[cluster]
device = "cpu"
devices_per_node = {RANKS}
memory_limit = "64 GiB"
[recipe]
dp_shard = 2
tp = 2
"""


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def value_of(name):
    return float(sum(name.encode()) % 100)


def build(folder):
    return ModelSource(load_config(folder / "config.toml", []).config, folder).build_meta()


def load(rank, folder):
    model = build(folder)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's high-water mark.
    before = resident("VmRSS")
    shardplan.apply(model, folder / "plan.json", weights=folder)
    growth = resident("VmHWM") - before
    shards = {name: parameter.to_local() for name, parameter in model.named_parameters()}
    assert all((shard == value_of(name)).all() for name, shard in shards.items())
    own = sum(shard.nbytes for shard in shards.values())
    largest = max(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    bound = 1.3 * own + largest
    print(
        f"rank {rank}: grew {growth / 2**20:.0f} MiB; shards {own / 2**20:.0f} MiB, largest tensor "
        f"{largest / 2**20:.0f} MiB, bound {bound / 2**20:.0f} MiB",
        flush=True,
    )
    dist.barrier()
    sys.exit(growth > bound)


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "config.toml").write_text(CONFIG)
        if command(["plan", str(folder / "config.toml"), "-o", str(folder / "plan.json")]):
            sys.exit("Planning failed.")
        model = build(folder)
        print(f"{sum(p.numel() for p in model.parameters()):,} parameters", flush=True)
        save_file(
            {
                name: torch.full(parameter.shape, value_of(name), dtype=torch.bfloat16)
                for name, parameter in model.named_parameters()
            },
            folder / "model.safetensors",
        )
        # Fresh processes, so that no rank reuses memory that this one has freed.
        context = multiprocessing.get_context("spawn")
        ranks = [context.Process(target=load, args=(rank, folder)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
