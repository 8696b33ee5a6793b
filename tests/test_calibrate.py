import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from harness import long

from shardplan.config.cluster import Cluster
from shardplan.config.units import TYPED_BY_HAND

RANK = """
import sys
import torch.distributed as dist
from shardplan.errors import InputError
from shardplan.jobs.calibration.measure import calibrate

store, rank, ranks = sys.argv[1:]
dist.init_process_group("gloo", init_method=store, rank=int(rank), world_size=int(ranks))
try:
    print(calibrate() or "", end="")
except InputError as error:
    print(error)
dist.destroy_process_group()
"""


def run_ranks(folder: Path, ranks: int, per_node: int) -> list[str]:
    environment = os.environ | {"LOCAL_WORLD_SIZE": str(per_node), "OMP_NUM_THREADS": "1"}
    store = (folder / "store").as_uri()
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, store, str(rank), str(ranks)],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * ranks
    return outputs


@long
@pytest.mark.parametrize(("nodes", "per_node"), [(1, 1), pytest.param(2, 2, marks=long)])
def test_rank_zero_describes_the_links_that_exist(
    tmp_path: Path, nodes: int, per_node: int
) -> None:
    text, *others = run_ranks(tmp_path, nodes * per_node, per_node)
    figures = tomllib.loads(text)
    cluster = Cluster.model_validate(figures, context=TYPED_BY_HAND)
    assert not any(others)
    assert (cluster.device, cluster.nodes, cluster.devices_per_node) == ("cpu", nodes, per_node)
    assert {"fp32_flops", "bf16_flops", "memory_bandwidth", "host_bandwidth"} <= figures.keys()
    assert ("intra_node_latency" in figures) == (per_node > 1)
    assert ("inter_node_bandwidth" in figures) == (nodes > 1)


def test_ranks_that_do_not_fill_their_nodes_are_refused(tmp_path: Path) -> None:
    assert "same number of ranks on every node" in run_ranks(tmp_path, 1, per_node=2)[0]
