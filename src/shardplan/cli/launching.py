"""What the commands that start ranks share: torchrun's flags, and measured figures."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardplan.cli.console import err
from shardplan.errors import InputError
from shardplan.jobs.topology import Flags, Topology

if TYPE_CHECKING:
    from rich.console import RenderableType


def _flag(name: str, metavar: str, text: str, **limits: Any) -> Any:
    """torchrun also takes each flag with underscores."""
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
    return typer.Option(*spellings, metavar=metavar, help=text, **limits)


Nodes = Annotated[int | None, _flag("nnodes", "N", "How many nodes take part.", min=1)]
NodeRank = Annotated[int | None, _flag("node-rank", "N", "This node's number.", min=0)]
RanksPerNode = Annotated[int | None, _flag("nproc-per-node", "N", "Ranks on each node.", min=1)]
MasterAddress = Annotated[str | None, _flag("master-addr", "HOST", "Node 0's address.")]
MasterPort = Annotated[
    int | None, _flag("master-port", "PORT", "A free port on node 0.", min=1, max=65535)
]
Endpoint = Annotated[str | None, _flag("rdzv-endpoint", "HOST:PORT", "Where the nodes meet.")]
JobId = Annotated[str | None, _flag("rdzv-id", "ID", "The same on all nodes of one job.")]
Backend = Annotated[str | None, _flag("rdzv-backend", "NAME", "static or c10d.")]


def refuse_flags(flags: Flags) -> None:
    if flags != Flags():
        raise InputError("torchrun started this process, so give the launch flags to torchrun.")


def notify(notice: str | None) -> None:
    if notice and os.environ.get("RANK", "0") == "0":
        err.print(notice, style="yellow", soft_wrap=True)


def start(
    topology: Topology, job: str, arguments: Mapping[str, Any], variables: Mapping[str, str] = {}
) -> Any:
    from shardplan.jobs.launch import launch
    from shardplan.report.text import counted

    others = f", to meet {counted(topology.nodes - 1, 'other node')} at {topology.endpoint}"
    ranks = counted(topology.ranks_per_node, "rank")
    err.print(f"Starting {ranks}{others if topology.nodes > 1 else ''} ...", soft_wrap=True)
    return launch(topology, job, arguments, variables)


def costs_table(report: Mapping[str, Any]) -> "RenderableType":
    from shardplan.config.units import format_bytes, format_seconds
    from shardplan.report.sections import Figure, Section
    from shardplan.report.terminal import table

    rows: list[list[Any]] = []
    for key, label, show in (
        ("step_time_s", "step time", format_seconds),
        ("peak_memory_bytes", "peak memory", format_bytes),
    ):
        if key in report:
            measured, estimated = report[key]["measured"], report[key]["estimated"]
            ratio = estimated / measured
            figures = [Figure(amount, show(amount)) for amount in (measured, estimated)]
            rows.append([label, *figures, Figure(ratio, f"{ratio:.2f}")])
    return table(Section("", ["", "measured", "estimated", "estimated / measured"], rows))
