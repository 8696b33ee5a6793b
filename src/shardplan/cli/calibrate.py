"""`shardplan calibrate`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardplan.cli import launching
from shardplan.cli.console import out
from shardplan.config.units import format_seconds
from shardplan.errors import InputError, StalePlanError
from shardplan.jobs.topology import Flags, is_a_rank, node_count, resolve

if TYPE_CHECKING:
    from shardplan.jobs.calibration.from_log import Lesson
    from shardplan.jobs.step_log import Log
    from shardplan.plan import Plan

_MOST_CPU_RANKS = 4


def command(
    output: Annotated[Path, typer.Option("--output", "-o", help="The cluster file to write.")],
    cpu: Annotated[bool, typer.Option("--cpu", help="Measure CPU ranks, even with GPUs.")] = False,
    log: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Learn from this log of `apply` or `--one-rank` instead."
        ),
    ] = None,
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The log's plan, if it has moved.")
    ] = None,
    nnodes: launching.Nodes = None,
    node_rank: launching.NodeRank = None,
    nproc_per_node: launching.RanksPerNode = None,
    master_addr: launching.MasterAddress = None,
    master_port: launching.MasterPort = None,
    rdzv_endpoint: launching.Endpoint = None,
    rdzv_id: launching.JobId = None,
    rdzv_backend: launching.Backend = None,
) -> None:
    """Measure this machine, or several, into a cluster file.

    By default there is one rank per GPU or, without GPUs, one per core up to four. With --log
    nothing runs: it says which part of a plan's estimate was off, and corrects that plan's cluster.
    """
    from shardplan.config.load import is_cluster_file
    from shardplan.files import write_atomically
    from shardplan.jobs.machine import this_machine
    from shardplan.jobs.rank import run_as_rank

    if output.is_dir():
        raise InputError(f"The output {output} is a folder. Name a file, such as cluster.toml.")
    if output.is_file() and not is_cluster_file(output):
        raise InputError(
            f"The output {output} is not a cluster file, and would be lost. Name a new file, such "
            "as cluster.toml, and then give that as `file` in the config's [cluster]."
        )
    meeting = master_addr, master_port, rdzv_endpoint, rdzv_id, rdzv_backend
    flags = Flags(nnodes, node_rank, nproc_per_node, *meeting)
    if plan and not log:
        raise InputError("--plan names the plan of a log. Give --log too, or leave it out.")
    if log:
        if cpu or flags != Flags():
            raise InputError("--log starts no ranks, so it takes no --cpu and no launch flags.")
        text = _from_log(*_log_and_plan(log, plan))
    elif is_a_rank(os.environ):
        launching.refuse_flags(flags)
        text = run_as_rank("calibrate", {"on_cpu": cpu})
    else:
        if not nnodes and (node_rank is not None or master_addr or rdzv_endpoint):
            raise InputError("Say how many nodes take part, with --nnodes.")
        machine = this_machine()
        usual = (
            len(machine.gpus) if machine.gpus and not cpu else min(machine.cores, _MOST_CPU_RANKS)
        )
        nodes = node_count(flags, 1, os.environ)
        topology = resolve(flags, nodes, nproc_per_node or usual, os.environ)
        text = launching.start(topology, "calibrate", {"on_cpu": cpu})
    if text:
        write_atomically(output, text)
        out.print(text, soft_wrap=True)
        out.print(f"Wrote {output}. Name it as `file` in a config's [cluster].", soft_wrap=True)


def _log_and_plan(log_path: Path, path: Path | None) -> tuple["Log", "Plan", Path]:
    """It needs no torch, so a wrong file is refused at once."""
    from shardplan.jobs.step_log import read_log
    from shardplan.plan.io import runnable_plan

    log = read_log(log_path)
    if path is None and log.plan and not log.plan.exists():
        raise InputError(f"{log_path} is of {log.plan}, which is gone. Give its plan with --plan.")
    if (path := path or log.plan) is None:
        raise InputError(f"{log_path} does not name its plan. Give that with --plan.")
    plan = runnable_plan(path)
    if not log.is_of(plan):
        raise InputError(
            f"{log_path} is the log of another plan than {path} holds now. Give the plan that ran "
            "with --plan, or log a run of this one."
        )
    return log, plan, path


def _from_log(log: "Log", plan: "Plan", path: Path) -> str:
    from shardplan.api.planning import cached_trace, problem_of
    from shardplan.cli.plan import progress
    from shardplan.config import LoadedConfig
    from shardplan.jobs.calibration.cluster_file import cluster_file_text
    from shardplan.jobs.calibration.from_log import learn
    from shardplan.program.staleness import first_difference
    from shardplan.program.upgrade import upgraded

    # The run had the plan's own config, whatever its file says by now.
    loaded = LoadedConfig(plan.config, plan.source.directory(path), [])
    with progress() as report_progress, cached_trace(loaded, report_progress) as entry:
        if difference := first_difference(plan, entry.trace.graph):
            raise StalePlanError(f"The model is no longer that of {path}: {difference}")
        report_progress("Pricing")
        lesson = learn(upgraded(plan, entry.trace), problem_of(loaded, entry), log)
    _print_lesson(lesson)
    return cluster_file_text(lesson.cluster)


def _print_lesson(lesson: "Lesson") -> None:
    from shardplan.report.sections import Figure, Section
    from shardplan.report.terminal import table

    rows: list[list[Any]] = [
        [name, *(Figure(each, format_seconds(each)) for each in seconds)]
        for name, *seconds in (*lesson.findings, lesson.step)
    ]
    out.print(table(Section("", ["", "estimated", "measured"], rows)), "")
    if lesson.findings:
        worst = max(lesson.findings, key=lambda each: abs(each.measured_s - each.estimated_s))
        gap = _longer_or_shorter(worst.measured_s - worst.estimated_s)
        out.print(f"Furthest off: {worst.part}, {gap} than estimated.")
    if lesson.unexplained_s:
        gap = _longer_or_shorter(lesson.unexplained_s)
        out.print(f"The step was {gap} than its parts explain, so all rates change alike.")
    out.print(
        f"With these figures the step is estimated at {format_seconds(lesson.corrected_s)}.\n"
    )


def _longer_or_shorter(seconds: float) -> str:
    return f"{format_seconds(abs(seconds))} {'longer' if seconds > 0 else 'shorter'}"
