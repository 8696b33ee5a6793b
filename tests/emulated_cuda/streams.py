"""`torch.cuda`'s streams and events, on the clocks of `order.h`."""

import itertools
import time
from contextlib import contextmanager

import torch

from emulated_cuda.native import library

_NUMBERS = itertools.count(1)


class Event:
    def __init__(self, enable_timing=False, **_):
        self._clock = None
        self._destroy = library().destroy_event

    def record(self, stream=None):
        self._destroy(self._clock)
        self._clock = library().record_event((stream or current_stream()).stream_id)
        self._seconds = time.perf_counter()

    def wait(self, stream=None):
        if self._clock:
            library().stream_waits((stream or current_stream()).stream_id, self._clock)

    def synchronize(self):
        if self._clock:
            library().host_waits(self._clock)

    def elapsed_time(self, later):
        return 1000 * (later._seconds - self._seconds)

    def __del__(self):
        self._destroy(self._clock)


class Stream:
    def __init__(self, device=None, priority=0, stream_id=None):
        self.stream_id = next(_NUMBERS) if stream_id is None else stream_id
        self.device = torch.device("cuda", library().get_device())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()

    def __eq__(self, other):
        return self.stream_id == other.stream_id

    def __hash__(self):
        return self.stream_id


def current_stream(device=None):
    return Stream(stream_id=library().get_stream())


@contextmanager
def stream(chosen):
    before = library().get_stream()
    if chosen is not None:
        library().set_stream(chosen.stream_id)
    try:
        yield
    finally:
        library().set_stream(before)


def synchronize(device=None):
    library().host_waits(None)


def record_stream(tensor, other):
    library().record_stream(tensor._cdata, other.stream_id)
