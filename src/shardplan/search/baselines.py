"""The hand recipes that a plan is compared with, each at its best settings."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from shardplan.program.decisions import ActivationPolicy, Decisions, Place
from shardplan.search.families import degrees, families
from shardplan.search.policies import policy_fates
from shardplan.search.problem import Evaluated, Problem
from shardplan.search.recipes import Roles, recipe_decisions
from shardplan.sharding.layout import group_size

Blocks = list[dict[Place, ActivationPolicy]]
"""What a policy recomputes in each block."""


class Tuned(NamedTuple):
    priced: Evaluated
    roles: Roles
    checkpointing: str

    def describe(self) -> str:
        parts = degrees(self.roles)
        parts += [f"micro_batches={self.priced.decisions.micro_batches}"]
        return ", ".join([*parts, f"recompute={self.checkpointing}"])


def baselines(problem: Problem) -> dict[str, Tuned]:
    devices, options = problem.config.cluster.devices, families(problem)
    tuned = {name: best_of(problem, recipes) for name, recipes in options.items()}
    return {name: best for name, best in tuned.items() if best and (devices > 1 or name == "DDP")}


def best_of(problem: Problem, options: Iterable[Roles]) -> Tuned | None:
    """Recomputation and smaller micro-batches never save time. So a recipe without them bounds
    all its variants, and the most promising recipes are tuned first."""
    tuners = [tuner for roles in options if (tuner := _Tuner(problem, roles)).counts]
    best: Tuned | None = None
    for tuner in sorted(tuners, key=lambda tuner: tuner.plain(tuner.counts[0]).seconds):
        best = tuner.improved(best)
    return best


class _Tuner:
    """Tries one recipe's micro-batch counts and checkpointing."""

    def __init__(self, problem: Problem, roles: Roles) -> None:
        self._problem, self._roles = problem, roles
        rows = problem.config.batch.global_size / group_size(roles.mesh, roles.data_axes)
        self.counts = [n for n in problem.micro_batch_counts(roles.mesh) if rows % n == 0]
        self._policy = problem.config.search.recompute
        self._best: Tuned | None = None
        self._plain: dict[int, Evaluated] = {}
        self._full: dict[int, tuple[Evaluated, Blocks]] = {}

    def plain(self, count: int) -> Evaluated:
        """With no more checkpointing than the config demands."""
        if count not in self._plain:
            problem, mesh = self._problem, self._roles.mesh
            cost_model = problem.cost_model(mesh, count)
            decisions = recipe_decisions(
                problem.factorings.on(mesh), self._roles, count, cost_model
            )
            blocks = [] if self._policy == "auto" else self._blocks(decisions, self._policy)
            self._plain[count] = self._priced(decisions, blocks)
        return self._plain[count]

    def improved(self, best: Tuned | None) -> Tuned | None:
        self._best, too_large = best, []
        for count in self.counts:
            if (plain := self.plain(count)).seconds >= self._to_beat:
                break
            self._offer(plain, "none" if self._policy == "auto" else self._policy)
            if plain.fits:
                break
            too_large.append(count)
            # One micro-batch may need least of all, since it holds no gradients in forward.
            if len(too_large) == 2 and not self._can_fit(self.counts[-1]):
                too_large.pop()
                break
        for count in reversed(too_large) if self._policy == "auto" else ():
            is_hopeless = count != self.counts[0] and not self._full_fitted
            if not is_hopeless and self.plain(count).seconds < self._to_beat:
                self._checkpoint(count)
        return self._best

    @property
    def _full_fitted(self) -> bool:
        """Whether no count above those that are left has failed with full checkpointing."""
        return all(priced.fits for count, (priced, _) in self._full.items() if count > 1)

    @property
    def _to_beat(self) -> float:
        return self._best.priced.seconds if self._best and self._best.priced.fits else math.inf

    def _offer(self, priced: Evaluated, checkpointing: str) -> Evaluated:
        if self._best is None or priced.sort_key < self._best.priced.sort_key:
            self._best = Tuned(priced, self._roles, checkpointing)
        return priced

    def _can_fit(self, count: int) -> bool:
        if self._policy != "auto":
            return self._offer(self.plain(count), self._policy).fits
        return self._offer(self.plain(count), "none").fits or self._fully(count)[0].fits

    def _fully(self, count: int) -> tuple[Evaluated, Blocks]:
        if count not in self._full:
            decisions = self.plain(count).decisions
            blocks = self._blocks(decisions, "full")
            self._full[count] = self._offer(self._priced(decisions, blocks), "full"), blocks
        return self._full[count]

    def _checkpoint(self, count: int) -> None:
        """Selectively, and fully on the fewest blocks that fit."""
        plain, (full, blocks) = self.plain(count), self._fully(count)
        if not full.fits:
            return
        decisions, limit = plain.decisions, plain.limit
        self._offer(self._priced(decisions, self._blocks(decisions, "selective")), "selective")
        too_few, enough, over, number = 0, len(blocks), plain, 1
        while enough - too_few > 1 and over.seconds < self._to_beat:
            trial = self._priced(decisions, blocks[:number])
            self._offer(trial, f"full on {number} of {len(blocks)} blocks")
            saving = (over.peak - trial.peak) / (number - too_few)
            if trial.fits:
                is_surprise = enough < len(blocks)
                enough, number = number, (too_few + number) // 2 if is_surprise else number - 1
            else:
                # Like blocks save the same, so the next guess is usually right.
                more = (trial.peak - limit) / saving if saving > 0 else (enough - number) / 2
                too_few, over, number = number, trial, min(number + math.ceil(more), enough - 1)

    def _blocks(self, decisions: Decisions, policy: str) -> Blocks:
        cost_model = self._problem.cost_model(decisions.mesh, decisions.micro_batches)
        return policy_fates(decisions, cost_model, policy)

    def _priced(self, decisions: Decisions, blocks: Blocks) -> Evaluated:
        fates = {place: fate for block in blocks for place, fate in block.items()}
        return self._problem.price(replace(decisions, policies=fates))
