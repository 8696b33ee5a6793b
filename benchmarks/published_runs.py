"""Compare estimates with published GPU runs: python benchmarks/published_runs.py"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from published_configs import Run, config_of, has_known_speed, read_runs
from scatter import Panel, scatter_svg

from shardplan.config import Config
from shardplan.config.devices import GIB
from shardplan.files import write_atomically
from shardplan.models import ModelSource
from shardplan.search.problem import Evaluated, Problem
from shardplan.search.recipes.baselines import allowed_candidates
from shardplan.search.recipes.tuning import best_of, ranked_pipelines
from shardplan.trace.result import Trace

LOSS_CHUNKS = 8


@dataclass(frozen=True)
class Compared:
    run: Run
    seconds: float
    gib: float
    fits: bool
    fits_with_chunked_loss: bool
    device_gib: float

    @property
    def source(self) -> str:
        return self.run["id"].partition("-")[0]

    @property
    def is_plain(self) -> bool:
        return self.run["pp"] == self.run["cp"] == "1"

    @property
    def time_error(self) -> float | None:
        measured = self.run["step_time_s"]
        return (
            self.seconds / float(measured) - 1 if measured and has_known_speed(self.run) else None
        )

    def memory_ratio(self, kind: str) -> float | None:
        is_given = self.run["peak_mem_kind"] == kind
        return self.gib / float(self.run["peak_mem_gib"]) if is_given else None


def trace_of(config: Config) -> Trace:
    source = ModelSource(config, Path())
    return source.trace(source.build_meta())


def priced(problem: Problem) -> Evaluated:
    """What `shardplan plan` writes for a recipe that leaves it no choice, without its baselines."""
    candidates = allowed_candidates(problem, [problem.config.recipe.pp])
    if problem.config.recipe.pp > 1:
        return ranked_pipelines(problem, candidates)[0].evaluated
    return best_of(problem, candidates).evaluated


def compare(runs: Sequence[Run], trace: Callable[[Config], Trace] = trace_of) -> Iterator[Compared]:
    def model(run: Run) -> str:
        return config_of(run).model.model_dump_json()

    for _, alike in groupby(sorted(runs, key=model), model):
        traced = None
        for run in alike:
            config = config_of(run)
            problem = Problem(config, traced := traced or trace(config))
            found = priced(problem)
            chunked = None if found.fits else problem.with_chunks(LOSS_CHUNKS)
            fits_chunked = (priced(chunked) if chunked else found).fits
            memory = config.cluster.memory / GIB
            yield Compared(run, found.seconds, found.peak / GIB, found.fits, fits_chunked, memory)


def time_errors(rows: Sequence[Compared]) -> list[float]:
    return [row.time_error for row in rows if row.time_error is not None]


def ratios(rows: Sequence[Compared], kind: str) -> list[float]:
    return [ratio for row in rows if (ratio := row.memory_ratio(kind))]


def typical(errors: Sequence[float]) -> float:
    return statistics.median(map(abs, errors))


def share_within(errors: Sequence[float], bound: float) -> float:
    return statistics.mean(abs(error) <= bound for error in errors)


def print_errors(title: str, rows: Sequence[Compared]) -> None:
    print(f"\n{title}\n")
    print(
        "| source | timed runs | median error | within 25% | least | greatest "
        "| memory over allocated | memory over reserved |\n|---|--:|--:|--:|--:|--:|--:|--:|"
    )
    for source in [*sorted({row.source for row in rows}), "all"]:
        own = [row for row in rows if source in (row.source, "all")]
        errors = time_errors(own)
        cells = [source, str(len(errors)), f"{typical(errors):.1%}"]
        cells += [f"{share_within(errors, 0.25):.0%}", f"{min(errors):+.0%}", f"{max(errors):+.0%}"]
        for found in (ratios(own, "allocated"), ratios(own, "reserved")):
            spread = found and f"{statistics.median(found):.2f} ({min(found):.2f}–{max(found):.2f})"
            cells.append(spread or "")
        print(f"| {' | '.join(cells)} |")


def print_fits(rows: Sequence[Compared]) -> None:
    failed = [row for row in rows if row.run["oom"] == "yes"]
    refused = [row for row in rows if row.run["oom"] == "no" and not row.fits]
    print(
        f"\nOf {len(failed)} runs that ran out of memory, {sum(row.fits for row in failed)} are "
        f"estimated to fit. Of {len(rows) - len(failed)} that fitted, {len(refused)} are estimated "
        f"not to: {sum(row.gib <= row.device_gib for row in refused)} of those are within the "
        f"device's memory, and {sum(row.fits_with_chunked_loss for row in refused)} fit the "
        "default limit with a chunked loss. The others:"
    )
    for row in refused:
        if not row.fits_with_chunked_loss:
            print(f"- {row.run['id']}: {row.gib:.1f} GiB on a device of {row.device_gib:.1f}")


def print_rows(rows: Sequence[Compared]) -> None:
    print("| run | measured s | estimated s | error | measured GiB | estimated GiB |")
    print("|---|--:|--:|--:|--:|--:|")
    for row in rows:
        run, error = row.run, "" if row.time_error is None else f"{row.time_error:+.0%}"
        memory = "out" if run["oom"] == "yes" else f"{run['peak_mem_gib']} {run['peak_mem_kind']}"
        times = f"{run['step_time_s']} | {row.seconds:.3f} | {error}"
        print(f"| {run['id']} | {times} | {memory} | {row.gib:.1f} |")


def plot(rows: Sequence[Compared]) -> str:
    timed = [row for row in rows if row.time_error is not None]
    weighed = [row for row in rows if row.run["peak_mem_gib"]]
    times = [(row.source, float(row.run["step_time_s"]), row.seconds, True) for row in timed]
    peaks = [
        (row.source, float(row.run["peak_mem_gib"]), row.gib, bool(row.memory_ratio("allocated")))
        for row in weighed
    ]
    return scatter_svg(
        Panel("Step time, s", times, [0.2, 1, 10, 100, 400]),
        Panel("Peak memory, GiB (hollow: reserved, an upper bound)", peaks, [4, 10, 30, 120]),
    )


def meets_targets(rows: Sequence[Compared]) -> bool:
    plain = [row for row in rows if row.is_plain]
    return (
        typical(time_errors(plain)) <= 0.1
        and share_within(time_errors(plain), 0.25) >= 0.9
        and typical([ratio - 1 for ratio in ratios(plain, "allocated")]) <= 0.1
        and typical(time_errors([row for row in rows if not row.is_plain])) <= 0.1
    )


def main(trace: Callable[[Config], Trace] = trace_of) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", action="store_true", help="print every run")
    parser.add_argument("--plot", type=Path, help="write estimated against measured, as SVG")
    options = parser.parse_args()
    rows = sorted(compare(read_runs(), trace), key=lambda row: row.run["id"])
    if options.rows:
        print_rows(rows)
    print_errors("Without pipeline or context parallelism", [r for r in rows if r.is_plain])
    print_errors("With pipeline or context parallelism", [r for r in rows if not r.is_plain])
    print_fits(rows)
    if options.plot:
        write_atomically(options.plot, plot(rows))
    return 0 if meets_targets(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
