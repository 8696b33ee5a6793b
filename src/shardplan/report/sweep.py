"""The table of `plan --sweep-memory`."""

from collections.abc import Sequence

from rich.table import Table

from shardplan.config.units import format_bytes, format_seconds
from shardplan.plan.model import Plan
from shardplan.report import figures, layouts
from shardplan.report.sections import Section
from shardplan.report.terminal import table
from shardplan.report.text import percent


def sweep_table(plans: Sequence[Plan]) -> Table:
    fastest = min(plan.estimate.step_time_s for plan in plans)
    rows = [
        (
            format_bytes(plan.config.cluster.memory_limit),
            format_seconds(plan.estimate.step_time_s),
            f"{figures.ratio(plan.estimate.step_time_s, fastest):.2f}×",
            layouts.mesh_words(plan),
            str(plan.micro_batches),
            _savings(plan),
        )
        for plan in plans
    ]
    columns = ["Memory limit", "Step", "Of fastest", "Mesh", "Micro-batches", "Saves memory by"]
    return table(Section("Estimated step time against the memory limit", columns, rows))


def _savings(plan: Plan) -> str:
    estimate, schedule = plan.estimate, plan.schedule
    redone = percent(figures.ratio(estimate.time.recompute_s, estimate.step_time_s))
    means = {
        f"recomputing for {redone} of the step": schedule.recompute or schedule.checkpoints,
        "nested checkpoints": schedule.checkpoints,
        f"offloading {format_bytes(estimate.offloaded_bytes)}": estimate.offloaded_bytes,
        "a chunked loss": plan.loss_chunks > 1,
        f"{plan.pipeline_stages} pipeline stages": plan.pipeline,
    }
    return ", ".join(words for words, applies in means.items() if applies) or "its layouts alone"
