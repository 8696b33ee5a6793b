"""The hand recipes that a plan is compared with, each at its best settings."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from shardplan.program.decisions import Decisions
from shardplan.solve.families import degrees, families
from shardplan.solve.policies import policy_fates
from shardplan.solve.recipes import Roles, recipe_decisions
from shardplan.solve.setting import Priced, Setting
from shardplan.spmd.layout import group_size


class Tuned(NamedTuple):
    priced: Priced
    roles: Roles
    checkpointing: str

    def describe(self) -> str:
        parts = degrees(self.roles)
        parts += [f"micro_batches={self.priced.decisions.micro_batches}"]
        return ", ".join([*parts, f"recompute={self.checkpointing}"])


def baselines(setting: Setting) -> dict[str, Tuned]:
    devices, options = setting.config.cluster.devices, families(setting)
    tuned = {name: best_of(setting, recipes) for name, recipes in options.items()}
    return {name: best for name, best in tuned.items() if best and (devices > 1 or name == "DDP")}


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
