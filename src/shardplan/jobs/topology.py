"""Where a job's ranks run and meet, from torchrun's flags and Slurm's variables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from shardplan.errors import InputError

LOOPBACK = "127.0.0.1"
_TORCHRUN_PORT = 29500


@dataclass(frozen=True)
class Flags:
    """torchrun's flags as they were typed."""

    nnodes: int | None = None
    node_rank: int | None = None
    nproc_per_node: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    rdzv_endpoint: str | None = None
    rdzv_id: str | None = None
    rdzv_backend: str | None = None


@dataclass(frozen=True)
class Topology:
    nodes: int
    ranks_per_node: int
    backend: str = "c10d"
    endpoint: str = f"{LOOPBACK}:0"
    node_rank: int = 0
    job_id: str = "shardplan"

    def torchrun_arguments(self) -> list[str]:
        arguments = [
            f"--nnodes={self.nodes}",
            f"--nproc-per-node={self.ranks_per_node}",
            f"--node-rank={self.node_rank}",
            f"--rdzv-backend={self.backend}",
            f"--rdzv-endpoint={self.endpoint}",
            f"--rdzv-id={self.job_id}",
        ]
        return arguments + [f"--local-addr={LOOPBACK}"] * self.is_on_loopback

    @property
    def is_on_loopback(self) -> bool:
        return self.endpoint.partition(":")[0] in (LOOPBACK, "localhost")


def is_a_rank(environment: Mapping[str, str]) -> bool:
    """Whether torchrun, or the like, started this process."""
    return all(name in environment for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))


def node_count(flags: Flags, planned_nodes: int, environment: Mapping[str, str]) -> int:
    """With no flag and no Slurm step, every rank runs on this machine."""
    if flags.nnodes:
        return flags.nnodes
    if in_step := _number(environment, "SLURM_STEP_NUM_NODES"):
        return in_step
    if flags.node_rank is not None or flags.master_addr or flags.rdzv_endpoint:
        return planned_nodes
    in_job = _number(environment, "SLURM_JOB_NUM_NODES") or _number(environment, "SLURM_NNODES")
    return in_job if in_job and planned_nodes > 1 else 1


def ranks_per_node(flags: Flags, nodes: int, devices: int) -> int:
    each = flags.nproc_per_node or max(devices // nodes, 1)
    if nodes * each != devices:
        raise InputError(
            f"The plan is for {devices} devices, but this launch has {nodes} x {each} ranks "
            "(nodes x ranks per node). Change --nnodes or --nproc-per-node, or plan again."
        )
    return each


def resolve(flags: Flags, nodes: int, each: int, environment: Mapping[str, str]) -> Topology:
    if (_number(environment, "SLURM_STEP_NUM_TASKS") or 0) > nodes:
        raise InputError(
            "Slurm started several tasks on a node, but shardplan starts that node's ranks itself. "
            "Use srun --ntasks-per-node=1."
        )
    if flags.node_rank is not None and flags.node_rank >= nodes:
        raise InputError(f"--node-rank {flags.node_rank} must be below the node count, {nodes}.")
    if nodes == 1 and not (flags.master_port or flags.rdzv_endpoint):
        return Topology(1, each)
    node_rank = flags.node_rank
    if node_rank is None:
        node_rank = 0 if nodes == 1 else _number(environment, "SLURM_NODEID")
    by_arrival = node_rank is None and flags.rdzv_endpoint
    backend = flags.rdzv_backend or ("c10d" if by_arrival else "static")
    if backend not in ("static", "c10d"):
        raise InputError(f"--rdzv-backend {backend}: choose static or c10d.")
    if backend == "static" and node_rank is None:
        raise InputError(
            f"Each of the {nodes} nodes needs its own --node-rank, from 0 to {nodes - 1}; or give "
            "them all the same --rdzv-endpoint HOST:PORT."
        )
    endpoint = flags.rdzv_endpoint or _master(flags, nodes, environment)
    parts = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\])(?::(\d{1,5}))?", endpoint)
    if not parts or int(parts[1] or 0) > 65535:
        raise InputError(f"{endpoint} is no address to meet at. Write HOST:PORT.")
    endpoint += "" if parts[1] else f":{flags.master_port or _TORCHRUN_PORT}"
    job_id = flags.rdzv_id or environment.get("SLURM_JOB_ID", "shardplan")
    return Topology(nodes, each, backend, endpoint, node_rank or 0, job_id)


def _master(flags: Flags, nodes: int, environment: Mapping[str, str]) -> str:
    hosts = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST")
    host = flags.master_addr or environment.get("MASTER_ADDR") or (hosts and first_host(hosts))
    if not host and nodes > 1:
        raise InputError(
            f"The {nodes} nodes need an address to meet at. Pass node 0's as --master-addr HOST, "
            "or pass --rdzv-endpoint HOST:PORT."
        )
    job = _number(environment, "SLURM_JOB_ID")
    # Jobs that share a node must not share a port.
    usual = _TORCHRUN_PORT if job is None else 20000 + job % 10000
    return f"{host or LOOPBACK}:{flags.master_port or _number(environment, 'MASTER_PORT') or usual}"


def first_host(hosts: str) -> str:
    """`gpu03` for Slurm's `gpu[03-05,09],login1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).split(",")[0]


def _number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "").strip()
    if text and not text.isdecimal():
        raise InputError(f"The environment variable {name} is {text!r}, which is not a number.")
    return int(text) if text else None
