"""`shardplan diff`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from shardplan.errors import InputError

GATE_FAILED_STATUS = 1


class DiffFormat(StrEnum):
    text = "text"
    json = "json"
    markdown = "markdown"


def command(
    old_path: Annotated[
        str, typer.Argument(metavar="OLD", help="A plan or a folder: a path, or REVISION:PATH.")
    ],
    new_path: Annotated[
        str | None, typer.Argument(metavar="NEW", help="Likewise. Leave it out with --base.")
    ] = None,
    base: Annotated[
        str | None,
        typer.Option(metavar="REVISION", help="Compare the path with itself in this revision."),
    ] = None,
    output_format: Annotated[
        DiffFormat, typer.Option("--format", help="Markdown is for a pull-request comment.")
    ] = DiffFormat.text,
    threshold: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE=VALUE", help="Such as step-time=5% or headroom=2GiB."),
    ] = None,
    severity: Annotated[
        list[str] | None, typer.Option(metavar="RULE=LEVEL", help="error, warning or off.")
    ] = None,
    waive: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE:PLAN:REASON", help="Let one plan break one rule."),
    ] = None,
    policy_file: Annotated[
        Path | None,
        typer.Option("--policy", metavar="FILE", help="Read this in place of pyproject.toml."),
    ] = None,
) -> None:
    """Compare plans, and fail on a regression.

    The rules are step-time and fits, which fail by default, and peak-memory, headroom,
    network-traffic, op-without-rule, stored-layout and removed-plan, which warn. Set them in
    [tool.shardplan] of pyproject.toml. No code of the model's is run.
    """
    from shardplan.cli.console import out, print_json
    from shardplan.report.diff.gate import as_json, judge
    from shardplan.report.diff.markdown import diff_markdown
    from shardplan.report.diff.places import against_base, parse_place, read_pairs
    from shardplan.report.diff.policy import find_policy
    from shardplan.report.diff.screen import diff_screen

    if base is None and new_path is not None:
        old, new = parse_place(old_path), parse_place(new_path)
    elif base is not None and new_path is None:
        old, new = against_base(base, Path(old_path))
    else:
        raise InputError(
            "give two plans or folders, as in `shardplan diff main:plans/a.json plans/a.json`, "
            "or one with --base, as in `shardplan diff --base main plans`"
        )
    policy = find_policy(old, new, policy_file)
    policy.add_flags(threshold or [], severity or [], waive or [])
    verdict = judge(read_pairs(old, new), policy)

    if output_format is DiffFormat.json:
        print_json(as_json(verdict))
    elif output_format is DiffFormat.markdown:
        sys.stdout.write(diff_markdown(verdict))
    else:
        out.print(diff_screen(verdict))
    if not verdict.passed:
        raise typer.Exit(GATE_FAILED_STATUS)
