"""`shardplan explain`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from shardplan.cli.console import Format, err, out, print_json
from shardplan.errors import InputError


def command(
    plan_path: Annotated[
        str, typer.Argument(metavar="PLAN", help="A plan's path, or REVISION:PATH.")
    ],
    why: Annotated[
        str | None, typer.Option(metavar="MODULE", help="Price this module's next best splits.")
    ] = None,
    with_modules: Annotated[
        bool, typer.Option("--modules", help="Add each module's layout and cost.")
    ] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one self-contained page.")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the simulated step for Perfetto.")
    ] = None,
    output_format: Annotated[Format, typer.Option("--format")] = Format.text,
) -> None:
    """Show what a plan chose, and why.

    No code of the model's is run.
    """
    from shardplan.files import write_atomically
    from shardplan.plan.io import MAX_PLAN_BYTES, loads
    from shardplan.report.diff.places import parse_place
    from shardplan.report.explain.document import explain_json
    from shardplan.report.explain.modules import find_modules, modules_of
    from shardplan.report.explain.page import explain_page
    from shardplan.report.explain.screen import explain_screen, why_screen
    from shardplan.report.explain.timeline import perfetto_trace

    plan = loads(parse_place(plan_path).read("plan", MAX_PLAN_BYTES), plan_path)
    modules = modules_of(plan) if why is None else find_modules(plan, why)
    paths = [os.path.realpath(path) for path in (plan_path, html, trace) if path]
    if len(set(paths)) < len(paths):
        raise InputError("the plan, --html and --trace must be different files")

    if html:
        write_atomically(html, explain_page(plan))
        err.print(f"Wrote {html}", soft_wrap=True)
    if trace:
        write_atomically(trace, json.dumps(perfetto_trace(plan)) + "\n")
        err.print(f"Wrote {trace}; open it at https://ui.perfetto.dev", soft_wrap=True)

    if output_format is Format.json:
        print_json(explain_json(plan, modules))
    elif why is not None:
        out.print(why_screen(plan, modules))
    elif not html and not trace:
        out.print(explain_screen(plan, with_modules))
