"""Measures the parts of one step with torch's profiler."""

import os
import time
from collections import defaultdict
from collections.abc import Callable

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, supported_activities

from shardplan.cost.parts import Part

_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "_scaled_mm"}


def profiled(step: Callable[[], object], on_gpu: bool, is_wanted: bool = True) -> dict[Part, float]:
    """Runs a step, and returns the seconds of those parts of it that torch's profiler sees."""
    if not is_wanted or (on_gpu and ProfilerActivity.CUDA not in supported_activities()):
        step()
        return {}
    # Below this level the profiler announces its start and its end on every rank.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as trace:
        start, busy = time.perf_counter(), time.thread_time()
        step()
        idle_s = time.perf_counter() - start - (time.thread_time() - busy)
    found = defaultdict[Part, float](float)
    for event in trace.events():
        if on_gpu:
            for kernel in event.kernels if event.device_type == DeviceType.CPU else ():
                found[_part_of(event.name, kernel.name)] += kernel.duration / 1e6
        elif event.name.startswith("aten::"):
            found[_part_of(event.name)] += event.self_cpu_time_total / 1e6
    if not on_gpu:  # gloo has threads of its own, for which this one sleeps.
        found["collectives"] = max(idle_s, 0)
    return dict(found)


def _part_of(op: str, kernel: str = "") -> Part:
    name = op.removeprefix("aten::")
    if kernel.lower().startswith("nccl"):
        return "collectives"
    if kernel.startswith(("Memcpy HtoD", "Memcpy DtoH")):
        return "host copies"
    if "attention" in name or "attention" in kernel:
        return "attention"
    return "matmuls" if name in _MATMULS or "conv" in name else "memory-bound kernels"
