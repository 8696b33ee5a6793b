"""A plan's headline facts as sentences, for the terminal and the page alike."""

from shardplan.config.targets import TARGETS
from shardplan.config.units import format_bytes, format_seconds
from shardplan.hf.peft_names import PEFT_PREFIX
from shardplan.plan.model import ForTrainer, Plan
from shardplan.report import figures, layouts
from shardplan.report.likely import likely_range
from shardplan.report.text import counted, module_label, percent, rounded, shortlist

MOST_OPS_WITHOUT_RULE = 3
MOST_MODULES_NAMED = 2
NOTICEABLY_SLOWER = 1.01

_SOLVER_WORDS = {
    "optimal": "optimal, gap {gap}",
    "effort_limit": "stopped at its effort limit, gap {gap}",
    "unproven": "searched to the end without proving it optimal, gap {gap}",
    "recipe": "not run: the config's recipe fixes the layouts",
    "random": "not run: this plan was drawn at random",
}


def model_name(plan: Plan) -> str:
    model = plan.config.model
    return model.hf or model.hf_type or model.factory or model.in_hand or ""


def cluster_words(plan: Plan) -> str:
    cluster = plan.config.cluster
    words = f"{cluster.devices:,} × {cluster.device}"
    if cluster.nodes > 1:
        words += f" in {cluster.nodes:,} nodes of {cluster.devices_per_node}"
    if cluster.shared_with:
        words += f", shared with {', '.join(cluster.shared_with)}"
    return words


def _model_words(plan: Plan) -> str:
    train, lora = plan.config.train, plan.config.model.lora
    words = [model_name(plan), train.precision]
    words.append("forward only" if train.forward_only else train.optimizer)
    if lora:
        words.append(f"LoRA of rank {lora.rank}")
    if train.frozen_precision:
        words.append(f"frozen weights in {train.frozen_precision}")
    return ", ".join(words)


def setting(plan: Plan) -> list[tuple[str, str]]:
    train = plan.config.train
    rows = [
        ("Degrees", layouts.degrees_words(plan)),
        ("Model", _model_words(plan)),
        ("Cluster", cluster_words(plan)),
        ("Mesh", _mesh(plan)),
    ]
    if train.matmul:
        rows.append(("Matmuls", _fp8_matmuls(plan)))
    if plan.trainer:
        rows.insert(1, ("Trainer", _trainer(plan, plan.trainer)))
    if pipeline := layouts.pipeline_words(plan):
        rows.append(("Pipeline", pipeline))
    if context := layouts.context_words(plan):
        rows.append(("Context", context))
    if experts := layouts.expert_words(plan):
        imbalance = f"the busiest rank planned at {train.expert_imbalance:g}× its share"
        rows.append(("Experts", f"{experts}, {imbalance}"))
    return [*rows, ("Batch", _batch(plan))]


def _fp8_matmuls(plan: Plan) -> str:
    matmul, count = plan.config.train.matmul, sum(map(layouts.instances, plan.fp8_matmuls))
    if not count and plan.trainer:
        return f"priced in bf16, as no layer is wide enough to gain; the settings ask for {matmul}"
    if not count:
        return f"none in {matmul}: no layer is wide enough to gain, with sizes that it takes"
    return f"{counted(count, 'layer')} in {matmul}{', emulated' * plan.config.cluster.is_cpu}"


def _trainer(plan: Plan, trainer: ForTrainer) -> str:
    recipe = trainer.settings.recipe
    words = [TARGETS[plan.config.train.target].version]
    if (shards := recipe.dp_shard * recipe.cp) > 1:
        words.append(f"ZeRO-{recipe.zero_stage} over {shards}")
    if recipe.sequence_parallel:
        words.append("sequence parallel")
    options = {"tp_overlap": "TP overlap", "ep_overlap": "EP overlap", "deepep": "DeepEP"}
    words += [name for key, name in options.items() if getattr(recipe, key)]
    return ", ".join(words)


def _mesh(plan: Plan) -> str:
    axes = (
        f"axis {axis}: {layouts.axis_words(plan, axis)}" for axis in range(len(plan.mesh.shape))
    )
    whose = " for each stage" if plan.pipeline else ""
    return f"{layouts.mesh_words(plan)}{whose} ({'; '.join(axes)})"


def _batch(plan: Plan) -> str:
    batch, data_ranks = plan.config.batch, layouts.degree(plan, plan.mesh.data_axes)
    samples = batch.global_size // data_ranks // plan.micro_batches
    length = f" of {counted(batch.seq_len, 'token')}" if batch.seq_len else ""
    return (
        f"{counted(batch.global_size, 'sample')}{length}: {counted(data_ranks, 'data rank')} × "
        f"{counted(plan.micro_batches, 'micro-batch', 'micro-batches')} of {samples:,}"
    )


