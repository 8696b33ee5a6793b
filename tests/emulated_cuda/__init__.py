"""A `cuda` device and NCCL for the CPU build of torch, with real numbers.

After `install()`, `is_cuda`, CUDA's autocast, autograd's device thread and every NCCL branch are
real. The device refuses what a GPU would refuse or get wrong: mixed devices, CPU tensors in a
collective, and memory that is read, reused or freed before the stream that uses it was waited for.
New memory holds NaN, and host syncs are counted.

It runs the CPU's kernels, so it says nothing of CUDA's own kernels, of speed or of fragmentation.

| file | job |
|---|---|
| `order.h`, `streams.py` | what happens before what |
| `memory.h` | allocations, and the races on them |
| `kernels.h` | running a CPU kernel on CUDA tensors |
| `nccl.py` | communicators |
| `device.cpp`, `native.py` | registration with torch, and the bridge to Python |
"""

import os
import warnings
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch

from emulated_cuda import nccl, streams
from emulated_cuda.native import library

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3", total_memory=int(79.18 * 2**30), major=9, minor=0
)
_DEVICES = 8
_GENERATOR = torch.Generator()


@cache
def install():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = len(visible.split(",")) if visible else _DEVICES
    with warnings.catch_warnings(action="ignore"):
        library().install(count, _GENERATOR._cdata)
    vars(torch.cuda).update(_device_functions(count), **_random_functions(count))
    vars(torch.cuda).update(_stream_functions(), **_memory_functions())
    torch.Tensor.record_stream = streams.record_stream
    _allow_storages_on_the_device()
    nccl.install()
    return _recurrent_cells()  # Its kernels last as long as the cache holds it.


def environment():
    """The variables under which every new Python process has the device."""
    here = Path(__file__).parent
    folders = [str(here / "startup"), str(here.parent), os.environ.get("PYTHONPATH", "")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}


def take_host_syncs():
    """The cause of each time that the host waited for the device, since the last call."""
    return library().take_host_syncs().decode().splitlines()


def raise_faults():
    """Memory that was freed too early is otherwise reported only by the next kernel."""
    if faults := library().take_faults().decode():
        raise RuntimeError(faults)


@contextmanager
def collected_faults():
    """Races are added to the yielded list when the block ends, and nothing is raised."""
    faults = []
    library().set_raises_faults(False)
    try:
        yield faults
    finally:
        streams.synchronize()
        faults += library().take_faults().decode().splitlines()
        library().set_raises_faults(True)


def devices_used():
    """The GPUs on which this process has allocated, and so holds a context."""
    return [index for index in range(_DEVICES) if library().get_devices_used() >> index & 1]


def _set_device(device):
    library().set_device(device if isinstance(device, int) else torch.device(device).index)


@contextmanager
def _on_device(device):
    before = library().get_device()
    _set_device(device)
    try:
        yield
    finally:
        _set_device(before)


def _device_functions(count):
    return {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "device_count": lambda: count,
        "current_device": lambda: library().get_device(),
        "set_device": _set_device,
        # A class, since torch tests for instances of it.
        "device": type("device", (), {"__new__": lambda _, device: _on_device(device)}),
        "get_device_properties": lambda device=None: H100,
        "get_device_name": lambda device=None: H100.name,
        "get_device_capability": lambda device=None: (H100.major, H100.minor),
    }


def _random_functions(count):
    return {
        "default_generators": (_GENERATOR,) * count,
        "get_rng_state": lambda device=None: _GENERATOR.get_state(),
        "set_rng_state": lambda state, device=None: _GENERATOR.set_state(state),
        # A GPU's numbers are not the CPU's, even from the same seed.
        "manual_seed": lambda seed: _GENERATOR.manual_seed(seed ^ 1),
        "manual_seed_all": lambda seed: _GENERATOR.manual_seed(seed ^ 1),
    }


def _stream_functions():
    names = "Event", "Stream", "current_stream", "stream", "synchronize"
    functions = {name: getattr(streams, name) for name in names}
    return functions | {"is_current_stream_capturing": lambda: False}


def _memory_functions():
    """Nothing is cached, so as much is reserved as is allocated."""
    return {
        "memory_allocated": lambda device=None: library().get_allocated_bytes(),
        "max_memory_allocated": lambda device=None: library().get_peak_bytes(),
        "max_memory_reserved": lambda device=None: library().get_peak_bytes(),
        "reset_peak_memory_stats": lambda device=None: library().reset_peak(),
        "memory_stats": lambda device=None: {"num_alloc_retries": 0},
    }


def _allow_storages_on_the_device():
    make, on_host = torch.UntypedStorage.__new__, torch.UntypedStorage.resize_

    def new(cls, *size, **options):
        if torch.device(options.get("device") or "cpu").type != "cuda":
            return make(cls, *size, **options)
        return torch.empty(size or 0, dtype=torch.uint8, **options).untyped_storage()

    def resize_(storage, size):
        if storage.device.type != "cuda":
            return on_host(storage, size)
        library().resize_storage(storage._cdata, size)
        return storage

    torch.UntypedStorage.__new__ = staticmethod(new)
    torch.UntypedStorage.resize_ = resize_


def _recurrent_cells():
    """LSTMs and GRUs call these fused ops on a GPU, and the CPU has no kernel for them."""

    def biased(gates, bias):
        return gates if bias is None else gates + bias

    def lstm(from_input, from_state, cell, input_bias=None, state_bias=None):
        gates = biased(from_input, input_bias) + biased(from_state, state_bias)
        admit, forget, candidate, emit = gates.chunk(4, 1)
        cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        return emit.sigmoid() * cell.tanh(), cell, gates

    def gru(from_input, from_state, state, input_bias=None, state_bias=None):
        inputs = biased(from_input, input_bias).chunk(3, 1)
        states = biased(from_state, state_bias).chunk(3, 1)
        reset, update = ((inputs[n] + states[n]).sigmoid() for n in range(2))
        return torch.lerp((inputs[2] + reset * states[2]).tanh(), state, update), from_input

    cells = torch.library.Library("aten", "IMPL")
    cells.impl("_thnn_fused_lstm_cell", lstm, "AutogradCUDA")
    cells.impl("_thnn_fused_gru_cell", gru, "AutogradCUDA")
    return cells
