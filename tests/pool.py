"""Real ranks that stay alive across tests, since starting them takes longer than a test.

They are CPU ranks on gloo or, inside `with gpus():`, CUDA ranks on NCCL.
"""

import atexit
import multiprocessing.forkserver
import os
import sys
import tempfile
import traceback
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

REAL_GPU = os.environ.get("REAL_GPU") == "1"
"""`make gpu` sets this where there is one. All ranks then share it; otherwise it is emulated."""
_TIMEOUT = timedelta(seconds=120)

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preload"])
_pools = {}
_on_gpus = False


def _join(rank, world_size, store, on_gpus):
    import torch
    import torch.distributed as dist

    from shardplan.jobs.cores import share_cores

    share_cores(world_size)
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE=str(world_size))  # For accelerate.
    options = {"init_method": f"file://{store}", "timeout": _TIMEOUT}
    if on_gpus:
        options["device_id"] = torch.device("cuda", _claim_gpu(rank))
        torch.cuda.set_device(options["device_id"])
    backend = "nccl" if on_gpus else "gloo"
    dist.init_process_group(backend, world_size=world_size, rank=rank, **options)


def _claim_gpu(rank):
    if REAL_GPU:
        # NCCL refuses two ranks on one GPU only if it takes them for ranks of one host.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK="0")
        return 0
    import emulated_cuda

    emulated_cuda.install()
    return rank


def _serve(rank, world_size, store, on_gpus, connection):
    _join(rank, world_size, store, on_gpus)
    while True:
        function, args, kwargs = connection.recv()
        try:
            result = function(*args, **kwargs)
            if on_gpus and not REAL_GPU:
                sys.modules["emulated_cuda"].raise_faults()
            connection.send((True, result))
        except BaseException:
            connection.send((False, f"rank {rank}: {traceback.format_exc()}"))


class Pool:
    def __init__(self, world_size, on_gpus=False):
        # The server is not given `sys.path`, and passes over a preload that it cannot find. It
        # must not start CUDA either, which does not survive a fork.
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        with mock.patch.dict(os.environ, variables):
            multiprocessing.forkserver.ensure_running()
        self._folder = tempfile.TemporaryDirectory()
        self._connections, self._processes = [], []
        for rank in range(world_size):
            ours, theirs = _context.Pipe()
            arguments = rank, world_size, f"{self._folder.name}/store", on_gpus, theirs
            self._processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._connections.append(ours)
        self.is_open = True
        atexit.register(self.close)

    def run(self, function, args, kwargs, timeout=600):
        for connection in self._connections:
            connection.send((function, args, kwargs))
        results = {}
        while len(results) < len(self._connections):
            waiting = [c for c in self._connections if c not in results]
            ready = multiprocessing.connection.wait(waiting, timeout)
            ok, value = _answer(ready[0]) if ready else (False, "the ranks hang")
            if not ok:
                self.close()  # The other ranks may be stuck in a collective.
                raise AssertionError(value)
            results[ready[0]] = value
        return [results[connection] for connection in self._connections]

    def close(self):
        self.is_open = False
        for process in self._processes:
            process.kill()
        self._folder.cleanup()


def _answer(connection):
    try:
        return connection.recv()
    except (EOFError, ConnectionError):
        return False, "a rank died"


@contextmanager
def gpus():
    """`on_ranks` uses CUDA ranks meanwhile. Their plans must be for GPUs, and their results must
    hold no CUDA tensor."""
    global _on_gpus
    before, _on_gpus = _on_gpus, True
    try:
        yield
    finally:
        _on_gpus = before


def on_ranks(world_size, function, *args, **kwargs):
    """Call a module-level function on every rank, and return each rank's result."""
    key = world_size, _on_gpus
    if key not in _pools or not _pools[key].is_open:
        _pools[key] = Pool(*key)
    return _pools[key].run(function, args, kwargs)