def schedule(plan: Plan) -> list[tuple[str, str]]:
    rows = [("Recompute", recomputation(plan)), ("Offload", offload(plan))]
    if runs := len(plan.schedule.checkpoints):
        rows.append(("Checkpoints", f"{counted(runs, 'run')} of layers, run again in backward"))
    if plan.loss_chunks > 1:
        rows.append(("Loss", f"in {plan.loss_chunks} chunks"))
    if on_host := sum(map(layouts.instances, plan.schedule.offload_optimizer)):
        rows.append(("Optimizer", f"the state of {counted(on_host, 'parameter')} on the host"))
    if on_host := plan.estimate.host_memory_bytes:
        cluster = plan.config.cluster
        held = format_bytes(on_host * cluster.devices_per_node)
        limit = format_bytes(cluster.host_limit * cluster.devices_per_node)
        rows.append(("Host memory", f"{held} of {limit} usable on each node"))
    return rows


def recomputation(plan: Plan) -> str:
    if not plan.schedule.recompute:
        return "none"
    if plan.trainer:
        policy, blocks = plan.trainer.settings.recompute, plan.trainer.settings.recompute_blocks
        return f"{policy}, of {max(blocks)} blocks in each stage" if blocks else policy
    estimate = plan.estimate
    extra = figures.ratio(estimate.recomputed_flops, estimate.flops)
    price = f"for {percent(extra)} more FLOPs" if extra else "with no matmul run again"
    sizes = {name: cost.recomputed_bytes for name, cost in estimate.modules.items()}
    return f"{_by_module(sizes, 'a micro-batch', plan.schedule.recompute)}, {price}"


def offload(plan: Plan) -> str:
    if not plan.schedule.offload:
        return "none"
    sizes = {name: cost.offloaded_bytes for name, cost in plan.estimate.modules.items()}
    return _by_module(sizes, "a step", plan.schedule.offload)


def _by_module(sizes: dict[str, int], per: str, ops: list[str]) -> str:
    """Such as "12 GiB a step (layers.*.mlp 9 GiB, layers.*.norm 2 GiB and 3 more modules)"."""
    largest = sorted(filter(sizes.get, sizes), key=sizes.__getitem__, reverse=True)
    if not largest:  # The plan is from before it recorded these bytes.
        return f"in {shortlist(dict.fromkeys(map(layouts.module_of, ops)), 1)[0]}"
    named, others = largest[:MOST_MODULES_NAMED], len(largest) - MOST_MODULES_NAMED
    labels = {name: module_label(name).removeprefix(PEFT_PREFIX) for name in named}
    words = ", ".join(f"{label} {format_bytes(sizes[name])}" for name, label in labels.items())
    if others > 0:
        words += f" and {counted(others, 'more module')}"
    return f"{format_bytes(sum(sizes.values()))} {per} ({words})"


def outcome(plan: Plan) -> list[tuple[str, str]]:
    solver = "Solver", _SOLVER_WORDS[plan.solver.status].format(gap=percent(plan.solver.gap))
    return [
        ("Throughput", _throughput(plan)),
        *_whole_run(plan),
        ("Gives up", _given_up(plan, plan.trainer)) if plan.trainer else solver,
        *(("Left out", note) for note in plan.solver.notes),
        *_caveats(plan),
        *(("No rule", words) for words in _ops_without_rule(plan)),
        *([("Gain", gain(plan))] if plan.baselines and not plan.trainer else []),
        *_at_half_rate(plan),
    ]


def _at_half_rate(plan: Plan) -> list[tuple[str, str]]:
    """The links that the step depends on, with what the best recipe would take there."""
    own, recipe = plan.estimate.half_rate_step_time_s, figures.best_recipe(plan)
    theirs = dict(recipe.half_rate_step_time_s or ()) if recipe and not plan.trainer else {}
    parts = []
    for link, seconds in own or ():
        is_used = plan.estimate.offloaded_bytes and link == "host_link"
        if is_used or seconds > plan.estimate.step_time_s * NOTICEABLY_SLOWER:
            rival = f" (recipe {format_seconds(theirs[link])})" if link in theirs else ""
            parts.append(f"{link.replace('_', ' ')} {format_seconds(seconds)}{rival}")
    return [("At half rate", ", ".join(parts))] if parts else []


def _whole_run(plan: Plan) -> list[tuple[str, str]]:
    rates, config = figures.throughput(plan), plan.config
    if rates.hours is None:
        return []
    words = f"{rounded(rates.hours)} hours for {config.train.tokens:,.0f} tokens"
    if rates.cost is not None:
        return [("Whole run", f"{words}, at a cost of {rates.cost:,.2f}")]
    device_hours = rounded(rates.hours * config.cluster.devices)
    return [("Whole run", f"{words}, at a cost of {device_hours} device hours")]


