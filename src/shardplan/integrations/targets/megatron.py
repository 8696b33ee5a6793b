"""Megatron-LM's `pretrain_gpt.py`, whose flags describe the model too."""

import re
from itertools import product

from shardplan.errors import InputError
from shardplan.integrations.targets.job import READ_ARGUMENTS, Flags, Job, flag_lines
from shardplan.integrations.targets.reading import Imported, Table
from shardplan.plan.model import Architecture

_DEGREES = {
    "tp": "--tensor-model-parallel-size",
    "pp": "--pipeline-model-parallel-size",
    "cp": "--context-parallel-size",
    "ep": "--expert-model-parallel-size",
}
_SHAPES = {"layers": "--num-layers", "hidden": "--hidden-size", "heads": "--num-attention-heads"}
_LAYOUT = "--pipeline-model-parallel-layout"
_INSTANCES = "--num-distributed-optimizer-instances"
_CP_TYPES = {"gather": "p2p", "all-to-all": "a2a"}
_EP_OVERLAP = "--overlap-moe-expert-parallel-comm"
_FP8_RECIPES = {"fp8": ("hybrid", "tensorwise"), "mxfp8": ("e4m3", "mxfp8")}
_MOST_LAYOUT = 100_000
_MODEL_DETAILS = (
    "--kv-channels",
    "--vocab-size",
    "--normalization",
    "--norm-epsilon",
    "--swiglu",
    "--disable-bias-linear",
    "--add-qkv-bias",
    "--qk-layernorm",
    "--untie-embeddings-and-output-weights",
    "--position-embedding-type",
    "--max-position-embeddings",
    "--rotary-base",
    "--use-rope-scaling",
    "--rope-scaling-factor",
    "--attention-dropout",
    "--hidden-dropout",
    "--moe-router-pre-softmax",
)
"""The config's model is the one that is priced, and only its main sizes are compared."""


def model_flags(shapes: Architecture) -> Flags:
    """Configs do not agree on how to state biases, but only one choice gives the right size."""
    is_gated = shapes.activation == "silu"
    if shapes.unusual or not (is_gated or shapes.activation.startswith("gelu")):
        named = ", ".join(shapes.unusual) or f"activation {shapes.activation}"
        raise InputError(
            f"No Megatron flags are known for this model's {named}. Use another --target."
        )
    for biases, qk_norm in product(("none", "qkv", "all"), (False, True)):
        if _parameters(shapes, is_gated, biases, qk_norm) == shapes.parameters:
            break
    else:
        raise InputError(
            "Megatron's GPT model with this model's shapes would have other parameters than its "
            f"{shapes.parameters:,}, so it is not the same model. Use another --target."
        )
    has_experts = bool(shapes.experts)
    return {
        **{flag: getattr(shapes, field) for field, flag in _SHAPES.items()},
        "--ffn-hidden-size": shapes.mlp,
        "--kv-channels": shapes.head_size,
        "--group-query-attention": True,
        "--num-query-groups": shapes.key_heads,
        "--vocab-size": shapes.vocabulary,
        "--normalization": "RMSNorm" if shapes.rms_norm else "LayerNorm",
        "--norm-epsilon": shapes.norm_epsilon,
        "--swiglu": is_gated,
        "--disable-bias-linear": biases != "all",
        "--add-qkv-bias": biases == "qkv",
        "--qk-layernorm": qk_norm,
        "--untie-embeddings-and-output-weights": not shapes.tied,
        "--position-embedding-type": "rope" if shapes.rope_base else "learned_absolute",
        "--rotary-base": shapes.rope_base and int(shapes.rope_base),
        "--use-rope-scaling": bool(shapes.rope_scaling),
        "--rope-scaling-factor": shapes.rope_scaling,
        "--attention-dropout": shapes.attention_dropout,
        "--hidden-dropout": shapes.hidden_dropout,
        "--num-experts": shapes.experts or None,
        "--moe-router-topk": shapes.experts_per_token or None,
        "--moe-router-pre-softmax": has_experts and not shapes.renormalises_routing,
        "--moe-grouped-gemm": has_experts,
        "--moe-permute-fusion": has_experts,
        "--moe-token-dispatcher-type": has_experts and "alltoall",
    }


def _parameters(shapes: Architecture, is_gated: bool, biases: str, qk_norm: bool) -> int:
    hidden, queries = shapes.hidden, shapes.heads * shapes.head_size
    qkv, up = queries + 2 * shapes.key_heads * shapes.head_size, shapes.mlp * (1 + is_gated)
    norm = 1 if shapes.rms_norm else 2
    attention = hidden * (qkv + queries) + qkv * (biases != "none") + hidden * (biases == "all")
    mlp = hidden * (up + shapes.mlp) + (up + hidden) * (biases == "all")
    if shapes.experts:
        mlp = shapes.experts * (mlp + hidden)
    layer = attention + mlp + 2 * norm * (hidden + shapes.head_size * qk_norm)
    tables = shapes.vocabulary * (1 if shapes.tied else 2) + (
        0 if shapes.rope_base else shapes.positions
    )
    return shapes.layers * layer + hidden * (tables + norm)


