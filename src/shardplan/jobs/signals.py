"""Passes a scheduler's warning signals on to the ranks, and gives them time to save.

Left to itself, torchrun dies of SIGUSR1 and SIGUSR2, and kills its ranks soon after SIGTERM.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

from shardplan.errors import InputError
from shardplan.jobs.outcome import Outcomes

RELAYED = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
GRACE_VARIABLE = "SHARDPLAN_GRACE"
_TORCHRUNS_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
_DEFAULT_GRACE_S = 300
_SAME_SIGNAL_S = 0.5
_POLL_S = 0.05


def grace_seconds(environment: Mapping[str, str]) -> float:
    text = environment.get(GRACE_VARIABLE) or environment.get(_TORCHRUNS_VARIABLE)
    try:
        seconds = float(text or _DEFAULT_GRACE_S)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise InputError(f"{GRACE_VARIABLE}={text}: give a number of seconds, such as 600.")
    return seconds


def enlist(outcomes: Outcomes, local_rank: int) -> None:
    """In a rank: tell the launcher where to send signals, and which ones have come by themselves.

    Slurm may signal every process of a job. A handler that saves must not run a second time
    because the launcher passed the same signal on.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))

    def note_signals() -> None:
        while numbers := os.read(reader, 1):
            if numbers[0] in RELAYED:
                outcomes.write(f"signal-{local_rank}-{numbers[0]}", time.time())

    threading.Thread(target=note_signals, daemon=True).start()
    outcomes.write(f"process-{local_rank}", os.getpid())


class Relay:
    """In the launcher. It works inside the signal handler, so torchrun stands still meanwhile,
    and does not end the other ranks when the first one exits."""

    def __init__(self, outcomes: Outcomes, ranks: int, grace_s: float) -> None:
        self._outcomes, self._ranks, self._grace_s = outcomes, ranks, grace_s
        self.is_stopping = False
        self.remark = ""
        """What went wrong while the ranks were stopping."""

    def pass_on(self, number: int) -> bool:
        """Returns whether torchrun should carry on."""
        if number == signal.SIGTERM and self.is_stopping:
            return True
        processes = [self._outcomes.read(f"process-{rank}") for rank in range(self._ranks)]
        if None in processes:
            return False  # No script is running yet.
        self.is_stopping |= number == signal.SIGTERM
        came = time.time()
        time.sleep(_SAME_SIGNAL_S / 2)
        for rank, process in enumerate(processes):
            got = self._outcomes.read(f"signal-{rank}-{int(number)}") or 0
            if got < came - _SAME_SIGNAL_S and _is_running(process):
                # Not its whole group: a DataLoader's workers would die of it.
                os.kill(process, number)
        if number != signal.SIGTERM:
            return True
        self._await_end(processes)
        return False

    def _await_end(self, processes: list[int]) -> None:
        deadline = time.monotonic() + self._grace_s
        while any(map(_is_running, processes)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        overdue = list(filter(_is_running, processes))
        for process in processes:
            # Each rank leads a group, which has the processes that its script started.
            with suppress(ProcessLookupError):
                os.killpg(process, signal.SIGKILL if process in overdue else signal.SIGTERM)
        if overdue:
            self.remark = (
                f"The script was still running after {self._grace_s:g} seconds, and was killed. "
                f"{GRACE_VARIABLE} sets that time."
            )
        failures = self._outcomes.failures().values()
        causes = [f for f in failures if not f.is_consequence and f.status != 128 + signal.SIGTERM]
        if causes:
            self.remark = min(causes, key=lambda failure: failure.time).message


def _is_running(child: int) -> bool:
    """It leaves an ended child for torchrun to collect."""
    try:
        return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:
        return False
