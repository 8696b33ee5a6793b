"""Device presets: the figures that a `[cluster]` table starts from. See docs/clusters.md."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

GIB = 2**30
GB = 1e9
GBIT = 1e9 / 8
TERA = 1e12
MICROSECOND = 1e-6

Figures = Mapping[str, float | Mapping[str, float]]
_WITHOUT_FP8 = "sm80", "sm86"


@dataclass(frozen=True)
class Preset:
    """Defaults for a device. What a node shares is given per device, to scale with the node."""

    figures: Figures
    network_bandwidth_per_device: float
    host_memory_per_device: int
    architecture: str
    """It decides which kernels torch picks; see `shardplan.backend`."""
    devices_per_node: int = 8
    devices_per_host_link: int = 1
    """Those that copy over one link to the host, whose whole rate is in `figures`."""
    has_pcie_host_link: bool = False
    """If so, a device's copies to the host share it with all else that leaves over PCIe."""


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
_NVL72: Figures = {**_NVLINK_5, "nvlink_domain": 72}
_NVLINK_OF_H800: Figures = {**_NVLINK_4, "intra_node_bandwidth": 200 * GB}
# These have no switch: each device has a link of its own to each of the others.
_NVLINK_OF_FOUR: Figures = {
    **_NVLINK_4,
    "peer_bandwidth": 150 * GB,
    "switch_reduction_efficiency": 0.0,
}
_XGMI: Figures = {**_NVLINK_3, "intra_node_bandwidth": 448 * GB, "peer_bandwidth": 64 * GB}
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
        # NCCL's tuner takes 1.9 us for a hop over NVLink, and 4 for the one in eight between nodes.
        "ring_step_latency": 2.2e-6,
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
        "memory_efficiency": 0.8,
        "matmul_efficiency": matmul,
        "fp32_matmul_efficiency": 0.8,
        "matmul_half_rate_dim": half_rate_dim,
        "attention_efficiency": attention[0],
        "attention_backward_efficiency": attention[1],
        "launch_overhead": 4e-6,
        # These two alone are fitted to whole runs, by benchmarks/published_runs.py.
        "sustained_efficiency": 0.86,
        "op_overhead": 14e-6,
        "collective_overhead": 100e-6,
        "collective_memory_passes": 3.0,
    }


def _a100(gib: float, memory_gbs: float) -> Figures:
    return _gpu(
        gib=gib,
        memory_gbs=memory_gbs,
        tflops=(312, 156, 19.5),
        matmul=0.88,
        half_rate_dim=128,
        attention=(0.73, 0.63),
        host_gbs=25,
    )


def _hopper(gib: float, memory_gbs: float, host_gbs: float = 55) -> Figures:
    return _gpu(
        gib=gib,
        memory_gbs=memory_gbs,
        tflops=(989, 494.5, 67),
        matmul=0.75,
        half_rate_dim=64,
        attention=(0.69, 0.59),
        host_gbs=host_gbs,
    )


def _like(chip: Figures, gib: float, memory_gbs: float, tflops: tuple[float, ...]) -> Figures:
    """Another chip of the same design, which is taken to reach the same shares of its peaks."""
    rates = zip(("bf16_flops", "tf32_flops", "fp32_flops"), tflops, strict=True)
    peaks = {key: round(rate * TERA) for key, rate in rates}
    return {**chip, **peaks, "memory": int(gib * GIB), "memory_bandwidth": memory_gbs * GB}


_H100_PCIE = _gpu(
    gib=79.11,
    memory_gbs=2000,
    tflops=(756, 378, 51),
    matmul=0.62,
    half_rate_dim=64,
    attention=(0.57, 0.49),
    host_gbs=55,
)
_B200 = _gpu(
    gib=178.35,
    memory_gbs=8000,
    tflops=(2250, 1125, 80),
    matmul=0.59,
    half_rate_dim=64,
    attention=(0.61, 0.49),
    host_gbs=55,
)
_L40S = _gpu(
    gib=44.39,
    memory_gbs=864,
    tflops=(362, 183, 91.6),
    matmul=0.56,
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
# A Grace CPU's memory has 500 GB/s, which its one or two GPUs share with it.
_GH200 = _hopper(gib=94.5, memory_gbs=4000, host_gbs=250)
_GB200 = {
    **_like(_B200, 184, 8000, (2500, 1250, 80)),
    "host_bandwidth": 125 * GB,
    "matmul_efficiency": 0.61,
    "attention_efficiency": 0.64,
    "attention_backward_efficiency": 0.56,
}
_GB300 = {**_like(_GB200, 276.5, 8000, (2500, 1250, 80)), "matmul_efficiency": 0.77}
# The card has 300 W to the SXM module's 400.
_A100_PCIE = {
    **_a100(gib=79.15, memory_gbs=1935),
    "matmul_efficiency": 0.72,
    "attention_efficiency": 0.56,
    "attention_backward_efficiency": 0.45,
}
_H100_NVL = _like(_H100_PCIE, 93, 3900, (835, 417, 60))
_A10G = _like(_RTX_4090, 21.98, 600, (70, 35, 31.2))
_L4 = _like(_L40S, 21.95, 300, (121, 60, 30.3))
_RTX_5090 = {**_like(_RTX_4090, 31.3, 1792, (209.5, 104.8, 104.8)), "host_bandwidth": 55 * GB}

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
    "launch_overhead": 0.0,
    "sustained_efficiency": 1.0,
    "op_overhead": 1e-5,
    "collective_overhead": 1e-4,
    "collective_memory_passes": 0.0,
    "intra_node_bandwidth": 2 * GB,
    "intra_node_latency": _per_collective(400, 300, 900, 300, MICROSECOND),
    "intra_node_step_latency": 2e-4,
    "intra_node_efficiency": _per_collective(0.13, 0.3, 0.5, 0.33),
    "switch_reduction_efficiency": 0.0,
    "cross_socket_efficiency": 1.0,
    **_network(200),
    "ring_step_latency": 0.0,
}


