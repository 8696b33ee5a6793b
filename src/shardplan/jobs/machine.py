"""Whether this machine can run a plan's ranks, judged before any is started."""

import math
import os
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

from shardplan.config.devices import GIB, preset_name
from shardplan.config.units import format_bytes
from shardplan.errors import InputError
from shardplan.plan import Plan
from shardplan.plan.names import family

Work = Literal["script", "train", "verify"]

LARGEST_WHOLE_MODEL = 4 * GIB
"""The built-in loop builds a model with more fp32 bytes than this shard by shard."""

_PROCESS_BYTES = GIB // 2
_RANKS_PER_CORE, _FEWEST_RANKS = 2, 8
_ALLOCATOR_VARIABLES = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"
_CORE_FLOPS = 3e10
_LONGEST_STEP_S = 1200
_SAME_MEMORY = 0.97
"""Drivers and ECC settings report one model of GPU a little differently."""


@dataclass(frozen=True)
class Machine:
    cores: int
    memory: int
    gpus: tuple[int, ...] = ()
    """Each GPU's memory."""


def this_machine() -> Machine:
    import torch

    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    container = Path("/sys/fs/cgroup/memory.max")
    if container.is_file() and (limit := container.read_text().strip()).isdecimal():
        memory = min(memory, int(limit))
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = tuple(torch.cuda.get_device_properties(i).total_memory for i in range(count))
    return Machine(cores, memory, gpus)


def allocator_settings() -> dict[str, str]:
    """Variables for a rank. Plans fill the memory, and leave little room for fragmenting it."""
    if any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        return {}
    return {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}


def check_fit(plan: Plan, path: Path, ranks: int, work: Work, machine: Machine) -> str | None:
    """Refuse to start `ranks` ranks that would not fit. Returns a notice, if one is due."""
    cluster = plan.config.cluster
    on_gpus = bool(machine.gpus) and not cluster.is_cpu
    if on_gpus and ranks > len(machine.gpus):
        _refuse(plan, path, work, f"it needs {ranks} GPUs here, and there are {len(machine.gpus)}")
    if on_gpus:
        _check_gpus(plan, path, machine.gpus[:ranks], work)
        return None
    if problem := _problem_on_cpus(plan, ranks, work, machine):
        _refuse(plan, path, work, problem)
    if cluster.is_cpu:
        return None
    return (
        f"The plan is for {cluster.devices} x {cluster.device}, and this machine has no GPU: "
        "running on CPU ranks over gloo. Time and memory will differ from the estimate."
    )


def check_one_rank(plan: Plan, path: Path, machine: Machine) -> list[str]:
    """Refuse to run a rank of the plan that this machine has no room for. Returns notes."""
    cluster, estimate = plan.config.cluster, plan.estimate
    peak, on_host = estimate.peak_memory_bytes, _PROCESS_BYTES + estimate.host_memory_bytes
    if cluster.is_cpu:
        on_host = _PROCESS_BYTES + peak  # Its offload goes to a file.
    if not cluster.is_cpu and not machine.gpus:
        missing = f"a GPU with over {format_bytes(peak)}, and torch finds no GPU here"
    elif not cluster.is_cpu and machine.gpus[0] < peak:
        found = format_bytes(machine.gpus[0])
        missing = f"a GPU with over {format_bytes(peak)}, and GPU 0 has {found}"
    elif on_host > machine.memory:
        found = format_bytes(machine.memory)
        missing = f"{format_bytes(on_host)} of host memory, and there is {found}"
    else:
        return [] if cluster.is_cpu else _notes_on_gpu(cluster.device)
    raise InputError(
        f"One rank of this plan for {cluster.device} needs {missing}.\n"
        f"`shardplan apply {path} --dry-run` runs it on fake tensors on any machine."
    )


def _notes_on_gpu(planned: str) -> list[str]:
    import torch

    name = torch.cuda.get_device_name(0)
    with suppress(ValueError):
        if preset_name(name) == planned:
            return []
    return [f"The estimate is for {planned}, and this GPU is {name}, so times will differ."]


def _check_gpus(plan: Plan, path: Path, gpus: tuple[int, ...], work: Work) -> None:
    cluster, smallest = plan.config.cluster, min(gpus)
    if smallest < _SAME_MEMORY * cluster.memory:
        raise InputError(
            f"The plan is for devices of {format_bytes(cluster.memory)} ({cluster.device}), but "
            f"GPU {gpus.index(smallest)} has {format_bytes(smallest)}. Plan again with this GPU's "
            f"cluster.device, or with --set cluster.memory={smallest // 2**20}MiB."
        )
    needed = plan.estimate.peak_memory_bytes + _reference_bytes(plan)
    if work == "verify" and needed > smallest:
        _refuse(plan, path, work, f"the unsharded step needs about {format_bytes(needed)} on a GPU")


