"""`shardplan check`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from shardplan.cli.console import Format, out, print_json
from shardplan.cli.plan import progress
from shardplan.errors import InputError, StalePlanError


def command(
    plans: Annotated[list[Path], typer.Argument(help="Plans, or folders of them.")],
    update: Annotated[
        bool, typer.Option("--update", help="Rewrite the stale plans, and an older release's.")
    ] = False,
    output_format: Annotated[Format, typer.Option("--format")] = Format.text,
) -> None:
    """Trace each plan's model again, and say whether the plan is still true of it.

    This runs the code that each config names.
    """
    from shardplan.plan import read_plan, write_plan

    paths = [path for given in plans for path in _plans_in(given)]
    loaded = {path: read_plan(path) for path in paths}

    from shardplan.api.checking import check_plan, updated

    rows: list[dict[str, Any]] = []
    for path, plan in loaded.items():
        with progress(quiet=True) as report:
            verdict = check_plan(plan, path, report)
            status = "stale" if verdict.reasons else "current"
            if update and (verdict.reasons or verdict.notes):
                status = "updated"
                write_plan(updated(plan, verdict, report), path)
        rows.append(
            {
                "plan": str(path),
                "status": status,
                "reasons": verdict.reasons,
                "notes": verdict.notes,
            }
        )
        if output_format is Format.text:
            out.print(f"{path}: {status}", style="red" if status == "stale" else "", soft_wrap=True)
            for line in verdict.reasons + verdict.notes:
                out.print(f"  {line}", soft_wrap=True)
    if output_format is Format.json:
        print_json({"plans": rows})
    if stale := [row["plan"] for row in rows if row["status"] == "stale"]:
        count = "1 plan is" if len(stale) == 1 else f"{len(stale)} plans are"
        raise StalePlanError(
            f"{count} stale. Run `shardplan check --update {shlex.join(stale)}` and commit the "
            "result."
        )


def _plans_in(given: Path) -> list[Path]:
    from shardplan.report.diff.places import OnDisk, plan_texts

    if not given.is_dir():
        return [given]
    if names := plan_texts(OnDisk(given)):
        return [given / name for name in names]
    raise InputError(f"The folder {given} holds no plans. Name one that does.")
