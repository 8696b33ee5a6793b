"""A searched plan against FSDP2, on two nodes with a slow link: python benchmarks/slow_link.py

The nodes are network namespaces that this script makes and removes, joined by a rate-limited
veth pair. It needs root, `ip` and `tc`. The ranks calibrate the cluster, plan for it, and race.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

NODES = 2
DEVICE = "link0"
CLEARLY_FASTER = 0.9


@contextmanager
def joined_nodes(megabits: int) -> Iterator[list[str]]:
    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    first, second = names = [f"shardplan-{os.getpid()}-{node}" for node in range(NODES)]
    with ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip link add {DEVICE} netns {first} type veth peer name {DEVICE} netns {second}")
        for node, name in enumerate(names):
            run(f"ip -n {name} address add 192.0.2.{node + 1}/24 dev {DEVICE}")
            run(f"ip -n {name} link set {DEVICE} up")
            run(f"ip -n {name} link set lo up")
            limit = f"tbf rate {megabits}mbit burst 128kb latency 100ms"
            run(f"tc -n {name} qdisc add dev {DEVICE} root {limit}")
        yield names


def launch(options: argparse.Namespace) -> int:
    with ExitStack() as stack:
        store = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        nodes, ranks = stack.enter_context(joined_nodes(options.megabits)), []
        variables = {"GLOO_SOCKET_IFNAME": DEVICE, "LOCAL_WORLD_SIZE": str(options.per_node)}
        for rank in range(NODES * options.per_node):
            inside = "ip", "netns", "exec", nodes[rank // options.per_node]
            command = [*inside, sys.executable, *sys.argv, f"--rank={rank}", f"--store={store}"]
            ranks.append(subprocess.Popen(command, env={**os.environ, **variables}))
            stack.callback(ranks[-1].kill)
        return max(abs(process.wait()) for process in ranks)


def run_rank(options: argparse.Namespace) -> int:
    import torch
    import torch.distributed as dist
    from rivals import fsdp2, llama_plan, race

    from shardplan.jobs.calibration.measure import calibrate
    from shardplan.jobs.cores import share_cores

    size, is_first = NODES * options.per_node, options.rank == 0
    share_cores(size)
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{options.store}", timedelta(minutes=10), size, options.rank
    )
    text = calibrate()
    shared = [llama_plan(256, 4, 8, 128, cluster=tomllib.loads(text)) if is_first else None]
    dist.broadcast_object_list(shared)
    (plan,) = shared
    found = race(plan, fsdp2, options.steps)
    dist.destroy_process_group()
    if is_first:
        calibrated = plan.config.cluster.inter_node_bandwidth * 8 / 1e6
        kinds = ", ".join(sorted({each.kind for each in plan.estimate.collectives}))
        print(
            "| link, Mbit/s | calibrated | mesh | collectives | estimated, ms | ours, ms ", end=""
        )
        print("| FSDP2, ms | time |\n|--:|--:|---|---|--:|--:|--:|--:|")
        seconds = plan.estimate.step_time_s, found["our_s"], found["their_s"]
        times = " | ".join(f"{each * 1e3:.0f}" for each in seconds)
        print(
            f"| {options.megabits} | {calibrated:.0f} | {plan.mesh.shape} | {kinds} | {times} "
            f"| {found['time']:.2f} |"
        )
    return int(found["time"] > CLEARLY_FASTER)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=int, default=200)
    parser.add_argument("--per-node", type=int, default=2, help="ranks on each node")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    options = parser.parse_args()
    return launch(options) if options.rank is None else run_rank(options)


if __name__ == "__main__":
    sys.exit(main())
