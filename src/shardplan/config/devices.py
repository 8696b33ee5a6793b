"""Device presets: the figures that a `[cluster]` table starts from. See docs/clusters.md."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass

GIB = 2**30
GB = 1e9
GBIT = 1e9 / 8
TERA = 1e12
MICROSECOND = 1e-6

Figures = Mapping[str, float | Mapping[str, float]]


@dataclass(frozen=True)
class Preset:
    """Defaults for a device. What a node shares is given per device, to scale with the node."""

    figures: Figures
    network_bandwidth_per_device: float
    host_memory_per_device: int
    architecture: str
    """It decides which kernels torch picks; see `shardplan.backend`."""
    devices_per_node: int = 8


def _per_collective(
    gather: float, scatter: float, reduce: float, exchange: float, unit: float = 1.0
) -> dict[str, float]:
    values = {
        "all_gather": gather,
        "reduce_scatter": scatter,
        "all_reduce": reduce,
        "all_to_all": exchange,
    }
    # Rounding keeps float noise out of the plans that record these.
    return {kind: round(value * unit, 12) for kind, value in values.items()}


_NVLINK_3: Figures = {
    "intra_node_bandwidth": 300 * GB,
    "intra_node_latency": _per_collective(9, 8.5, 9.5, 9.5, MICROSECOND),
    "intra_node_step_latency": 0.9e-6,
    "intra_node_efficiency": _per_collective(0.77, 0.8, 0.82, 0.8),
    "switch_reduction_efficiency": 0.0,
    "cross_socket_efficiency": 1.0,
}
_NVLINK_4: Figures = {
    "intra_node_bandwidth": 450 * GB,
    "intra_node_latency": _per_collective(5, 4.5, 5.5, 6.5, MICROSECOND),
    "intra_node_step_latency": 0.8e-6,
    "intra_node_efficiency": _per_collective(0.84, 0.84, 0.86, 0.82),
    "switch_reduction_efficiency": 0.61,
    "cross_socket_efficiency": 1.0,
}
_NVLINK_5: Figures = {
    **_NVLINK_4,
    "intra_node_bandwidth": 900 * GB,
    # The only published sweep times blocking PyTorch calls, so this includes their overhead.
    "intra_node_latency": _per_collective(25, 25, 30, 25, MICROSECOND),
    "switch_reduction_efficiency": 0.52,
}
_XGMI: Figures = {**_NVLINK_3, "intra_node_bandwidth": 448 * GB}
_PCIE_4: Figures = {
    "intra_node_bandwidth": 32 * GB,
    "intra_node_latency": _per_collective(6, 4.5, 5, 7.5, MICROSECOND),
    "intra_node_step_latency": 0.8e-6,
    "intra_node_efficiency": _per_collective(0.7, 0.72, 0.72, 0.8),
    "switch_reduction_efficiency": 0.0,
    "cross_socket_efficiency": 0.07,
}
_PCIE_5: Figures = {**_PCIE_4, "intra_node_bandwidth": 64 * GB}


def _network(one_way_microseconds: float) -> Figures:
    return {
        "inter_node_latency": _per_collective(1, 1, 2, 1, one_way_microseconds * MICROSECOND),
        "inter_node_efficiency": _per_collective(0.92, 0.92, 0.96, 0.85),
    }


def _gpu(
    *,
    gib: float,
    memory_gbs: float,
    tflops: tuple[float, float, float],
    matmul: float,
    half_rate_dim: float,
    attention: tuple[float, float],
    host_gbs: float,
) -> Figures:
    bf16, tf32, fp32 = tflops
    return {
        "memory": int(gib * GIB),
        "memory_bandwidth": memory_gbs * GB,
        "bf16_flops": round(bf16 * TERA),
        "tf32_flops": round(tf32 * TERA),
        "fp32_flops": round(fp32 * TERA),
        "host_bandwidth": host_gbs * GB,
        "memory_efficiency": 0.9,
        "matmul_efficiency": matmul,
        "fp32_matmul_efficiency": 0.8,
        "matmul_half_rate_dim": half_rate_dim,
        "attention_efficiency": attention[0],
        "attention_backward_efficiency": attention[1],
        "launch_overhead": 4e-6,
    }


def _a100(gib: float, memory_gbs: float) -> Preset:
    chip = _gpu(
        gib=gib,
        memory_gbs=memory_gbs,
        tflops=(312, 156, 19.5),
        matmul=0.72,
        half_rate_dim=64,
        attention=(0.37, 0.34),
        host_gbs=25,
    )
    return Preset({**chip, **_NVLINK_3, **_network(90)}, 200 * GBIT, 128 * GIB, "sm80")


def _hopper_sxm(gib: float, memory_gbs: float) -> Preset:
    chip = _gpu(
        gib=gib,
        memory_gbs=memory_gbs,
        tflops=(989, 494.5, 67),
        matmul=0.62,
        half_rate_dim=96,
        attention=(0.23, 0.2),
        host_gbs=55,
    )
    return Preset({**chip, **_NVLINK_4, **_network(50)}, 400 * GBIT, 256 * GIB, "sm90")


_H100_PCIE = _gpu(
    gib=79.11,
    memory_gbs=2000,
    tflops=(756, 378, 51),
    matmul=0.62,
    half_rate_dim=96,
    attention=(0.3, 0.27),
    host_gbs=55,
)
_B200 = _gpu(
    gib=178.35,
    memory_gbs=8000,
    tflops=(2250, 1125, 80),
    matmul=0.51,
    half_rate_dim=128,
    attention=(0.27, 0.24),
    host_gbs=55,
)
_L40S = _gpu(
    gib=44.39,
    memory_gbs=864,
    tflops=(362, 183, 91.6),
    matmul=0.62,
    half_rate_dim=64,
    attention=(0.45, 0.4),
    host_gbs=25,
)
_RTX_4090 = _gpu(
    gib=23.53,
    memory_gbs=1008,
    tflops=(165.15, 82.58, 82.58),
    matmul=0.92,
    half_rate_dim=48,
    attention=(0.8, 0.7),
    host_gbs=25,
)
_MI300X = _gpu(
    gib=191.69,
    memory_gbs=5300,
    tflops=(1300, 653.7, 163.4),
    matmul=0.47,
    half_rate_dim=128,
    attention=(0.22, 0.16),
    host_gbs=55,
)

# One core per rank, with gloo over loopback.
_CPU: Figures = {
    "memory": 8 * GIB,
    "memory_bandwidth": 8 * GB,
    "bf16_flops": 80e9,
    "tf32_flops": 80e9,
    "fp32_flops": 80e9,
    "host_bandwidth": 2.5 * GB,
    "memory_efficiency": 0.8,
    "matmul_efficiency": 0.8,
    "fp32_matmul_efficiency": 0.8,
    "matmul_half_rate_dim": 10,
    "attention_efficiency": 0.45,
    "attention_backward_efficiency": 0.45,
    "launch_overhead": 1e-5,
    "intra_node_bandwidth": 2 * GB,
    "intra_node_latency": _per_collective(400, 300, 900, 300, MICROSECOND),
    "intra_node_step_latency": 2e-4,
    "intra_node_efficiency": _per_collective(0.13, 0.3, 0.5, 0.33),
    "switch_reduction_efficiency": 0.0,
    "cross_socket_efficiency": 1.0,
    **_network(200),
}

PRESETS: Mapping[str, Preset] = {
    "a100-40gb": _a100(gib=39.49, memory_gbs=1555),
    "a100-80gb": _a100(gib=79.15, memory_gbs=2039),
    "h100-sxm": _hopper_sxm(gib=79.18, memory_gbs=3350),
    "h100-pcie": Preset({**_H100_PCIE, **_PCIE_5, **_network(50)}, 50 * GBIT, 128 * GIB, "sm90"),
    "h200": _hopper_sxm(gib=139.8, memory_gbs=4800),
    "b200": Preset({**_B200, **_NVLINK_5, **_network(70)}, 400 * GBIT, 256 * GIB, "sm100"),
    "l40s": Preset({**_L40S, **_PCIE_4, **_network(90)}, 50 * GBIT, 128 * GIB, "sm89"),
    "rtx-4090": Preset({**_RTX_4090, **_PCIE_4, **_network(90)}, 12.5 * GBIT, 32 * GIB, "sm89"),
    "mi300x": Preset({**_MI300X, **_XGMI, **_network(50)}, 400 * GBIT, 256 * GIB, "gfx942"),
    "cpu": Preset(_CPU, 10 * GBIT, 8 * GIB, "cpu", devices_per_node=1),
}

# The words that may describe each preset; the first is the chip and must appear.
_DESCRIPTIONS = {
    "a100-40gb": ("a100", "40gb", "sxm"),
    "a100-80gb": ("a100", "80gb", "sxm"),
    "h100-sxm": ("h100", "80gb", "sxm", "hbm3"),
    "h100-pcie": ("h100", "80gb", "pcie"),
    "h200": ("h200", "141gb", "sxm"),
    "b200": ("b200", "180gb", "sxm"),
    "l40s": ("l40s", "48gb", "pcie"),
    "rtx-4090": ("4090", "24gb", "pcie"),
    "mi300x": ("mi300x", "192gb", "oam"),
    "cpu": ("cpu",),
}
_BRAND = re.compile(r"nvidia|geforce|rtx|amd|instinct")
_SOCKET_GENERATION = re.compile(r"sxm[456](?![0-9]gb)")


def _describes(name: str, words: tuple[str, ...]) -> bool:
    chip, *details = words
    optional = (re.sub("gb$", "(?:gi?b?)?", detail) for detail in details)
    return re.fullmatch(f"{chip}(?:{'|'.join(optional)}){{0,3}}", name) is not None


def preset_name(name: str) -> str:
    """The preset that `name` means, however it is spelled. Raises ValueError if not exactly one."""
    squeezed = _BRAND.sub("", re.sub(r"[\s_-]+", "", name.lower()))
    squeezed = _SOCKET_GENERATION.sub("sxm", squeezed)
    matches = [preset for preset, words in _DESCRIPTIONS.items() if _describes(squeezed, words)]
    if "h100-sxm" in matches:  # what people mean by an H100 unless they say PCIe
        return "h100-sxm"
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"device {name!r} is ambiguous: write {' or '.join(matches)}")
    nearest = difflib.get_close_matches(name.lower(), PRESETS, n=3, cutoff=0.5)
    hint = f"did you mean {' or '.join(nearest)}? " if nearest else ""
    raise ValueError(
        f"unknown device {name!r}; {hint}The presets are {', '.join(PRESETS)}. "
        "For other hardware, name the closest and override its figures"
    )
