"""Running more ranks than there are cores."""

import os
import sys
from contextlib import suppress


def share_cores(ranks: int) -> None:
    """Gloo's network thread spins while it waits for the thread that it has just preempted. Under
    Linux's batch policy, which this process and its later threads take, waking does not preempt."""
    if sys.platform == "linux" and 2 * ranks > len(os.sched_getaffinity(0)):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
