"""The log of `apply` and `--one-rank`: one line of JSON for each step.

One step is profiled, and its line also has what `calibrate` needs to tell the parts apart.
"""

import hashlib
import json
import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from shardplan.cost.parts import Part
from shardplan.errors import InputError
from shardplan.plan import Plan, dumps, read_plan

PROFILED_STEP = 3
"""The first makes the optimizer's state, and the second is metered."""


def plan_digest(plan: Plan) -> str:
    """A plan's path outlives the plan, so a log records this too."""
    return hashlib.sha256(dumps(plan).encode()).hexdigest()[:16]


class StepLog:
    def __init__(self, path: str | Path, plan: str | Path, is_alone: bool) -> None:
        self._about = {"plan": str(Path(plan).resolve()), "one_rank": is_alone}
        self._about["plan_digest"] = plan_digest(read_plan(Path(plan)))
        try:
            self._file = open(path, "w", encoding="utf-8", buffering=1)  # noqa: SIM115
        except OSError as error:
            raise InputError(f"{path}: cannot write the log: {error.strerror}") from None

    def write(
        self, step: int, loss: float, seconds: float, parts: dict[Part, float] | None = None
    ) -> None:
        record = {"step": step, "loss": loss if math.isfinite(loss) else None, "time_s": seconds}
        more: dict[str, Any] = {} if parts is None else {**self._about, "parts_s": parts}
        self._file.write(json.dumps(record | more) + "\n")

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class Log:
    step_s: float
    plan: Path | None = None
    is_alone: bool = False
    parts_s: tuple[tuple[Part, float], ...] = ()
    plan_digest: str | None = None
    profiled_s: float = 0
    """The time of the step that `parts_s` are of."""

    def is_of(self, plan: Plan) -> bool:
        return self.plan_digest in (None, plan_digest(plan))


def read_log(path: Path) -> Log:
    try:
        *lines, last = path.read_text(encoding="utf-8").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: cannot read the log: {error}") from None
    if not any(line.strip() for line in (*lines, last)):
        raise InputError(f"{path} is empty: the run ended before its first step. Run it again.")
    # A job that was killed may have left half of its last line.
    if not lines or last.rstrip().endswith("}"):
        lines.append(last)
    try:
        records: list[dict[str, Any]] = [json.loads(line) for line in lines if line.strip()]
        times = [_seconds(each["time_s"]) for each in records if each["step"] > PROFILED_STEP]
        about = next((each for each in records if "parts_s" in each), None)
        if times and statistics.median(times) and about:
            parts = [(p, _seconds(s)) for p, s in about["parts_s"].items() if p in get_args(Part)]
            plan, is_alone = Path(about["plan"]), bool(about["one_rank"])
            digest, profiled_s = about.get("plan_digest"), _seconds(about["time_s"])
            return Log(statistics.median(times), plan, is_alone, tuple(parts), digest, profiled_s)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"{path} is not a log that `shardplan apply --log` wrote.") from None
    if not times or not statistics.median(times):
        raise InputError(
            f"{path} has no step after the first {PROFILED_STEP}, which warm up and are measured. "
            f"Run at least {PROFILED_STEP + 1} steps."
        )
    return Log(statistics.median(times))


def _seconds(value: Any) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(value)
    return float(value)
