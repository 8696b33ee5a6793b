"""`shardplan plan`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardplan.cli import job_options as options
from shardplan.cli.console import err, out
from shardplan.errors import InputError

if TYPE_CHECKING:
    from shardplan.config import LoadedConfig
    from shardplan.plan.model import Source


def command(
    config: options.ConfigFile = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where to write the plan.")
    ] = None,
    model: options.Model = None,
    cluster: options.Cluster = None,
    batch: options.Batch = None,
    seq_len: options.SeqLen = None,
    lora: options.Lora = None,
    tokens: options.Tokens = None,
    masking: options.Masking = None,
    target: options.Target = None,
    overrides: options.Overrides = None,
    settings_file: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="Price another trainer's existing settings."),
    ] = None,
    random: Annotated[
        int | None,
        typer.Option(
            metavar="SEED", help="Draw an arbitrary valid plan, ignoring cost and memory."
        ),
    ] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Ignore the decisions of a plan already at the output.")
    ] = False,
    sweep_memory: Annotated[
        bool, typer.Option("--sweep-memory", help="Print step time against the memory limit.")
    ] = False,
) -> None:
    """Trace a model, choose how to shard it, and write the plan. Needs no GPU."""
    from shardplan.config import load_config
    from shardplan.config.shorthand import Shorthand, check_enough

    if sweep_memory and random is not None:
        raise InputError("--random ignores memory, so it cannot go with --sweep-memory. Drop one.")
    if settings_file and (sweep_memory or random is not None):
        raise InputError("--from fixes the layout, so it cannot go with --random or a sweep.")
    flags = Shorthand(model, cluster, batch, seq_len, lora, tokens, masking, target)
    settings = flags.overrides(config, overrides or [])
    check_enough(config, settings, needs_batch=settings_file is None)
    if output:
        _check_output(output, config)
    if settings_file:
        from shardplan.cli.plan_from import price_their_settings

        price_their_settings(settings_file, config, settings, output)
        return
    loaded = load_config(config, settings)
    print_notes(loaded)
    if sweep_memory:
        _print_sweep(loaded)
        if output is None:
            return
    with progress() as report:
        from shardplan.api.planning import earlier_plan, make_plan

        earlier = earlier_plan(output) if output and not fresh else None
        plan = make_plan(loaded, source_of(loaded, config, output, random), report, earlier)

    from shardplan.hf.quantization_config import planning_note
    from shardplan.report.summary import plan_summary

    if output:
        plan.save(output)
    hf = loaded.config.model.hf
    if hf and (quantized := planning_note(hf, loaded.directory)):
        err.print(quantized, style="yellow", soft_wrap=True)
    out.print(plan_summary(plan))
    out.print(f"Wrote {output}" if output else "Add -o plan.json to keep it.", soft_wrap=True)


def _check_output(output: Path, config: Path | None) -> None:
    from shardplan.plan.io import may_overwrite

    is_config = config and config.exists() and output.exists() and output.samefile(config)
    if output.is_dir() or is_config:
        what = "a folder" if output.is_dir() else "the config itself"
        raise InputError(f"The output {output} is {what}. Name a file, such as plan.json.")
    if not may_overwrite(output):
        raise InputError(f"{output} exists and is not a plan. Name another file, or delete it.")


def print_notes(loaded: "LoadedConfig") -> None:
    for note in loaded.notes:
        err.print(note, style="yellow", soft_wrap=True)


def source_of(
    loaded: "LoadedConfig", config: Path | None, output: Path | None, seed: int | None = None
) -> "Source":
    from shardplan.plan.model import Source

    path = Source.relative(config, output or Path("plan.json"))
    return Source(config=path, overrides=list(loaded.overrides), random_seed=seed)


def _print_sweep(loaded: "LoadedConfig") -> None:
    with progress() as report:
        from shardplan.api.planning import trace_config
        from shardplan.report.sweep import sweep_table
        from shardplan.search.sweep import sweep_memory

        plans = sweep_memory(trace_config(loaded, report), report)
    out.print(sweep_table(plans))


@contextmanager
def progress(quiet: bool = False) -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal. In a log, one line for each kind of work, unless `quiet`."""
    if err.is_terminal:
        with err.status("") as status:
            yield lambda text: status.update(err.render_str(text))
        return
    seen = set()

    def log(text: str) -> None:
        if (topic := text.partition(":")[0]) not in seen and not quiet:
            seen.add(topic)
            err.print(f"{topic} ...", soft_wrap=True)

    yield log