def _preset(
    architecture: str,
    chip: Figures,
    links: Figures,
    *,
    latency_us: float,
    network_gbit: float,
    host_gib: int,
    has_grace: bool = False,
) -> Preset:
    figures = {**chip, **links, **_network(latency_us)}
    if architecture not in _WITHOUT_FP8:
        figures["fp8_flops"] = 2 * cast(float, chip["bf16_flops"])
    preset = Preset(figures, network_gbit * GBIT, host_gib * GIB, architecture)
    if has_grace:
        return replace(preset, devices_per_node=4)
    # In common servers two GPUs hang on one PCIe switch, which has one link to the CPU.
    return replace(preset, devices_per_host_link=2, has_pcie_host_link=True)


_of_a100s = partial(_preset, "sm80", latency_us=90, network_gbit=200, host_gib=128)
_of_hoppers = partial(_preset, "sm90", latency_us=50, network_gbit=400, host_gib=256)
_of_blackwells = partial(_preset, "sm100", latency_us=70, network_gbit=400, host_gib=256)
_of_cards = partial(_preset, latency_us=90, network_gbit=12.5, host_gib=32)

PRESETS: Mapping[str, Preset] = {
    "a100-40gb": _of_a100s(_a100(gib=39.49, memory_gbs=1555), _NVLINK_3),
    "a100-80gb": _of_a100s(_a100(gib=79.15, memory_gbs=2039), _NVLINK_3),
    "a100-pcie": _of_a100s(_A100_PCIE, _PCIE_4, network_gbit=50),
    "h100-sxm": _of_hoppers(_hopper(gib=79.18, memory_gbs=3350), _NVLINK_4),
    "h100-pcie": _of_hoppers(_H100_PCIE, _PCIE_5, network_gbit=50, host_gib=128),
    "h100-nvl": _of_hoppers(_H100_NVL, _PCIE_5, network_gbit=50, host_gib=128),
    "h800": _of_hoppers(_hopper(gib=79.11, memory_gbs=3350), _NVLINK_OF_H800),
    "h200": _of_hoppers(_hopper(gib=139.8, memory_gbs=4800), _NVLINK_4),
    "gh200": _of_hoppers(_GH200, _NVLINK_OF_FOUR, network_gbit=200, host_gib=112, has_grace=True),
    "b200": _of_blackwells(_B200, _NVLINK_5),
    "gb200": _of_blackwells(_GB200, _NVL72, host_gib=220, has_grace=True),
    "gb300": _of_blackwells(_GB300, _NVL72, network_gbit=800, host_gib=220, has_grace=True),
    "a10g": _of_cards("sm86", _A10G, _PCIE_4, host_gib=96),
    "l4": _of_cards("sm89", _L4, _PCIE_4, host_gib=96),
    "l40s": _of_cards("sm89", _L40S, _PCIE_4, network_gbit=50, host_gib=128),
    "rtx-4090": _of_cards("sm89", _RTX_4090, _PCIE_4),
    "rtx-5090": _of_cards("sm120", _RTX_5090, _PCIE_5),
    "mi300x": _preset("gfx942", _MI300X, _XGMI, latency_us=50, network_gbit=400, host_gib=256),
    "cpu": Preset(_CPU, 10 * GBIT, 8 * GIB, "cpu", devices_per_node=1),
}

# The words that may describe each preset; the first is the chip and must appear.
_DESCRIPTIONS = {
    "a100-40gb": ("a100", "40gb", "sxm"),
    "a100-80gb": ("a100", "80gb", "sxm"),
    "h100-sxm": ("h100", "80gb", "sxm", "hbm3"),
    "h100-pcie": ("h100", "80gb", "pcie"),
    "a100-pcie": ("a100", "80gb", "pcie"),
    "h100-nvl": ("h100", "94gb", "nvl"),
    "h800": ("h800", "80gb", "sxm"),
    "gh200": ("gh200", "96gb", "120gb", "480gb"),
    "gb200": ("gb200", "186gb", "nvl72"),
    "gb300": ("gb300", "288gb", "nvl72"),
    "a10g": ("a10g", "24gb", "pcie"),
    "l4": ("l4", "24gb", "pcie"),
    "rtx-5090": ("5090", "32gb", "pcie"),
    "h200": ("h200", "141gb", "sxm"),
    "b200": ("b200", "180gb", "sxm"),
    "l40s": ("l40s", "48gb", "pcie"),
    "rtx-4090": ("4090", "24gb", "pcie"),
    "mi300x": ("mi300x", "192gb", "oam"),
    "cpu": ("cpu",),
}
# These are meant only where the name says so.
_VARIANTS = {"a100-pcie": "pcie", "h100-nvl": "nvl"}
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
    matches = [preset for preset in matches if _VARIANTS.get(preset, "") in squeezed]
    if "h100-sxm" in matches:  # what people mean by an H100 unless they say PCIe
        return "h100-sxm"
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"device {name!r} is ambiguous: write {' or '.join(matches)}")
    nearest = difflib.get_close_matches(name.lower(), PRESETS, n=3, cutoff=0.5)
    hint = f"Did you mean {' or '.join(nearest)}? " if nearest else ""
    raise ValueError(
        f"unknown device {name!r}. {hint}The presets are {', '.join(PRESETS)}. "
        "For other hardware, name the closest and override its figures"
    )
