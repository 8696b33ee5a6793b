"""Compiles the C++ half of the device once, and loads it."""

import ctypes
import fcntl
import hashlib
import subprocess
from ctypes import c_char_p, c_long, c_void_p
from functools import cache
from pathlib import Path

import torch

_HERE = Path(__file__).parent
_TORCH = Path(torch.__file__).parent

# Each function's result, and then its arguments.
_SIGNATURES = {
    "install": (None, c_long, c_void_p),
    "get_device": (c_long,),
    "set_device": (None, c_long),
    "get_stream": (c_long,),
    "set_stream": (None, c_long),
    "record_event": (c_void_p, c_long),
    "destroy_event": (None, c_void_p),
    "stream_waits": (None, c_long, c_void_p),
    "host_waits": (None, c_void_p),
    "record_stream": (None, c_void_p, c_long),
    "note_access": (None, c_void_p, c_long, c_long, c_char_p),
    "resize_storage": (None, c_void_p, c_long),
    "get_allocated_bytes": (c_long,),
    "get_peak_bytes": (c_long,),
    "reset_peak": (None,),
    "get_devices_used": (c_long,),
    "set_raises_faults": (None, c_long),
    "take_faults": (c_char_p,),
    "take_host_syncs": (c_char_p,),
}


@cache
def library():
    loaded = ctypes.CDLL(str(build()))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def build():
    sources = sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cpp")])
    digest = hashlib.sha256(f"{_TORCH} {torch.__version__}".encode())
    for source in sources:
        digest.update(source.read_bytes())
    built = _HERE / "build" / f"device-{digest.hexdigest()[:12]}.so"
    built.parent.mkdir(exist_ok=True)
    # Ranks start together, and one compiler is enough.
    with open(built.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            _compile(built.with_suffix(".tmp"))
            built.with_suffix(".tmp").replace(built)
    return built


def _compile(target):
    headers = [f"-I{_TORCH}/include", f"-I{_TORCH}/include/torch/csrc/api/include"]
    libraries = [f"-L{_TORCH}/lib", f"-Wl,-rpath,{_TORCH}/lib", "-lc10", "-ltorch_cpu"]
    command = ["g++", "-std=c++20", "-O0", "-fPIC", "-shared", "-w", *headers]
    subprocess.run([*command, _HERE / "device.cpp", *libraries, "-o", target], check=True)