def _problem_on_cpus(plan: Plan, ranks: int, work: Work, machine: Machine) -> str | None:
    cluster = plan.config.cluster
    most_ranks = max(_RANKS_PER_CORE * machine.cores, _FEWEST_RANKS)
    if ranks > most_ranks:
        return f"it needs {ranks} ranks here, and {machine.cores} cores can run {most_ranks}"
    # To verify, each rank also gathers whole results, and compares them in fp64.
    whole = work == "train" and weight_bytes(plan) <= LARGEST_WHOLE_MODEL
    copies = 6 if work == "verify" else int(whole)
    each = _PROCESS_BYTES + plan.estimate.peak_memory_bytes + copies * weight_bytes(plan)
    needed = ranks * each + (_reference_bytes(plan) if work == "verify" else 0)
    if needed > machine.memory:
        return (
            f"it needs about {format_bytes(needed)} of memory, and there is "
            f"{format_bytes(machine.memory)}"
        )
    seconds = plan.estimate.flops * ranks / cluster.devices / (machine.cores * _CORE_FLOPS)
    if seconds > _LONGEST_STEP_S and (work == "verify" or not cluster.is_cpu):
        return f"one step would take about {seconds / 3600:.1f} hours on {machine.cores} cores"
    return None


def weight_bytes(plan: Plan) -> int:
    """Of the whole model in fp32."""
    repeats = {family(name): cost.repeats for name, cost in plan.estimate.modules.items()}
    sizes = {family(name): math.prod(entry.shape) for name, entry in plan.parameters.items()}
    return 4 * sum(size * repeats.get(name.rpartition(".")[0], 1) for name, size in sizes.items())


def _reference_bytes(plan: Plan) -> int:
    """Roughly, the unsharded fp32 step on the whole batch."""
    memory = plan.estimate.memory
    pieces = plan.config.cluster.devices * plan.micro_batches
    widening = 1 if plan.config.train.precision == "fp32" else 2
    kept = memory.activations + plan.estimate.host_memory_bytes
    return 4 * weight_bytes(plan) + widening * pieces * kept


def _refuse(plan: Plan, path: Path, work: Work, problem: str) -> NoReturn:
    file = plan.source.config_file(path)
    as_flags = [word for override in plan.source.overrides for word in ("--set", override)]
    config = os.path.relpath(file) if file else shlex.join(as_flags)
    flags = " ".join(f"--set {setting}" for setting in _smaller_settings(plan))
    lines = [
        f"The plan is too large for this machine: {problem}.",
        "Plan a smaller version of the same model, and use that:",
        f"  shardplan plan {config} -o small.json {flags}",
        f"`shardplan apply {path} --dry-run` runs one rank of the full plan on any machine.",
    ]
    if plan.config.cluster.nodes > 1 and work != "verify":
        lines.append("On the cluster, run this on each node with --node-rank and --master-addr.")
    raise InputError("\n".join(lines))


def _smaller_settings(plan: Plan) -> list[str]:
    config = plan.config
    settings = ["cluster.device=cpu", "cluster.nodes=1", "cluster.devices_per_node=2"]
    settings += ["train.precision=fp32", "batch.global_size=4"]
    if (config.batch.seq_len or 0) > 64:
        settings.append("batch.seq_len=64")
    # An empty value removes a key.
    fixed = {
        "batch.micro_batches": config.batch.micro_batches,
        "search.mesh": config.search.mesh,
        "search.pin": config.search.pin,
        "search.pipeline_stages": config.search.pipeline_stages not in (1, 2),
        "recipe": config.recipe,
    }
    settings += [f"{key}=" for key, value in fixed.items() if value]
    if not config.model.factory and weight_bytes(plan) > GIB // 4:
        depth = next((key for key in ("n_layer", "num_layers") if key in config.model.args), None)
        settings.append(f"model.args.{depth or 'num_hidden_layers'}=2")
        for key, most in {"vocab_size": 1024, "intermediate_size": 1024}.items():
            if isinstance(size := config.model.args.get(key), int) and size > most:
                settings.append(f"model.args.{key}={most}")
    return settings
