"""`shardplan calibrate`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from shardplan.cli import launching
from shardplan.cli.console import out
from shardplan.errors import InputError
from shardplan.jobs.topology import Flags, is_a_rank, node_count, resolve

_MOST_CPU_RANKS = 4


def command(
    output: Annotated[Path, typer.Option("--output", "-o", help="The cluster file to write.")],
    cpu: Annotated[bool, typer.Option("--cpu", help="Measure CPU ranks, even with GPUs.")] = False,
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

    By default there is one rank per GPU or, without GPUs, one per core up to four.
    """
    from shardplan.files import write_atomically
    from shardplan.jobs.machine import this_machine
    from shardplan.jobs.rank import run_as_rank

    if output.is_dir():
        raise InputError(f"The output {output} is a folder. Name a file, such as cluster.toml.")
    meeting = master_addr, master_port, rdzv_endpoint, rdzv_id, rdzv_backend
    flags = Flags(nnodes, node_rank, nproc_per_node, *meeting)
    if is_a_rank(os.environ):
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
