"""The Trainer with FSDP2 or DDP, launched by Accelerate."""

import re

import yaml

from shardplan.integrations.targets import trainer_arguments
from shardplan.integrations.targets.job import Job, json_text
from shardplan.integrations.targets.reading import Imported, Table

_SYNC_EACH = "accelerator_config.gradient_accumulation_kwargs.sync_each_batch"
_STRATEGY = re.compile(r"^([1-5]|true|false|auto_wrap|)$|(full|no|hybrid)_shard|shard_grad_op")
_DEGREE = "parallelism_config.parallelism_config_{}_size"


def files(job: Job) -> dict[str, str]:
    cluster, recipe = job.plan.config.cluster, job.recipe
    arguments = trainer_arguments.arguments(job)
    launcher: dict[str, object] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_CPU" if cluster.is_cpu else "MULTI_GPU",
        "mixed_precision": "bf16" if job.is_bf16 else "no",
        "num_machines": cluster.nodes,
        "num_processes": cluster.devices,
        "rdzv_backend": "static",
        "use_cpu": False,
    }
    if cluster.devices == 1:
        launcher["distributed_type"] = "NO"
    if recipe.dp_shard > 1:
        fsdp = {
            "version": 2,
            "reshard_after_forward": recipe.zero_stage == 3,
            "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "state_dict_type": "SHARDED_STATE_DICT",
        }
        launcher["distributed_type"] = "FSDP"
        launcher["fsdp_config"] = {f"fsdp_{key}": value for key, value in fsdp.items()}
        # Left to itself, the Trainer has FSDP keep whole gradients until the last micro-batch.
        accumulation = {"sync_each_batch": not recipe.defer_reduction}
        arguments |= {"fsdp": True, "fsdp_config": fsdp}
        arguments["accelerator_config"] = {"gradient_accumulation_kwargs": accumulation}
    if recipe.dp_shard > 1 and recipe.dp_replicate > 1:
        launcher["parallelism_config"] = {
            "parallelism_config_dp_replicate_size": recipe.dp_replicate,
            "parallelism_config_dp_shard_size": recipe.dp_shard,
        }
    meeting = job.rendezvous("--machine_rank", "--main_process_ip", "--main_process_port")
    launch = f'exec accelerate launch --config_file "$here/accelerate.yaml" {meeting} \\\n    "$@"'
    return {
        "launch.sh": job.script(trainer_arguments.USAGE, trainer_arguments.EXPORT, launch),
        "accelerate.yaml": yaml.safe_dump(launcher, sort_keys=False),
        trainer_arguments.FILE: json_text(arguments),
    }


def read(launcher: Table, arguments: Table, found: Imported) -> None:
    found.keys["train.target"] = "transformers"
    for degree in ("tp", "cp", "sp"):
        if (launcher.count(key := _DEGREE.format(degree)) or 1) > 1:
            raise launcher.error(key, "the transformers target has data parallelism only")
    kind = launcher.word("distributed_type")
    if kind not in ("", "false", "no", "fsdp", "multi_gpu", "multi_cpu"):
        raise launcher.error("distributed_type", f"{kind.upper()} is not modelled")
    read_launcher(launcher, arguments, found)
    recomputes = None
    legacy = arguments.word("fsdp")
    if kind == "fsdp" or legacy not in ("", "false", "[]"):
        recomputes = _read_fsdp(launcher, arguments, found, legacy)
    else:
        found.set_recipe(dp_replicate=found.devices)
    trainer_arguments.read_arguments(arguments, found, recomputes)


def read_launcher(
    launcher: Table, arguments: Table, found: Imported, bf16: bool | None = None
) -> None:
    """What an Accelerate file says whatever its `distributed_type`."""
    processes = launcher.count("num_processes")
    if processes and processes != found.devices:
        found.assumed.append(
            f"it has num_processes = {processes}, and is priced on the cluster's {found.devices}"
        )
    launcher.get("num_machines", "compute_environment", "rdzv_backend", "use_cpu")
    mixed, stated = launcher.word("mixed_precision"), arguments.switch("bf16")
    if mixed == "fp8":
        found.assumed.append("fp8 is priced as bf16")
    if bf16 is None:
        # A launcher without mixed precision leaves the choice to the script.
        bf16 = mixed in ("bf16", "fp8") or stated
    found.set_precision(bf16, mixed == "fp16" or arguments.switch("fp16"))


def _read_fsdp(launcher: Table, arguments: Table, found: Imported, legacy: str) -> bool:
    """Returns whether FSDP itself recomputes the blocks."""

    def setting(*names: str) -> str:
        theirs = launcher.word(*(f"fsdp_config.fsdp_{name}" for name in names))
        own = (f"fsdp_config.{prefix}{name}" for name in names for prefix in ("", "fsdp_"))
        return arguments.word(*own) or theirs

    if setting("offload_params", "cpu_offload") == "true" or "offload" in legacy:
        raise launcher.error("fsdp_offload_params", "offloaded parameters are not modelled")
    if setting("version") != "2" and launcher.has("distributed_type"):
        found.assumed.append("FSDP1 is priced as FSDP2")
    if setting("auto_wrap_policy") in ("no_wrap", "size_based_wrap"):
        found.assumed.append("each block is priced as one FSDP unit, whatever the wrap policy")
    setting("state_dict_type")
    strategy = setting("reshard_after_forward", "sharding_strategy") or legacy
    if not _STRATEGY.search(strategy):
        raise launcher.error("fsdp_sharding_strategy", f"{strategy.upper()} is not one of FSDP's")
    replicas = launcher.count(_DEGREE.format("dp_replicate")) or 1
    if "hybrid" in strategy or strategy in ("4", "5"):
        replicas = found.config.cluster.nodes
    if "no_shard" in strategy or strategy == "3":
        replicas = found.devices
    shards = found.ranks_left(launcher, dp_replicate=replicas)
    if (stated := launcher.count(_DEGREE.format("dp_shard"))) and stated != shards:
        problem = f"{stated} does not match the {shards} that the cluster's devices leave"
        raise launcher.error(_DEGREE.format("dp_shard"), problem)
    keeps = strategy in ("false", "2", "5") or "shard_grad_op" in strategy or "zero2" in strategy
    defers = not arguments.switch(_SYNC_EACH)
    if defers and not arguments.has(_SYNC_EACH):
        found.assumed.append(
            "sync_each_batch is off, so whole gradients wait for the last micro-batch"
        )
    found.set_recipe(
        dp_replicate=replicas, dp_shard=shards, zero_stage=2 if keeps else 3, defer_reduction=defers
    )
    return setting("activation_checkpointing") == "true"
