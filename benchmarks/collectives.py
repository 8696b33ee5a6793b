"""Compare estimated collective times with published ones: python benchmarks/collectives.py"""

import csv
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from shardplan.config.cluster import Cluster
from shardplan.cost.network import Network

MEASUREMENTS = Path(__file__).parent / "data" / "collectives.csv"

# Sources that name no memory size. The two A100s share their links.
_DEVICES = {"A100": "a100-80gb"}
# Link rates that a fabric's name gives. Every other figure is the preset's.
_FABRICS = {
    "EFA 4x100 Gb/s": {"inter_node_bandwidth": "400 Gbit/s"},
    "EFA 32x100 Gb/s": {"inter_node_bandwidth": "3200 Gbit/s"},
    "EFA v4 8x400 Gb/s": {"inter_node_bandwidth": "3200 Gbit/s"},
    "GCP A3 Mega 8x200 Gb/s": {"inter_node_bandwidth": "1600 Gbit/s"},
    "NVLink bridge": {"intra_node_bandwidth": "300 GB/s"},
}


@dataclass(frozen=True)
class ErrorRow:
    """Relative errors, (estimate - measured) / measured, over one machine's measurements."""

    source: str
    gpu: str
    fabric: str
    errors: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(map(abs, self.errors))

    @property
    def worst(self) -> float:
        return max(self.errors, key=abs)


def relative_error(measurement: dict[str, str]) -> float:
    gpus, nodes = int(measurement["gpus"]), int(measurement["nodes"])
    cluster = Cluster.model_validate(
        {
            "device": _DEVICES.get(measurement["gpu"], measurement["gpu"]),
            "nodes": nodes,
            "devices_per_node": gpus // nodes,
            **_FABRICS.get(measurement["fabric"], {}),
        }
    )
    network = Network(cluster, (gpus,))
    estimate = network.time(measurement["collective"], (0,), int(measurement["bytes"]))
    return estimate / (float(measurement["time_us"]) * 1e-6) - 1


def error_rows() -> list[ErrorRow]:
    """One row per source, GPU and fabric, then one over every measurement."""
    by_machine: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    with MEASUREMENTS.open(newline="", encoding="utf-8") as file:
        for measurement in csv.DictReader(file):
            machine = measurement["source"], measurement["gpu"], measurement["fabric"]
            by_machine[machine].append(relative_error(measurement))
    rows = [ErrorRow(*machine, tuple(errors)) for machine, errors in by_machine.items()]
    return [*rows, ErrorRow("all", "", "", tuple(error for row in rows for error in row.errors))]


def main() -> None:
    print("| source | GPU | fabric | points | median error | worst error |")
    print("|---|---|---|--:|--:|--:|")
    for row in error_rows():
        print(
            f"| {row.source} | {row.gpu} | {row.fabric} | {len(row.errors)} "
            f"| {row.median:.1%} | {row.worst:+.0%} |"
        )


if __name__ == "__main__":
    main()
