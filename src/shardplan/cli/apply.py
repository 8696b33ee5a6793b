"""`shardplan apply`."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardplan.cli import launching
from shardplan.cli.console import Format, out, print_json
from shardplan.errors import InputError
from shardplan.jobs.topology import Flags, is_a_rank, node_count, ranks_per_node, resolve

if TYPE_CHECKING:
    from shardplan.jobs.machine import Work
    from shardplan.plan import Plan

DEFAULT_STEPS = 10
DEFAULT_LEARNING_RATE = 1e-4


def command(
    path: Annotated[Path, typer.Argument(metavar="PLAN", help="The plan to carry out.")],
    script: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- SCRIPT ARGS...]", help="Your own training script."),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help=f"Steps to train [{DEFAULT_STEPS}].")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A text file, in place of random batches.")
    ] = None,
    lr: Annotated[
        float | None, typer.Option(min=0, help=f"The learning rate [{DEFAULT_LEARNING_RATE}].")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**32, help="For weights, batches and dropout [0].")
    ] = None,
    log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each step as a line of JSON.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Run one rank's step on fake tensors.")
    ] = False,
    output_format: Annotated[Format, typer.Option("--format", help="For --dry-run.")] = Format.text,
    nnodes: launching.Nodes = None,
    node_rank: launching.NodeRank = None,
    nproc_per_node: launching.RanksPerNode = None,
    master_addr: launching.MasterAddress = None,
    master_port: launching.MasterPort = None,
    rdzv_endpoint: launching.Endpoint = None,
    rdzv_id: launching.JobId = None,
    rdzv_backend: launching.Backend = None,
) -> None:
    """Train a plan's model on real ranks, with the built-in loop or your own script."""
    from shardplan.plan import read_plan

    meeting = master_addr, master_port, rdzv_endpoint, rdzv_id, rdzv_backend
    flags = Flags(nnodes, node_rank, nproc_per_node, *meeting)
    loop = {"--steps": steps, "--data": data, "--lr": lr, "--seed": seed, "--log": log}
    given = [name for name, value in loop.items() if value is not None]
    if given and (script or dry_run):
        advice = "Put your script's arguments after its name." if script else "Leave it out."
        raise InputError(f"{given[0]} is for the built-in training loop. {advice}")
    if dry_run and (script or flags != Flags()):
        raise InputError("--dry-run starts no ranks, so it takes no script and no launch flags.")
    if output_format is Format.json and not dry_run:
        raise InputError("--format json is for --dry-run. For each step as JSON, use --log FILE.")
    plan = read_plan(path)
    if dry_run:
        _dry_run(plan, path, output_format)
    elif script:
        from shardplan.jobs.script import python_command

        _run(plan, path, flags, "script", {"command": python_command(script)})
    else:
        _check_loop_options(path, data, log, lr)
        arguments = {
            "path": str(path),
            "steps": steps or DEFAULT_STEPS,
            "data": data and str(data),
            "learning_rate": DEFAULT_LEARNING_RATE if lr is None else lr,
            "seed": seed or 0,
            "log": log and str(log),
        }
        if costs := _run(plan, path, flags, "train", arguments):
            out.print("", launching.costs_table(costs))


def _check_loop_options(path: Path, data: Path | None, log: Path | None, lr: float | None) -> None:
    if lr is not None and not math.isfinite(lr):
        raise InputError(f"--lr {lr} is not a learning rate.")
    if data and not data.is_file():
        raise InputError(f"--data {data}: there is no such file.")
    if log and (log.is_dir() or not log.parent.is_dir()):
        raise InputError(f"--log {log}: name a file in a folder that exists.")
    if log and log.exists() and any(log.samefile(other) for other in (path, data) if other):
        raise InputError(f"--log {log} would overwrite an input. Name another file.")


def _run(plan: "Plan", path: Path, flags: Flags, job: "Work", arguments: dict[str, Any]) -> Any:
    from shardplan.jobs.machine import check_fit, this_machine
    from shardplan.jobs.rank import run_as_rank

    cluster, variables = plan.config.cluster, {"SHARDPLAN_PLAN": str(path.resolve())}
    if is_a_rank(os.environ):
        launching.refuse_flags(flags)
        each = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        launching.notify(check_fit(plan, path, each, job, this_machine()))
        os.environ.update(variables)
        return run_as_rank(job, arguments)
    nodes = node_count(flags, cluster.nodes, os.environ)
    topology = resolve(flags, nodes, ranks_per_node(flags, nodes, cluster.devices), os.environ)
    launching.notify(check_fit(plan, path, topology.ranks_per_node, job, this_machine()))
    if nodes != cluster.nodes:
        launching.notify(f"The plan has nodes = {cluster.nodes}, and this launch has {nodes}.")
    return launching.start(topology, job, arguments, variables)


def _dry_run(plan: "Plan", path: Path, output_format: Format) -> None:
    from shardplan.cli.plan import progress

    with progress() as report_progress:
        report_progress("Loading torch")
        from shardplan.jobs.dry_run import dry_run

        report = dry_run(plan, path, report_progress)
    if output_format is Format.json:
        print_json(report)
    else:
        _print_dry_run(report)
    raise typer.Exit(0 if report["collectives_match"] else 1)


def _print_dry_run(report: dict[str, Any]) -> None:
    from shardplan.config.units import format_bytes
    from shardplan.report.sections import Figure, Section
    from shardplan.report.terminal import table

    rows = []
    for each in report["collectives"]:
        row: list[Any] = [f"{each['kind']}{each['axes']}"]
        row += [Figure(count, f"{count:,}") for count in each["count"].values()]
        rows.append(row + [Figure(size, format_bytes(size)) for size in each["bytes"].values()])
    out.print(f"One step of rank {report['rank']} of {report['ranks']:,}, on fake tensors.\n")
    out.print(launching.costs_table(report), "")
    if rows:
        headers = ["collective", "count", "planned", "bytes", "planned"]
        out.print(table(Section("", headers, rows)), "")
    for each in report["label_counts"]:
        name = f"{each['kind']}{each['axes']} x{each['count']}"
        out.print(f"Not in the estimate: {name} of {each['bytes']} bytes, which counts the labels.")
    verdict = "equal" if report["collectives_match"] else "DIFFER FROM"
    out.print(f"The collectives {verdict} the plan's in kind, count and bytes.")
