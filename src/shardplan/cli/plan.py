"""`shardplan plan`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardplan.cli.console import err, out
from shardplan.errors import InputError

if TYPE_CHECKING:
    from shardplan.config import LoadedConfig

Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a config key. May be repeated."),
]


def command(
    config: Annotated[Path, typer.Argument(help="The config, in TOML.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where to write the plan.")
    ] = None,
    overrides: Overrides = None,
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
    from shardplan.plan.io import may_overwrite

    if output is None and not sweep_memory:
        raise InputError("Say where to write the plan, as in -o plan.json.")
    if sweep_memory and random is not None:
        raise InputError("--random ignores memory, so it cannot go with --sweep-memory. Drop one.")
    loaded = load_config(config, overrides or [])
    if output and (output.is_dir() or (output.exists() and output.samefile(config))):
        what = "a folder" if output.is_dir() else "the config itself"
        raise InputError(f"The output {output} is {what}. Name a file, such as plan.json.")
    if output and not may_overwrite(output):
        raise InputError(f"{output} exists and is not a plan. Name another file, or delete it.")
    for note in loaded.notes:
        err.print(note, style="yellow", soft_wrap=True)
    if sweep_memory:
        _print_sweep(loaded)
    if output is None:
        return
    with progress() as report:
        from shardplan.api.planning import earlier_plan, make_plan
        from shardplan.plan import write_plan
        from shardplan.plan.model import Source

        path = Path(os.path.relpath(config.resolve(), output.resolve().parent)).as_posix()
        source = Source(config=path, overrides=list(loaded.overrides), random_seed=random)
        plan = make_plan(loaded, source, report, None if fresh else earlier_plan(output))
    write_plan(plan, output)

    from shardplan.hf.quantization_config import planning_note
    from shardplan.report.summary import plan_summary

    hf = loaded.config.model.hf
    if hf and (quantized := planning_note(hf, loaded.directory)):
        err.print(quantized, style="yellow", soft_wrap=True)
    out.print(plan_summary(plan))
    out.print(f"Wrote {output}", soft_wrap=True)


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
