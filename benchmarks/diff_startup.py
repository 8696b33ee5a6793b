"""Times `shardplan diff OLD NEW` against `import torch`, each in a new process.

    python benchmarks/diff_startup.py OLD NEW

Exits 1 if the diff takes more than a fifth as long.
"""

import argparse
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

TARGET = 1 / 5


def wall_time(command: list[str], environment: dict[str, str]) -> float:
    start = time.perf_counter()
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    elapsed = time.perf_counter() - start
    if result.returncode not in (0, 1) or "Traceback" in result.stderr:
        sys.exit(result.stderr)
    return elapsed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old")
    parser.add_argument("new")
    parser.add_argument("--runs", type=int, default=9)
    arguments = parser.parse_args()
    shardplan = str(Path(sysconfig.get_path("scripts")) / "shardplan")
    commands = {
        "import torch": [sys.executable, "-c", "import torch"],
        "shardplan diff": [shardplan, "diff", arguments.old, arguments.new],
    }

    with tempfile.TemporaryDirectory() as bytecode:
        # Both run from cached bytecode, as after `pip install`. The first round writes it.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        # Taking turns spreads any other load over both.
        rounds = [
            [wall_time(command, environment) for command in commands.values()]
            for _ in range(1 + arguments.runs)
        ][1:]

    medians = []
    for name, times in zip(commands, zip(*rounds, strict=True), strict=True):
        medians.append(statistics.median(times))
        print(f"{name:15} median {medians[-1]:.3f} s, from {min(times):.3f} to {max(times):.3f}")
    share = medians[1] / medians[0]
    print(f"diff takes {share:.1%} of the time of importing torch; the target is {TARGET:.0%}")
    return int(share > TARGET)


if __name__ == "__main__":
    sys.exit(main())