def files(job: Job) -> dict[str, str]:
    config, recipe, shapes = job.plan.config, job.recipe, job.architecture
    is_sharded, blocks = recipe.dp_shard * recipe.cp > 1, job.trainer.settings.recompute_blocks
    flags: Flags = {
        **model_flags(shapes),
        "--max-position-embeddings": max(shapes.positions, config.batch.seq_len or 0),
        "--seq-length": config.batch.seq_len,
        "--global-batch-size": config.batch.global_size,
        "--micro-batch-size": job.micro_batch_size,
        "--bf16": job.is_bf16,
        **{flag: getattr(recipe, degree) for degree, flag in _DEGREES.items()},
        "--sequence-parallel": recipe.sequence_parallel,
        "--cp-comm-type": recipe.cp > 1 and _CP_TYPES[recipe.cp_attention],
        "--use-distributed-optimizer": is_sharded,
        _INSTANCES: is_sharded and recipe.dp_replicate > 1 and recipe.dp_replicate,
        "--overlap-grad-reduce": True,
        "--overlap-param-gather": is_sharded,
        "--cross-entropy-loss-fusion": True,
        "--tp-comm-overlap": recipe.tp_overlap,
        _EP_OVERLAP: recipe.ep_overlap,
    }
    if config.train.matmul:
        flags["--fp8-format"], flags["--fp8-recipe"] = _FP8_RECIPES[config.train.matmul]
    if recipe.deepep:
        flags["--moe-token-dispatcher-type"] = "flex"
        flags["--moe-flex-dispatcher-backend"] = job.dispatcher
        flags["--moe-router-dtype"] = "fp32"  # DeepEP takes the router's shares in no other.
    if recipe.ep > 1:
        # A recipe's experts take the ranks of tp where they can, and Megatron's do not by default.
        flags["--expert-tensor-parallel-size"] = recipe.tp if recipe.ep % recipe.tp else 1
    if recipe.stage_blocks:
        flags[_LAYOUT] = "E" + "|".join("t" * count for count in recipe.stage_blocks) + "L"
    if job.recompute == "full":
        flags["--recompute-granularity"] = "full"
        flags["--recompute-method"] = "block" if blocks else "uniform"
        flags["--recompute-num-layers"] = max(blocks) if blocks else 1
    elif shapes.experts:
        # The estimate counts on it, and it costs one pass over memory.
        flags |= {"--recompute-granularity": "selective", "--recompute-modules": "moe_act"}
    usage = "Usage: launch.sh pretrain_gpt.py [the flags for data, tokenizer and learning rate]"
    launch = job.torchrun('"$@" "${planned[@]}"')
    queues = "export CUDA_DEVICE_MAX_CONNECTIONS=1  # Megatron asks for it with tp or cp."
    if recipe.ep_overlap:
        queues = "export CUDA_DEVICE_MAX_CONNECTIONS=32  # Two micro-batches run side by side."
    script = job.script([usage], queues, READ_ARGUMENTS, launch)
    return {"launch.sh": script, "args.txt": flag_lines(flags)}


