"""The collectives and memory of the committed Llama plans, beside those of their dry runs."""

import sys
from pathlib import Path

from shardplan.jobs.dry_run import dry_run
from shardplan.plan import read_plan

PLANS = Path(__file__).parents[1] / "plans"


def main() -> int:
    print("| plan | collectives | equal in kind, count and bytes | estimated GiB | dry run GiB |")
    print("|---|---|---|---|---|")
    equal = []
    for path in sorted(PLANS.glob("llama3-*.json")):
        report = dry_run(read_plan(path), path, lambda _: None)
        equal.append(report["collectives_match"])
        count = sum(each["count"]["measured"] for each in report["collectives"])
        peaks = (report["peak_memory_bytes"][key] / 2**30 for key in ("estimated", "measured"))
        figures = " | ".join(f"{peak:.2f}" for peak in peaks)
        print(f"| {path.stem} | {count} | {'yes' if equal[-1] else 'no'} | {figures} |", flush=True)
    return int(not equal or not all(equal))


if __name__ == "__main__":
    sys.exit(main())
