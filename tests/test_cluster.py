import json

import pytest
from pydantic import ValidationError

from shardplan.config.cluster import Cluster, cluster_notes
from shardplan.config.devices import GIB, PRESETS, preset_name


def cluster(device: str = "h100-sxm", **keys: object) -> Cluster:
    return Cluster.model_validate({"device": device, **keys})


def notes(device: str = "h100-sxm", **keys: object) -> list[str]:
    return cluster_notes(cluster(device, **keys), keys)


@pytest.mark.parametrize(
    ("typed", "preset"),
    [
        ("H100-SXM", "h100-sxm"),
        ("h100", "h100-sxm"),
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("h100_sxm5", "h100-sxm"),
        ("H100 PCIe", "h100-pcie"),
        ("A100-80GB SXM", "a100-80gb"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("a100-sxm-40gb", "a100-40gb"),
        ("a100 40", "a100-40gb"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("AMD Instinct MI300X", "mi300x"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        (" CPU ", "cpu"),
    ],
)
def test_spellings_of_a_device(typed: str, preset: str) -> None:
    assert cluster(typed).device == preset


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("a100", "ambiguous: write a100-40gb or a100-80gb"),
        ("h100-smx", "Did you mean h100-sxm"),
        ("a100-40gb pcie", "unknown device"),
        ("h200 nvl", "unknown device"),
        ("", "The presets are a100-40gb"),
    ],
)
def test_a_device_is_never_guessed(typed: str, message: str) -> None:
    with pytest.raises(ValueError, match=message):
        preset_name(typed)


@pytest.mark.parametrize("device", PRESETS)
def test_a_dump_holds_every_figure_and_reads_back(device: str) -> None:
    original = cluster(device, nodes=3)
    dumped = json.loads(original.model_dump_json())
    assert original.device == device
    optional = {"price_per_device_hour", "peer_bandwidth", "nvlink_domain", "fp8_flops"}
    assert {key for key, value in dumped.items() if value is None} <= optional
    assert Cluster.model_validate(dumped) == original


def test_the_default_limit_leaves_a_reserve_of_the_memory_given() -> None:
    assert cluster(memory="100 GiB").memory_limit == 92 * GIB
    assert cluster(memory="1 GiB").memory_limit == GIB // 2
    assert cluster("cpu", memory="1 GiB").memory_limit == GIB
    assert cluster(memory_limit="78 GiB").memory_limit == 78 * GIB


def test_what_a_node_shares_scales_with_its_devices_unless_given() -> None:
    assert cluster().inter_node_bandwidth == 400e9
    assert cluster(devices_per_node="4").inter_node_bandwidth == 200e9
    assert cluster(devices_per_node=4).host_memory == 1024 * GIB
    given = cluster(devices_per_node=4, inter_node_bandwidth="800 Gbit/s")
    assert given.inter_node_bandwidth == 100e9


def test_collective_figures_are_overridden_together_or_by_kind() -> None:
    assert cluster(inter_node_latency="8 us").inter_node_latency.all_to_all == 8e-6
    one_kind = cluster(inter_node_latency={"all_reduce": "8 us"}).inter_node_latency
    assert one_kind.all_reduce == 8e-6
    assert one_kind.all_gather == cluster().inter_node_latency.all_gather


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("device", "a100"),
        ("device", 100),
        ("nodes", 0),
        ("devices_per_node", "many"),
        ("memory", "80 parsecs"),
        ("memory", 0),
        ("memory_limit", 0),
        ("inter_node_bandwidth", "400 gb/s"),
        ("matmul_efficiency", 70),
        ("price_per_device_hour", float("inf")),
        ("intra_node_efficiency", {"broadcast": 0.5}),
        ("intra_node_efficiency", 2),
        ("inter_node_latency", "soon"),
        ("gpus", 8),
    ],
)
def test_a_bad_value_is_one_error_at_its_own_key(key: str, value: object) -> None:
    with pytest.raises(ValidationError) as raised:
        Cluster.model_validate({"device": "h100", key: value})
    assert [error["loc"][0] for error in raised.value.errors()] == [key]


def test_device_count_limit() -> None:
    assert cluster(nodes=131_072).devices == 1_048_576
    with pytest.raises(ValidationError, match="the limit is 1,048,576"):
        cluster(nodes=131_073)


def test_an_assumed_network_is_noted_only_where_it_matters() -> None:
    assert "3200 Gbit/s" in notes(nodes=2)[0]
    assert notes(nodes=1) == []
    assert notes(nodes=2, inter_node_bandwidth="3200 Gbit/s") == []


def test_an_assumed_socket_penalty_is_noted() -> None:
    assert "cross_socket_efficiency" in notes("l40s")[0]
    assert notes("l40s", devices_per_node=4) == []


def test_a_limit_that_eats_the_reserve_is_warned_of() -> None:
    assert notes(memory_limit="60 GiB") == []
    assert "above the default of 72.4 GiB" in notes(memory_limit="78 GiB")[0]
    assert "above the device's 79.2 GiB" in notes(memory_limit="80 GiB")[0]