def read(flags: Table, found: Imported) -> None:
    found.keys["train.target"] = "megatron"
    for flag in (
        "--use-megatron-fsdp",
        "--use-torch-fsdp2",
        "--use-custom-fsdp",
        "--optimizer-cpu-offload",
        "--deepspeed",
    ):
        if flags.has(flag):
            raise flags.error(flag, "only the distributed optimizer on the device is modelled")
    width = "--moe-ffn-hidden-size" if flags.has("--moe-ffn-hidden-size") else "--ffn-hidden-size"
    others = {"mlp": width, "experts": "--num-experts", "experts_per_token": "--moe-router-topk"}
    if flags.present("--group-query-attention"):
        others["key_heads"] = "--num-query-groups"
    for field, flag in (_SHAPES | others).items():
        if size := flags.count(flag):
            found.shapes[field] = flag, size
    if [flag for flag in _MODEL_DETAILS if flags.present(flag)]:
        found.assumed.append("the model's vocabulary, norms, biases and dropout are the config's")
    degrees = {degree: flags.count(flag) or 1 for degree, flag in _DEGREES.items()}
    data_ranks = found.ranks_left(flags, **{key: n for key, n in degrees.items() if key != "ep"})
    replicas = data_ranks
    if flags.present("--use-distributed-optimizer"):
        replicas = flags.count(_INSTANCES) or 1
    if data_ranks % replicas:
        raise flags.error(_INSTANCES, f"{replicas} does not divide the {data_ranks} data ranks")
    blocks = _stage_blocks(flags, found, degrees["pp"]) if degrees["pp"] > 1 else None
    trades = flags.word("--cp-comm-type") == "a2a"
    found.set_recipe(
        **degrees,
        dp_replicate=replicas,
        dp_shard=data_ranks // replicas,
        zero_stage=1,
        sequence_parallel=flags.present("--sequence-parallel") and degrees["tp"] > 1,
        cp_attention=("all-to-all" if trades else "gather") if degrees["cp"] > 1 else None,
        virtual_stages=len(blocks) // degrees["pp"] if blocks else None,
        stage_blocks=blocks,
        **_read_overlap(flags, degrees),
    )
    flags.get("--cross-entropy-loss-fusion", "--moe-permute-fusion", "--moe-router-dtype")
    if flags.word("--fp8-format"):
        found.keys["train.matmul"] = "mxfp8" if flags.word("--fp8-recipe") == "mxfp8" else "fp8"
    overlaps = [flags.present(f"--overlap-{what}") for what in ("grad-reduce", "param-gather")]
    if data_ranks > 1 and not all(overlaps[: 1 + (replicas < data_ranks)]):
        found.assumed.append("--overlap-grad-reduce and --overlap-param-gather are priced as if on")
    found.set_precision(flags.present("--bf16"), flags.present("--fp16"))
    found.global_size = flags.count("--global-batch-size")
    found.micro_batch_size = flags.count("--micro-batch-size")
    if found.global_size is None:
        found.micro_batches = 1
    if length := flags.count("--seq-length"):
        found.keys["batch.seq_len"] = length
    _read_recomputation(flags, found)


def _read_overlap(flags: Table, degrees: dict[str, int]) -> dict[str, bool | None]:
    """A script may set these whatever its degrees, and then they do nothing."""
    flags.get("--moe-flex-dispatcher-backend", "--moe-enable-deepep")
    has_parts = degrees["tp"] > 1 and flags.present("--sequence-parallel")
    found = {
        "tp_overlap": flags.present("--tp-comm-overlap") and has_parts,
        "ep_overlap": flags.present(_EP_OVERLAP) and degrees["ep"] > 1,
        "deepep": flags.word("--moe-token-dispatcher-type") == "flex" and degrees["ep"] > 1,
    }
    return {option: is_on or None for option, is_on in found.items()}


def _read_recomputation(flags: Table, found: Imported) -> None:
    granularity = flags.word("--recompute-granularity")
    if flags.present("--checkpoint-activations"):
        granularity = "full"
    found.keys["search.recompute"] = "full" if granularity == "full" else "none"
    modules = flags.word("--recompute-modules") if granularity == "selective" else ""
    if (granularity == "selective" and modules != "moe_act") or flags.present(
        "--recompute-activations"
    ):
        found.assumed.append("selective recomputation saves nothing beside fused attention")
    if flags.has("--num-experts") and granularity != "full" and not modules:
        found.assumed.append("the experts' activation is priced as recomputed, as by moe_act")
    count = flags.count("--recompute-num-layers")
    if granularity == "full" and flags.word("--recompute-method") == "block":
        found.keys["search.recompute_blocks"] = count or 1
    elif count and count > 1:
        found.assumed.append("each layer is priced as recomputed by itself")


def _stage_blocks(flags: Table, found: Imported, stages: int) -> list[int]:
    if layout := flags.get(_LAYOUT):
        text = str(layout).replace("\\", "")
        while repeat := re.search(r"(?:\(([^()]*)\)|(\w))\*(\d{1,4})", text):
            text = text.replace(repeat[0], (repeat[1] or repeat[2] or "") * int(repeat[3]), 1)
            if len(text) > _MOST_LAYOUT:
                raise flags.error(_LAYOUT, f"it stands for over {_MOST_LAYOUT:,} layers")
        return [part.count("t") for part in text.split("|")]
    ends = [flags.count(f"--decoder-{end}-pipeline-num-layers") for end in ("first", "last")]
    counted = [
        flags.present(f"--account-for-{end}-in-pipeline-split") for end in ("embedding", "loss")
    ]
    layers = found.layers() + sum(counted)
    virtual = flags.count("--num-virtual-stages-per-pipeline-rank") or 1
    if each := flags.count("--num-layers-per-virtual-pipeline-stage"):
        virtual = max(layers // stages // each, 1)
    others = stages - sum(end is not None for end in ends)
    middle = (layers - sum(filter(None, ends))) // max(others, 1)
    one_round = [ends[0] or middle, *[middle] * (stages - 2), ends[1] or middle]
    if sum(one_round) != layers or any(count % virtual for count in one_round):
        raise flags.error(_DEGREES["pp"], f"{layers} layers do not divide evenly among its stages")
    blocks = [count // virtual for count in one_round] * virtual
    blocks[0] -= counted[0]
    blocks[-1] -= counted[1]
    return blocks
