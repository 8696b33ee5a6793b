"""Real gloo ranks that stay alive across tests, since starting them takes longer than a test."""

import atexit
import multiprocessing.forkserver
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from functools import cache
from unittest import mock

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preload"])


def _serve(rank, world_size, store, connection):
    import torch
    import torch.distributed as dist

    from shardplan.jobs.cores import share_cores

    share_cores(world_size)
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE=str(world_size))  # For accelerate.
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), world_size=world_size, rank=rank
    )
    while True:
        function, args, kwargs = connection.recv()
        try:
            connection.send((True, function(*args, **kwargs)))
        except BaseException:
            connection.send((False, f"rank {rank}: {traceback.format_exc()}"))


class Pool:
    def __init__(self, world_size):
        # The server is not given `sys.path`, and passes over a preload that it cannot find.
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            multiprocessing.forkserver.ensure_running()
        self._folder = tempfile.TemporaryDirectory()
        self._connections, self._processes = [], []
        for rank in range(world_size):
            ours, theirs = _context.Pipe()
            arguments = rank, world_size, f"{self._folder.name}/store", theirs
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
            ok, value = ready[0].recv() if ready else (False, "the ranks hang")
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


@cache
def _pools():
    return {}


def on_ranks(world_size, function, *args, **kwargs):
    """Call a module-level function on every rank, and return each rank's result."""
    pools = _pools()
    if world_size not in pools or not pools[world_size].is_open:
        pools[world_size] = Pool(world_size)
    return pools[world_size].run(function, args, kwargs)
