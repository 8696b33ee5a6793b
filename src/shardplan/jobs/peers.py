"""Tells the launchers on other nodes that a job has ended.

torchrun ends the ranks of its own node only. The others would wait for a collective to time out.
"""

import contextlib
import json
import os
import signal
import threading
import time
from dataclasses import asdict
from datetime import timedelta

import torch.distributed as dist

from shardplan.jobs.outcome import Failure, Outcomes

_KEY = "shardplan/ending"
_POLL_S = 0.5
_GRACE_S = 5


class Peers:
    """Shares torchrun's own store, whose address the first local rank leaves in `outcomes`."""

    def __init__(self, outcomes: Outcomes) -> None:
        self.failure: Failure | None = None
        """Set when the job is stopped because of another node."""
        self._outcomes = outcomes
        self._store: dist.TCPStore | None = None
        self._ended = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def announce(self, failure: Failure | None) -> None:
        """Stop watching, and tell the others how this node ended."""
        self._ended.set()
        self._watcher.join(_GRACE_S)
        if self.failure or self._watcher.is_alive() or (failure and failure.is_consequence):
            return
        with contextlib.suppress(dist.DistError):
            if store := self._store or self._connect():
                store.compare_set(_KEY, "", json.dumps(failure and asdict(failure)))
                # The store may live in this process.
                time.sleep(3 * _POLL_S)

    def _connect(self) -> dist.TCPStore | None:
        if address := self._outcomes.read("store"):
            host, port = address
            timeout = timedelta(seconds=_GRACE_S)
            self._store = dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False)
        return self._store

    def _watch(self) -> None:
        try:
            while not self._ended.wait(_POLL_S):
                store = self._store or self._connect()
                if store and store.check([_KEY]):
                    if found := json.loads(store.get(_KEY)):
                        self._stop(Failure(f"On another node: {found['message']}", found["status"]))
                    return
        except dist.DistError:
            if not self._ended.wait(_GRACE_S):
                self._stop(Failure("The node at the rendezvous address no longer answers.", 1))

    def _stop(self, failure: Failure) -> None:
        self.failure = failure
        if not self._ended.is_set():
            os.kill(os.getpid(), signal.SIGTERM)
