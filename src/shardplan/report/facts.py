"""A plan's headline facts as sentences, for the terminal and the page alike."""

from shardplan.config.units import format_bytes, format_seconds
from shardplan.plan.model import Plan
from shardplan.report import figures, layouts
from shardplan.report.text import counted, percent, rounded, shortlist

MOST_OPS_WITHOUT_RULE = 3

_SOLVER_WORDS = {
    "optimal": "optimal, gap {gap}",
    "effort_limit": "stopped at its effort limit, gap {gap}",
    "unproven": "searched to the end without proving it optimal, gap {gap}",
    "recipe": "not run: the config's recipe fixes the layouts",
    "random": "not run: this plan was drawn at random",
}


def model_name(plan: Plan) -> str:
    model = plan.config.model
    return model.hf or model.hf_type or model.factory or ""


def setting(plan: Plan) -> list[tuple[str, str]]:
    batch, cluster, train = plan.config.batch, plan.config.cluster, plan.config.train
    nodes = f" in {cluster.nodes:,} nodes of {cluster.devices_per_node}" * (cluster.nodes > 1)
    axes = "; ".join(
        f"axis {axis}: {layouts.axis_words(plan, axis)}" for axis in range(len(plan.mesh.shape))
    )
    data_ranks = layouts.degree(plan, plan.mesh.data_axes)
    rows = batch.global_size // data_ranks // plan.micro_batches
    length = f" of {counted(batch.seq_len, 'token')}" if batch.seq_len else ""
    experts, imbalance = layouts.expert_words(plan), f"{train.expert_imbalance:g}× its share"
    splits = {
        "Pipeline": layouts.pipeline_words(plan),
        "Context": layouts.context_words(plan),
        "Experts": experts and f"{experts}, the busiest rank planned at {imbalance}",
    }
    return [
        ("Model", f"{model_name(plan)}, {train.precision}, {train.optimizer}"),
        ("Cluster", f"{cluster.devices:,} × {cluster.device}{nodes}"),
        ("Mesh", f"{layouts.mesh_words(plan)}{' for each stage' * bool(plan.pipeline)} ({axes})"),
        *((label, words) for label, words in splits.items() if words),
        (
            "Batch",
            f"{counted(batch.global_size, 'sample')}{length}: {counted(data_ranks, 'data rank')}"
            f" × {counted(plan.micro_batches, 'micro-batch', 'micro-batches')} of {rows:,}",
        ),
    ]


def schedule(plan: Plan) -> list[tuple[str, str]]:
    estimate = plan.estimate
    extra_flops = figures.ratio(estimate.recomputed_flops, estimate.flops)
    recompute = f"{percent(extra_flops)} more FLOPs" if extra_flops else "no matmuls"
    offload = f"{format_bytes(estimate.offloaded_bytes)} a step"
    runs = len(plan.schedule.checkpoints)
    on_host = sum(map(layouts.instances, plan.schedule.offload_optimizer))
    others = [
        (runs, "Checkpoints", f"{counted(runs, 'run')} of segments, run again in backward"),
        (plan.loss_chunks > 1, "Loss", f"in {plan.loss_chunks} chunks"),
        (on_host, "Optimizer", f"the state of {counted(on_host, 'parameter')} on the host"),
    ]
    return [
        ("Recompute", _fate(plan.schedule.recompute, recompute)),
        ("Offload", _fate(plan.schedule.offload, offload)),
        *((label, words) for is_used, label, words in others if is_used),
    ]


def _fate(entries: list[str], price: str) -> str:
    if not entries:
        return "none"
    commonest_first = sorted(entries, key=layouts.instances, reverse=True)
    modules = dict.fromkeys(map(layouts.module_of, commonest_first))
    return f"{layouts.schedule_words(entries)}, {price}, in {shortlist(modules, 1)[0]}"


def outcome(plan: Plan) -> list[tuple[str, str]]:
    return [
        ("Throughput", _throughput(plan)),
        ("Solver", _SOLVER_WORDS[plan.solver.status].format(gap=percent(plan.solver.gap))),
        *(("Left out", note) for note in plan.solver.notes),
        *_caveats(plan),
        *(("No rule", words) for words in _ops_without_rule(plan)),
        *([("Gain", gain(plan))] if plan.baselines else []),
    ]


def _caveats(plan: Plan) -> list[tuple[str, str]]:
    rows = []
    if plan.graph.surrogate_loss:
        cause = "forward returns none, so a surrogate loss of its outputs was priced"
        rows.append(("Loss", f"{cause}; to train with forward_backward, name yours in model.loss"))
    if ops := plan.estimate.quadratic_attention:
        kernel = f"{shortlist(ops, 1)[0]} gets no fused kernel on {plan.config.cluster.device}"
        rows.append(("Attention", f"{kernel}, so its memory grows with the square of the length"))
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
        return (
            f"no hand recipe fits; the leanest, {leanest.name}, needs an estimated "
            f"{format_bytes(leanest.peak_memory_bytes)}"
        )
    speedup = figures.ratio(recipe.step_time_s, plan.estimate.step_time_s)
    comparison = "as fast as" if f"{speedup:.2f}" == "1.00" else f"{speedup:.2f}× the speed of"
    return (
        f"estimated {comparison} the best hand recipe that fits, "
        f"{recipe.name} ({format_seconds(recipe.step_time_s)})"
    )


def memory_headline(plan: Plan) -> str:
    peak, limit = plan.estimate.peak_memory_bytes, figures.memory_limit(plan)
    spare = f"{format_bytes(abs(limit - peak))} {'free' if peak <= limit else 'OVER'}"
    headline = f"{format_bytes(peak)} of {format_bytes(limit)}, {spare}"
    if limit < plan.config.cluster.memory_limit:
        headline += f", after {format_bytes(plan.estimate.communicator_bytes)} for NCCL"
    return headline
