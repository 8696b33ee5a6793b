"""Reads what the plans in `cluster.shared_with` hold on each device."""

import json
from pathlib import Path

from shardplan.config.cluster import Cluster, Neighbour
from shardplan.errors import InputError
from shardplan.files import read_text

_MAX_BYTES = 64 * 2**20


def read_neighbours(cluster: Cluster, directory: Path) -> list[Neighbour]:
    return [_read(directory / location, cluster) for location in cluster.shared_with]


def _read(path: Path, cluster: Cluster) -> Neighbour:
    if not path.is_file():
        raise InputError(
            f"there is no {path}. Plan that model first; the path is relative to the config"
        )
    try:
        plan = json.loads(read_text(path, "plan", _MAX_BYTES))
        theirs, estimate = Cluster.model_validate(plan["config"]["cluster"]), plan["estimate"]
        memory = estimate["memory"]
        state = memory["parameters"] + memory["gradients"] + memory["optimizer"]
        neighbour = Neighbour(
            resident_bytes=estimate.get("resident_bytes") or state,
            peak_memory_bytes=estimate["peak_memory_bytes"] - memory.get("shared", 0),
            communicator_bytes=estimate.get("communicator_bytes", 0),
        )
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path} is not a plan. Name a file that `shardplan plan` wrote") from None
    if (theirs.devices, theirs.device) != (cluster.devices, cluster.device):
        raise InputError(
            f"{path} is for {theirs.devices} x {theirs.device}, and this config for "
            f"{cluster.devices} x {cluster.device}. Plan both for the same devices"
        )
    return neighbour