def _given_up(plan: Plan, trainer: ForTrainer) -> str:
    own, step = trainer.own_step_time_s, plan.estimate.step_time_s
    doing = "with the same decisions" if plan.config.recipe else "with its own best plan"
    if own is None or own > step * 0.995:
        return f"nothing: shardplan's runtime is estimated to be no faster {doing}"
    speed = f"{step / own:.2f}× the speed ({format_seconds(own)})"
    return f"shardplan's runtime is estimated at {speed} {doing}"


def _caveats(plan: Plan) -> list[tuple[str, str]]:
    rows = []
    if plan.graph.surrogate_loss:
        cause = "forward returns none, so a surrogate loss of its outputs was priced"
        rows.append(("Loss", f"{cause}; to train with forward_backward, name yours in model.loss"))
    if ops := plan.estimate.quadratic_attention:
        kernel = f"{shortlist(ops, 1)[0]} gets no fused kernel on {plan.config.cluster.device}"
        rows.append(("Attention", f"{kernel}, so its memory grows with the square of the length"))
    if op := plan.samples_interact_at:
        result = f"so the loss is the mean over {plan.micro_batches} micro-batches, each by itself"
        where = op.rpartition(":")[0] or "the model's own code, as in a balancing loss"
        rows.append(("Micro-batches", f"samples interact (in {where}), {result}"))
    if plan.eager:
        cause = "shapes that come from data, so priced on made-up data and not split inside"
        rows.append(("Eager", f"{', '.join(shortlist(plan.eager, 4))}: {cause}"))
    if packages := plan.estimate.packages:
        rows.append(("Kernels", f"assumes `pip install {' '.join(packages)}`"))
    if ops := plan.estimate.unpriced_ops:
        cause = f"{shortlist(ops, 1)[0]} could not be run without data"
        rows.append(("Unpriced", f"{cause}, and counts as one pass over memory"))
    return rows


def _throughput(plan: Plan) -> str:
    rates = figures.throughput(plan)
    parts = [f"{rounded(rates.samples_per_s)} samples/s"]
    if rates.tokens_per_s is not None:
        parts.append(f"{rounded(rates.tokens_per_s)} tokens/s")
    parts.append(f"{percent(rates.mfu)} MFU")
    if rates.cost_per_1000_steps is not None:
        parts.append(f"1,000 steps cost {rates.cost_per_1000_steps:,.2f}")
    return ", ".join(parts)


def _ops_without_rule(plan: Plan) -> list[str]:
    kinds = plan.ops_without_rule
    lines = [op_without_rule(plan, kind) for kind in kinds[:MOST_OPS_WITHOUT_RULE]]
    if len(kinds) > len(lines):
        lines.append(f"and {counted(len(kinds) - len(lines), 'more op kind')}")
    return lines


def op_without_rule(plan: Plan, kind: str) -> str:
    modules = figures.modules_running(plan, kind)
    if not modules:
        return f"{kind} runs replicated"
    seconds, size = figures.cost_of(plan, modules)
    return (
        f"{kind} runs replicated in {shortlist(modules, 1)[0]} "
        f"({format_seconds(seconds)} and {format_bytes(size)} in all)"
    )


def gain(plan: Plan) -> str:
    recipe = figures.best_recipe(plan)
    if recipe is None:
        leanest = min(plan.baselines, key=lambda baseline: baseline.peak_memory_bytes)
        other = "other " if plan.config.recipe else ""
        return (
            f"no {other}hand recipe fits; the leanest, {leanest.name}, needs an estimated "
            f"{format_bytes(leanest.peak_memory_bytes)}"
        )
    speedup = figures.ratio(recipe.step_time_s, plan.estimate.step_time_s)
    comparison = "as fast as" if f"{speedup:.2f}" == "1.00" else f"{speedup:.2f}× the speed of"
    return (
        f"estimated {comparison} the best hand recipe that fits, "
        f"{recipe.name} ({format_seconds(recipe.step_time_s)})"
    )


def likely_words(plan: Plan) -> str:
    """To follow a step's estimated time."""
    likely = likely_range(plan)
    return f", likely {' to '.join(map(format_seconds, likely))}" if likely else ""


def memory_headline(plan: Plan) -> str:
    peak, limit = plan.estimate.peak_memory_bytes, figures.memory_limit(plan)
    spare = f"{format_bytes(abs(limit - peak))} {'free' if peak <= limit else 'OVER'}"
    headline = f"{format_bytes(peak)} of {format_bytes(limit)}, {spare}"
    if limit < plan.config.cluster.memory_limit:
        headline += f", after {format_bytes(plan.estimate.communicator_bytes)} for NCCL"
    return headline
