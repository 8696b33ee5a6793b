"""What ranks leave for their launcher, in a folder that it makes for them."""

import json
import os
import signal
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from shardplan.errors import ShardplanError

FOLDER_VARIABLE = "SHARDPLAN_OUTCOMES"


class JobFailedError(ShardplanError):
    """The failure that ended a job, with the status that the command passes on."""

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status


@dataclass(frozen=True)
class Failure:
    message: str
    status: int
    time: float = 0
    is_consequence: bool = False
    """Whether the rank only noticed that another had gone."""


class Outcomes:
    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder)

    def write(self, name: str, value: object) -> None:
        scratch = self._folder / f"{name}-{os.getpid()}.tmp"
        scratch.write_text(json.dumps(value))
        scratch.replace(self._folder / f"{name}.json")

    def read(self, name: str) -> Any:
        path = self._folder / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def record(self, rank: int, failure: Failure) -> None:
        self.write(f"failure-{rank}", asdict(failure))

    def failures(self) -> dict[int, Failure]:
        return {
            int(path.stem.removeprefix("failure-")): Failure(**self.read(path.stem))
            for path in self._folder.glob("failure-*.json")
        }

    def root_cause(self, statuses: Mapping[int, int]) -> Failure:
        """`statuses` has the failed ranks' exit codes, in the order that they were noticed."""
        recorded = self.failures()
        first = min(recorded.values(), key=lambda f: (f.is_consequence, f.time), default=None)
        if first and not first.is_consequence:
            return first
        for order, (rank, status) in enumerate(statuses.items()):
            # Once one rank has failed, torchrun terminates the others.
            if rank not in recorded and (order == 0 or status != -signal.SIGTERM):
                return sudden_end(rank, status)
        assert first is not None
        return first


def sudden_end(rank: int, status: int) -> Failure:
    if status >= 0:
        return Failure(f"Rank {rank} exited with status {status}.", status)
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    hint = " The system may have run out of memory." if name == "SIGKILL" else ""
    return Failure(f"Rank {rank} was killed by {name}.{hint}", 128 - status)
