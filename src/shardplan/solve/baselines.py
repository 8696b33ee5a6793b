"""The hand recipes that a plan is compared with, each at its best settings."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from shardplan.program.decisions import Decisions
from shardplan.solve.policies import policy_fates
from shardplan.solve.recipes import Roles, recipe_decisions
from shardplan.solve.setting import Priced, Setting, divisors
from shardplan.spmd.layout import Mesh, group_size, real_axes


class Tuned(NamedTuple):
    priced: Priced
    roles: Roles
    checkpointing: str

    def describe(self) -> str:
        roles, mesh = self.roles, self.roles.mesh
        shard = group_size(mesh, roles.shard_axes)
        tp = 1 if roles.tensor_axis is None else mesh[roles.tensor_axis]
        degrees = {
            "dp_replicate": group_size(mesh, roles.data_axes) // shard,
            "dp_shard": shard,
            "tp": tp,
        }
        parts = [f"{name}={degree}" for name, degree in degrees.items() if degree > 1]
        parts += [f"micro_batches={self.priced.decisions.micro_batches}"]
        return ", ".join([*parts, f"recompute={self.checkpointing}"])


def baselines(setting: Setting) -> dict[str, Tuned]:
    cluster = setting.config.cluster
    devices, node = cluster.devices, cluster.devices_per_node
    widths = [n for n in divisors(devices) if n > 1 and (node % n == 0 or n == 2 * node)]
    # Past two nodes, tensor parallelism is a last resort for a batch smaller than the cluster.
    widths += [
        n for n in divisors(devices) if setting.config.batch.global_size % (devices // n) == 0
    ][:1]
    groups = [
        n for n in divisors(devices) if 1 < n < devices and (n % node == 0 or devices <= node)
    ]
    of = Roles.of_degrees
    families = {
        "DDP": [of(devices, 1, 1, False, 1)],
        "ZeRO-1": [of(1, devices, 1, False, 1)],
        "FSDP": [of(1, devices, 1, False, 3)],
        "HSDP": [of(devices // n, n, 1, False, 3) for n in groups],
        "FSDP x TP": [of(1, devices // n, n, False, 3) for n in dict.fromkeys(widths) if n > 1],
        "FSDP x TP + SP": [of(1, devices // n, n, True, 3) for n in dict.fromkeys(widths) if n > 1],
    }
    tuned = {name: best_of(setting, options) for name, options in families.items()}
    return {name: best for name, best in tuned.items() if best and (devices > 1 or name == "DDP")}


def recipes_on(mesh: Mesh) -> Iterator[Roles]:
    """The recipes that can be laid on a given mesh."""
    axes = real_axes(mesh)
    for tensor_axis in (None, *axes[-1:]):
        data = tuple(axis for axis in axes if axis != tensor_axis)
        for first in range(len(data) + 1):
            for stage in (3, 1) if data[first:] else (1,):
                for sequence in (False, True) if tensor_axis is not None else (False,):
                    yield Roles(mesh, data[first:], tensor_axis, sequence, stage)


def best_of(setting: Setting, options: Iterable[Roles]) -> Tuned | None:
    best: Tuned | None = None
    for roles in options:
        rows = setting.config.batch.global_size / group_size(roles.mesh, roles.data_axes)
        counts = [count for count in setting.micro_batch_counts(roles.mesh) if rows % count == 0]
        # Smaller micro-batches need less memory, and never less time.
        for count in reversed(counts):
            factored, pricer = setting.factorings.on(roles.mesh), setting.pricer(roles.mesh, count)
            decisions = recipe_decisions(factored, roles, count, pricer)
            limit = best.priced.seconds if best and best.priced.fits else float("inf")
            priced, checkpointing = _checkpointed(setting, decisions, limit)
            if best is None or priced.merit < best.priced.merit:
                best = Tuned(priced, roles, checkpointing)
            if not priced.fits and priced.seconds < limit and count < counts[-1]:
                break
    return best


def _checkpointed(setting: Setting, decisions: Decisions, to_beat: float) -> tuple[Priced, str]:
    """The best of no, selective and full checkpointing, and of full on the fewest blocks."""
    pricer = setting.pricer(decisions.mesh, decisions.micro_batches)

    def priced(blocks: list[dict]) -> Priced:
        fates = {place: fate for block in blocks for place, fate in block.items()}
        return setting.price(replace(decisions, fates=fates))

    policy = setting.config.search.recompute
    if policy != "auto":
        return priced(policy_fates(decisions, pricer, policy)), policy
    plain = priced([])
    if plain.fits or plain.seconds >= to_beat:
        return plain, "none"
    blocks = policy_fates(decisions, pricer, "full")
    best = priced(blocks), "full"
    if not best[0].fits:
        return min(best, (plain, "none"), key=lambda pair: pair[0].merit)
    too_few, enough = 0, len(blocks)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if (trial := priced(blocks[:middle])).fits:
            best, enough = (trial, f"full on {middle} of {len(blocks)} blocks"), middle
        else:
            too_few = middle
    selective = priced(policy_fates(decisions, pricer, "selective")), "selective"
    return min(best, selective, key=lambda pair: pair[0].merit)
