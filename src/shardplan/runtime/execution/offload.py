"""The host tier: where offloaded bytes wait, and how they get there and back."""

import mmap
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import torch
from torch import Tensor

from shardplan.errors import ShardplanError

Wait = Callable[[], object]
_ALIGNMENT = 256


class HostLink(Protocol):
    """Host memory, and copies to and from it that run beside the computation, in order."""

    def allocate(self, size: int) -> Tensor: ...

    def copy(self, target: Tensor, source: Tensor) -> Wait: ...


class CudaLink:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def allocate(self, size: int) -> Tensor:
        # torch rounds pinned blocks up to a power of two, so take all of one.
        size = 1 << max(size - 1, 2**28 - 1).bit_length()
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def copy(self, target: Tensor, source: Tensor) -> Wait:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        done = self._stream.record_event()
        return lambda: torch.cuda.current_stream(self._device).wait_event(done)


class ScratchFileLink:
    """On a CPU, memory-mapped files in `TMPDIR`. They have no name, so none outlives the run."""

    def __init__(self) -> None:
        self._copier = ThreadPoolExecutor(1, thread_name_prefix="shardplan-offload")

    def allocate(self, size: int) -> Tensor:
        size = max(size, 2**22)
        try:
            with tempfile.TemporaryFile(prefix="shardplan-") as file:
                # Writing to a mapped hole on a full disk would kill the process with SIGBUS.
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, size)
                else:
                    file.write(bytes(size))
                    file.flush()
                return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
        except OSError as error:
            raise ShardplanError(
                f"Cannot offload {size:,} bytes to {tempfile.gettempdir()}: {error.strerror}. Free "
                "some space, point TMPDIR elsewhere, or plan with search.offload = false."
            ) from None

    def copy(self, target: Tensor, source: Tensor) -> Wait:
        pair = [target, source]
        # The copier lets go of the tensors first, so that they are always freed by their owner.
        return self._copier.submit(lambda: pair.pop(0).copy_(pair.pop()) is None).result


def link_to_host(device: torch.device) -> HostLink:
    return CudaLink(device) if device.type == "cuda" else ScratchFileLink()


class HostMemory:
    """Hands out ranges of a few long-lived blocks, and starts over when all are given back.

    Until then a range is lent again at the same size. Copies run in order, so that is safe.
    """

    def __init__(self, link: HostLink) -> None:
        self.link = link
        self._blocks: list[Tensor] = []
        self._used: list[int] = []
        self._lent = 0
        self._returned: dict[int, list[Tensor]] = {}

    def borrow(self, size: int) -> Tensor:
        self._lent += 1
        if self._returned.get(size):
            return self._returned[size].pop()
        fitting = (i for i, block in enumerate(self._blocks) if self._used[i] + size <= len(block))
        index = next(fitting, len(self._blocks))
        if index == len(self._blocks):
            self._blocks.append(self.link.allocate(size))
            self._used.append(0)
        start = self._used[index]
        self._used[index] += -(-size // _ALIGNMENT) * _ALIGNMENT
        return self._blocks[index][start : start + size]

    def give_back(self, space: Tensor) -> None:
        self._lent -= 1
        self._returned.setdefault(len(space), []).append(space)
        if not self._lent:
            self._returned.clear()
            self._used = [0] * len(self._blocks)


class Offloaded:
    """One storage's trip to the host and back."""

    def __init__(self, storage: torch.UntypedStorage, host: HostMemory) -> None:
        self._host = host
        self._wait: Wait | None = None
        self._on_host: Tensor | None = None
        self._device = storage.device
        source = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self._on_device: Tensor | None = source
        self._on_host = host.borrow(len(source))
        self._wait = host.link.copy(self._on_host, source)
        self._returning = False

    def leave(self) -> None:
        """Let go of the device's copy, once it is safely on the host."""
        if not self._returning:
            self._settle()
            self._on_device = None

    def prefetch(self) -> None:
        if self._on_device is None and self._on_host is not None:
            self._on_device = torch.empty_like(self._on_host, device=self._device, pin_memory=False)
            self._wait = self._host.link.copy(self._on_device, self._on_host)
        self._returning = True

    def storage(self) -> torch.UntypedStorage:
        self.prefetch()
        self._settle()
        assert self._on_device is not None
        return self._on_device.untyped_storage()

    def _settle(self) -> None:
        if self._wait:
            self._wait()
            self._wait = None

    def __del__(self) -> None:
        # The device's memory must not be reused while a copy still reads or writes it.
        self._settle()
        if self._on_host is not None:
            self._host.give_back(self._on_host)
