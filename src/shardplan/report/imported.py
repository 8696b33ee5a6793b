"""What `plan --from` says beside the summary: its caveats, and the better settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Group, RenderableType

from shardplan.config.units import format_bytes, format_seconds
from shardplan.plan import Plan
from shardplan.report.terminal import heading, indented, labelled

_WORTH_A_CHANGE = 1.005


def caveats(assumed: Sequence[str], not_modelled: Mapping[Path, Sequence[str]]) -> RenderableType:
    rows = [("Read", ", ".join(map(str, not_modelled)))]
    rows += [("Assumed", words) for words in assumed]
    for path, keys in not_modelled.items():
        if keys:
            rows.append(("Not modelled", f"{path.name}: {', '.join(keys)}"))
    return labelled(rows)


def suggestion(theirs: Plan | None, best: Plan) -> RenderableType:
    """`theirs` is None where those settings do not fit."""
    name, step = best.config.train.target, best.estimate.step_time_s
    if theirs and theirs.estimate.step_time_s <= step * _WORTH_A_CHANGE:
        return heading(f"No settings for {name} are estimated to be faster.")
    figures = f"{format_seconds(step)} a step, {format_bytes(best.estimate.peak_memory_bytes)}"
    if theirs:
        figures += f", {theirs.estimate.step_time_s / step:.2f}× the speed"
    new, old = _choices(best), _choices(theirs) if theirs else {}
    changes = [
        f"{key}: {old[key]} → {value}" if old else f"{key}: {value}"
        for key, value in new.items()
        if old.get(key) != value and (old or value not in (None, False, 1))
    ]
    return Group(
        heading(f"The best settings for {name}, estimated: {figures}"),
        indented(changes),
        f"For their files, plan with --target {name} in place of --from, and run `shardplan emit`.",
    )


def _choices(plan: Plan) -> dict[str, object]:
    assert plan.trainer is not None
    settings, recipe = plan.trainer.settings, plan.trainer.settings.recipe
    samples = plan.config.batch.global_size // recipe.data_ranks // plan.micro_batches
    return {
        **recipe.model_dump(exclude={"bucket_size", "live_parameters"}),
        "zero_stage": recipe.zero_stage if recipe.dp_shard * recipe.cp > 1 else 0,
        "micro-batch size": samples,
        "micro-batches": plan.micro_batches,
        "recompute": settings.recompute,
        "recomputed blocks in a stage": settings.recompute_blocks,
    }
