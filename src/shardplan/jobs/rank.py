"""A rank's entry point: runs the launcher's job, and records how it ended."""

import importlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardplan.errors import ShardplanError, is_lost_rank
from shardplan.jobs import signals
from shardplan.jobs.cores import share_cores
from shardplan.jobs.outcome import FOLDER_VARIABLE, Failure, Outcomes, sudden_end

_EXIT_GRACE_S = 10
_FIRST_RANKS_LEAD_S = 5


def run_job(job: str, arguments: Mapping[str, Any]) -> Any:
    """A job is a module of this package with a function `run`."""
    return importlib.import_module(f"shardplan.jobs.{job}").run(**arguments)


def run_as_rank(job: str, arguments: Mapping[str, Any]) -> Any:
    """In a process that the user's own torchrun started."""
    try:
        return run_job(job, arguments)
    except ShardplanError:
        # If the node's first rank has the same error, it speaks, and torchrun ends the rest.
        time.sleep(_FIRST_RANKS_LEAD_S * (os.environ["LOCAL_RANK"] != "0"))
        raise


def main() -> int:
    outcomes, rank = Outcomes(os.environ.pop(FOLDER_VARIABLE)), int(os.environ["RANK"])
    order = outcomes.read("job")
    share_cores(int(os.environ["LOCAL_WORLD_SIZE"]))
    threading.Thread(target=_end_with, args=[order["launcher"]], daemon=True).start()
    signals.enlist(outcomes, int(os.environ["LOCAL_RANK"]))
    if os.environ["LOCAL_RANK"] == "0" and os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "True":
        outcomes.write("store", [os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])])
    try:
        result = run_job(order["job"], order["arguments"])
    except BaseException as error:
        failure = _failure(error, rank, is_users=order["job"] == "script")
        if failure.status:
            outcomes.record(rank, failure)
            # Threads or a process group may block the exit, and with it the end of the job.
            deadline = threading.Timer(_EXIT_GRACE_S, os._exit, [failure.status])
            deadline.daemon = True
            deadline.start()
        return failure.status
    if rank == 0:
        outcomes.write("result", result)
    return 0


def _failure(error: BaseException, rank: int, is_users: bool) -> Failure:
    now = time.time()
    if isinstance(error, ShardplanError):
        return Failure(str(error), error.exit_status, now, is_consequence=is_lost_rank(error))
    if isinstance(error, KeyboardInterrupt):
        return Failure(f"Rank {rank} was interrupted.", 130, now)
    if isinstance(error, SystemExit):
        if isinstance(error.code, int | None):
            status = (error.code or 0) % 256
            return Failure(sudden_end(rank, status).message, status, now)
        return Failure(f"Rank {rank} exited: {error.code}", 1, now)
    if isinstance(error, BrokenPipeError) and not is_users:
        return Failure("The output was closed.", 141, now)
    if isinstance(error, RuntimeError) and is_lost_rank(error):
        message = f"Rank {rank} was waiting for another rank, which has ended or cannot be reached."
        return Failure(message, 1, now, is_consequence=True)
    frames = error.__traceback__
    while is_users and frames and _is_launch_code(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if is_users:
        return Failure(f"Rank {rank} failed.\n{text}", 1, now)
    if type(error).__name__ in ("MemoryError", "OutOfMemoryError"):
        return Failure(f"Rank {rank} ran out of memory. {error}", 1, now)
    advice = "This is a bug in shardplan. Please report it with the text above."
    return Failure(f"Rank {rank} failed.\n{text}\n{advice}", 70, now)


def _is_launch_code(file: str) -> bool:
    return file.endswith(("runpy>", "runpy.py")) or Path(file).parent == Path(__file__).parent


def _end_with(launcher: int) -> None:
    """A launcher that is killed outright cannot end its ranks."""
    while os.getppid() == launcher:
        time.sleep(1)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main())
