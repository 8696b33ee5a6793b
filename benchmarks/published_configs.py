"""Each published run as a shardplan config. See docs/measurements.md."""

import csv
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardplan.config import Config

RUNS = Path(__file__).parent / "data" / "runs.csv"
Run = dict[str, str]

_H100_96GB = {"device": "h100-sxm", "memory": "95 GiB", "memory_bandwidth": "2400 GB/s"}
_DEVICES = {"H100-96GB-HBM2e": _H100_96GB, "H100-96GB-HBM2e-500W": _H100_96GB}
_POLICIES = {"none": "none", "selective_op": "selective", "full": "full"}
# Megatron-LM's padded GPT-2 vocabulary, for the rows that give none.
_GPT_VOCABULARY = 51200


def read_runs() -> list[Run]:
    with RUNS.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def has_known_speed(run: Run) -> bool:
    """The 96 GB H100 is a special part, whose peak rate even its users do not know."""
    return run["gpu"] not in _DEVICES


def config_of(run: Run) -> Config:
    degrees = {name: int(run[name]) for name in ("dp_replicate", "dp_shard", "tp", "cp", "pp")}
    rows_at_once = int(run["micro_batch"]) * degrees["dp_replicate"] * degrees["dp_shard"]
    per_node = int(run["gpus_per_node"] or 8)
    cluster = {
        **_DEVICES.get(run["gpu"], {"device": run["gpu"]}),
        "nodes": int(run["gpus"]) // per_node,
        "devices_per_node": per_node,
    }
    if gigabits := run["inter_node_gbps_per_node"]:
        cluster["inter_node_bandwidth"] = f"{gigabits} Gbit/s"
    return Config.model_validate(
        {
            "model": _llama(run) if run["family"] == "llama" else _gpt(run),
            "batch": {
                "global_size": int(run["global_batch"]),
                "seq_len": int(run["seq_len"]),
                "micro_batches": int(run["global_batch"]) // rows_at_once,
            },
            "train": {"compile": run["compiled"] == "yes"},
            "cluster": cluster,
            "search": {"recompute": _POLICIES[run["recompute"]], "offload": False},
            "recipe": {
                **degrees,
                "sequence_parallel": run["sequence_parallel"] == "yes",
                "zero_stage": max(int(run["zero_stage"]), 1),
                "virtual_stages": int(run["virtual_stages"] or 1),
            },
        }
    )


def _llama(run: Run) -> dict[str, Any]:
    args = {
        "num_hidden_layers": int(run["layers"]),
        "hidden_size": int(run["hidden"]),
        "intermediate_size": int(run["ffn_hidden"]),
        "num_attention_heads": int(run["heads"]),
        "num_key_value_heads": int(run["kv_heads"]),
        "vocab_size": int(run["vocab"]),
        "tie_word_embeddings": run["tied_embeddings"] == "yes",
        "max_position_embeddings": int(run["seq_len"]),
    }
    return {"hf_type": "llama", "args": args}


def _gpt(run: Run) -> dict[str, Any]:
    """MPT, as it was benchmarked, and Megatron's GPT both have GPT-2's shape."""
    dropout = 0.0 if run["family"] == "mpt" else 0.1
    args = {
        "n_layer": int(run["layers"]),
        "n_embd": int(run["hidden"]),
        "n_inner": int(run["ffn_hidden"]),
        "n_head": int(run["heads"]),
        "vocab_size": int(run["vocab"] or _GPT_VOCABULARY),
        "n_positions": int(run["seq_len"]),
        "activation_function": "gelu",
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout),
    }
    return {"hf_type": "gpt2", "args": args, "transform": "published_configs:with_16_bit_norms"}


def with_16_bit_norms(model: nn.Module) -> nn.Module:
    """Neither MPT nor Megatron lets autocast widen its layer norms to fp32."""
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.forward = torch.autocast("cpu", enabled=False)(module.forward)
    return model
